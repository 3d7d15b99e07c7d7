# What a C++ program needs: the library, its headers, find_package(fatops) and a pkg-config file.

include(CMakePackageConfigHelpers)

# Before 1.0, a new minor version may change the structs.
set(FATOPS_SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fatops-config-version.cmake COMPATIBILITY SameMinorVersion)

# The arguments after the two folders go to every install(). Each installed file finds the others by relative paths, so
# the prefix can move, as a wheel's does.
function(fatops_install_package component library_folder include_folder)
  set(options COMPONENT ${component} ${ARGN})
  # A wheel cannot hold the usual symbolic link, so there -lfatops finds a linker script.
  if(component STREQUAL "python")
    set(link_option NAMELINK_SKIP)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/python/libfatops.so CONTENT "INPUT(libfatops.so.${FATOPS_SOVERSION})\n")
    install(FILES ${PROJECT_BINARY_DIR}/python/libfatops.so DESTINATION ${library_folder} ${options})
  endif()
  install(TARGETS fatops EXPORT fatops_${component} LIBRARY DESTINATION ${library_folder} ${options} ${link_option}
          INCLUDES DESTINATION ${include_folder})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/fatops DESTINATION ${include_folder} ${options})
  install(EXPORT fatops_${component} NAMESPACE fatops:: FILE fatops-targets.cmake
          DESTINATION ${library_folder}/cmake/fatops ${options})
  install(FILES ${PROJECT_SOURCE_DIR}/cmake/fatops-config.cmake ${PROJECT_BINARY_DIR}/fatops-config-version.cmake
          DESTINATION ${library_folder}/cmake/fatops ${options})

  cmake_path(ABSOLUTE_PATH library_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_library_folder)
  cmake_path(ABSOLUTE_PATH include_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  cmake_path(RELATIVE_PATH include_folder BASE_DIRECTORY ${full_library_folder} OUTPUT_VARIABLE library_to_headers)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/fatops.pc.in ${PROJECT_BINARY_DIR}/${component}/fatops.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${component}/fatops.pc DESTINATION ${library_folder}/pkgconfig ${options})
endfunction()
