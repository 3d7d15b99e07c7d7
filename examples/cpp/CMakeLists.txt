# cmake -S . -B build -Dfatops_DIR="$(python -m fatops --cmake-dir)" && cmake --build build && build/infer
cmake_minimum_required(VERSION 3.18)
project(infer LANGUAGES CXX)

option(INFER_CUDA "Build infer as a CUDA program, with its own stream and a captured graph" OFF)

find_package(fatops 0.1 REQUIRED)

if(INFER_CUDA)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  add_executable(infer main.cu steps.cpp)
else()
  add_executable(infer main.cpp steps.cpp)
endif()
target_link_libraries(infer PRIVATE fatops::fatops)

find_package(Threads REQUIRED)
add_executable(segment segment.cpp)
target_link_libraries(segment PRIVATE fatops::fatops Threads::Threads)
