# fatops_launches: the library's own objects on a CUDA runtime that runs nothing and lists each launch.
# tests/release/test_launch_limits.py holds that list to each architecture's limits.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(fatops_launches ${sources}
                               "$<FILTER:$<TARGET_OBJECTS:fatops>,EXCLUDE,(core/gpu|sparse_conv/cublas)\\.cpp>")
target_include_directories(fatops_launches PRIVATE . ../cpp)
target_include_directories(fatops_launches SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(fatops_launches PRIVATE -Og)
target_link_libraries(fatops_launches PRIVATE fatops_internal fatops_baseline fatops_cuda Threads::Threads ${CMAKE_DL_LIBS}
                                              $<TARGET_NAME_IF_EXISTS:fatops_avx2> $<TARGET_NAME_IF_EXISTS:fatops_avx512>)
add_dependencies(fatops_launches fatops)
