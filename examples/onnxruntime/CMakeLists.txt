# docs/onnx.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(run_onnx LANGUAGES CXX)

find_package(fatops 0.1 REQUIRED)
if(NOT fatops_ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "This fatops was built without ONNX Runtime's header, so it has no library for that runtime.")
endif()
# ONNX Runtime's downloads and conda-forge's package lay their files out differently.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(run_onnx main.cpp)
target_compile_features(run_onnx PRIVATE cxx_std_17)
target_compile_definitions(run_onnx PRIVATE FATOPS_ONNXRUNTIME_LIBRARY="${fatops_ONNXRUNTIME_LIBRARY}")
target_include_directories(run_onnx SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(run_onnx PRIVATE ${ONNXRUNTIME_LIBRARY})
# ONNX Runtime may need a newer glibc than the compiler's own, and finds the system's when it is loaded.
target_link_options(run_onnx PRIVATE LINKER:--allow-shlib-undefined)
