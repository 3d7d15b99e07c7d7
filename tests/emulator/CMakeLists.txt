# fatops_emulated_tests: the C++ tests, linked with the CUDA kernels compiled as host code. See README.md.

if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()
set(FATOPS_EMULATED_ARCH 90 CACHE STRING "The GPU architecture that the emulator stands in for")
if(NOT FATOPS_EMULATED_ARCH MATCHES "^(50|75|80|90)$")
  message(FATAL_ERROR "FATOPS_EMULATED_ARCH must be 50, 75, 80 or 90, got '${FATOPS_EMULATED_ARCH}'")
endif()

set(ops ${PROJECT_SOURCE_DIR}/ops)
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)

# An object library that sees include/ in place of the CUDA toolkit and of the library's PTX.
function(add_emulated_part name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE include ${PROJECT_SOURCE_DIR}/include ${ops})
  target_compile_definitions(${name} PRIVATE FATOPS_HAS_CUDA=1)
  target_compile_options(${name} PRIVATE -g1)
  target_link_libraries(fatops_emulated_tests PRIVATE ${name})
endfunction()

function(add_emulated_kernels name)
  add_emulated_part(${name} ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_definitions(${name} PRIVATE __CUDACC__ __CUDA_ARCH__=${FATOPS_EMULATED_ARCH}0 CUB_NS_QUALIFIER=::cub_twin)
  target_compile_options(${name} PRIVATE ${sanitizers} -O1 -fno-strict-aliasing -fno-omit-frame-pointer
                                         -Wno-unknown-pragmas "SHELL:-include cuda_runtime.h")
endfunction()

# The tests and the CPU kernels keep their usual flags, so ccache already has them.
get_target_property(test_sources fatops_tests SOURCES)
add_executable(fatops_emulated_tests ${test_sources})
foreach(property INCLUDE_DIRECTORIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES COMPILE_OPTIONS COMPILE_DEFINITIONS LINK_OPTIONS)
  get_property(value TARGET fatops_tests PROPERTY ${property})
  set_property(TARGET fatops_emulated_tests PROPERTY ${property} ${value})
endforeach()
target_include_directories(fatops_emulated_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fatops_emulated_tests PRIVATE fatops_baseline fatops_avx2 fatops_avx512 GTest::gtest Threads::Threads
                                                    ${CMAKE_DL_LIBS})
target_link_options(fatops_emulated_tests PRIVATE ${sanitizers})

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${ops}/*.cu)
add_emulated_kernels(fatops_emulated_kernels ${kernel_sources})
# Warnings about kernels are nvcc's to give.
target_compile_options(fatops_emulated_kernels PRIVATE -w)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS ${ops}/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "(_cpu|core/(no_)?gpu|sparse_conv/cublas)\\.cpp$")
add_emulated_part(fatops_emulated_host ${host_sources})
target_compile_options(fatops_emulated_host PRIVATE ${sanitizers} -O0)
target_compile_definitions(fatops_emulated_host PRIVATE FATOPS_VERSION="${PROJECT_VERSION}")

# Not instrumented: most of a run is spent in the scheduler.
add_emulated_part(fatops_emulator block.cpp cublas.cpp device.cpp fiber.cpp matrices.cpp sanitizers.cpp static_shared.cpp)
target_compile_definitions(fatops_emulator PRIVATE FATOPS_EMULATED_ARCH=${FATOPS_EMULATED_ARCH})

add_emulated_kernels(fatops_emulator_test emulator_test.cpp)
target_link_libraries(fatops_emulator_test PRIVATE GTest::gtest)

# clang-tidy should find the library's sources once, with their real flags.
set_target_properties(fatops_emulated_tests fatops_emulated_kernels fatops_emulated_host
                      PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
