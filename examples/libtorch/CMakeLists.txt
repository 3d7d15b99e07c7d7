# docs/libtorch.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(run_models LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(fatops 0.1 REQUIRED)

add_executable(run_models main.cpp)
target_link_libraries(run_models PRIVATE fatops::torch ${TORCH_LIBRARIES})
# libtorch finds its own libraries when it is loaded. The linker may come across older ones, such as the system's NCCL.
target_link_options(run_models PRIVATE LINKER:--allow-shlib-undefined)
