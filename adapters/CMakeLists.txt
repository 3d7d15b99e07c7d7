# Libraries that register the operators with other runtimes. None is part of libfatops.so, and all ship beside it.

add_custom_target(fatops_adapters)

function(fatops_add_adapter target)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE fatops)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/adapters)
  fatops_link_portably(${target} ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  # Their runtimes keep pointers into them after unloading them.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(fatops_adapters ${target})

  install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp)
  if(TARGET _native)
    add_dependencies(_native ${target})
    install(TARGETS ${target} LIBRARY DESTINATION fatops COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endfunction()

add_subdirectory(libtorch)
add_subdirectory(onnxruntime)
