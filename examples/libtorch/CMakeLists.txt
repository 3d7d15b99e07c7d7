# docs/cpp.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(run_models LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(fatops 0.1 REQUIRED)

add_library(fatops_ops OBJECT fatops_ops.cpp)
set_target_properties(fatops_ops PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(fatops_ops PUBLIC fatops::fatops ${TORCH_LIBRARIES})

# The same operators for a program that loads them at run time, with dlopen or `torch.ops.load_library`.
add_library(fatops_torch MODULE)
target_link_libraries(fatops_torch PRIVATE fatops_ops)

add_executable(run_models main.cpp)
target_link_libraries(run_models PRIVATE fatops_ops)
# libtorch finds its own libraries when it is loaded. The linker may come across older ones, such as the system's NCCL.
target_link_options(run_models PRIVATE LINKER:--allow-shlib-undefined)
