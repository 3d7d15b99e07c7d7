# One program that tests the public C++ API. It holds no CUDA code, so it serves any build of the library.

find_path(FATOPS_DLPACK_INCLUDE dlpack/dlpack.h)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(NOT FATOPS_DLPACK_INCLUDE)
  message(WARNING "fatops: dlpack/dlpack.h was not found, so the DLPack tests are left out")
  list(FILTER sources EXCLUDE REGEX "dlpack_test\\.cpp$")
endif()

add_executable(fatops_tests ${sources})
target_link_libraries(fatops_tests PRIVATE fatops::fatops GTest::gtest Threads::Threads)
if(FATOPS_DLPACK_INCLUDE)
  # Last, since that folder may also hold the headers of another GoogleTest.
  set_source_files_properties(dlpack_test.cpp PROPERTIES COMPILE_OPTIONS -idirafter${FATOPS_DLPACK_INCLUDE})
endif()
# The references are small, so compiling them takes longer than running them.
target_compile_options(fatops_tests PRIVATE -Og)
# Under a sanitizer the operators' references would take most of the time. So only the tests of threads and of the
# public headers' inline code are instrumented, beside the whole library.
set_target_properties(fatops_tests PROPERTIES FATOPS_UNINSTRUMENTED ON)
set_property(SOURCE call_test.cpp dlpack_test.cpp maps_test.cpp network_file_test.cpp network_test.cpp
             APPEND PROPERTY COMPILE_OPTIONS ${FATOPS_SANITIZER_FLAGS})
# conda's GoogleTest is built against a newer glibc than the release sysroot has; the system's supplies it at run time.
target_link_options(fatops_tests PRIVATE LINKER:--allow-shlib-undefined)

foreach(isa baseline avx2 avx512)
  add_test(NAME cpp.${isa} COMMAND fatops_tests --gtest_brief=1 --gtest_filter=-Gpu/*)
  set_tests_properties(cpp.${isa} PROPERTIES ENVIRONMENT FATOPS_CPU_ISA=${isa} SKIP_RETURN_CODE 77)
endforeach()
add_test(NAME cpp.gpu COMMAND fatops_tests --gtest_brief=1 --gtest_filter=Gpu/*)
set_tests_properties(cpp.gpu PROPERTIES SKIP_RETURN_CODE 77)
