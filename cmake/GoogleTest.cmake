# Gives GTest::gtest and GTest::gtest_main. A cross build has no installed copy for its target, and compiles one.

set(FATOPS_GOOGLETEST_SOURCES "" CACHE PATH "GoogleTest's sources, to be compiled instead of using an installed copy")
if(FATOPS_GOOGLETEST_SOURCES)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # So that its options take the two values above.
  add_subdirectory(${FATOPS_GOOGLETEST_SOURCES} googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O0 -w)
else()
  find_package(GTest REQUIRED)
endif()
