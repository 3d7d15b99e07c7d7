# fatops_plan_tests: each operator's choice of GPU kernel, tested with no GPU. Plans are not exported, so this program
# links the library's own objects.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fatops_plan_tests ${sources} $<TARGET_OBJECTS:fatops>)
target_compile_options(fatops_plan_tests PRIVATE -Og)
target_link_libraries(fatops_plan_tests PRIVATE fatops_internal fatops_baseline $<TARGET_NAME_IF_EXISTS:fatops_avx2>
                                                $<TARGET_NAME_IF_EXISTS:fatops_avx512> GTest::gtest_main
                                                Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(fatops_plan_tests PRIVATE LINKER:--allow-shlib-undefined)
if(FATOPS_HAS_CUDA)
  target_link_libraries(fatops_plan_tests PRIVATE fatops_cuda CUDA::cudart_static)
  target_link_options(fatops_plan_tests PRIVATE LINKER:-T,${PROJECT_SOURCE_DIR}/cmake/fatbin_bounds.ld)
endif()
add_dependencies(fatops_plan_tests fatops)

add_test(NAME plans COMMAND fatops_plan_tests --gtest_brief=1)
