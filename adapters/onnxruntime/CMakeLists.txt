# libfatops_onnxruntime.so. It needs ONNX Runtime's C header and none of its libraries, and is left out without it.

# Not cached, since pip deletes its build environment.
find_path(FATOPS_ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATHS $ENV{CONDA_PREFIX}/include
          PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_CACHE)
set(version 0)
if(FATOPS_ONNXRUNTIME_INCLUDE_DIR)
  file(STRINGS ${FATOPS_ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${version}")
endif()
if(NOT version GREATER_EQUAL 18)
  message(STATUS "fatops: onnxruntime_c_api.h of 1.18 or later was not found, so the ONNX Runtime library is left out")
  return()
endif()

add_library(fatops_onnxruntime SHARED custom_ops.cpp)
target_link_libraries(fatops_onnxruntime PRIVATE fatops)
target_include_directories(fatops_onnxruntime SYSTEM PUBLIC ${FATOPS_ONNXRUNTIME_INCLUDE_DIR})
fatops_link_portably(fatops_onnxruntime ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# ONNX Runtime unloads it with the session's options, which would unload libfatops under its running threads.
target_link_options(fatops_onnxruntime PRIVATE LINKER:-z,nodelete)
set_target_properties(fatops_onnxruntime PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS fatops_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp)
if(TARGET _native)
  add_dependencies(_native fatops_onnxruntime)
  install(TARGETS fatops_onnxruntime LIBRARY DESTINATION fatops COMPONENT python EXCLUDE_FROM_ALL)
endif()
