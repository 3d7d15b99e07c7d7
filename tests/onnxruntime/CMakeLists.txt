# The ONNX Runtime library under a stand-in for the runtime, which is how its CUDA path is tested.

add_executable(fatops_onnxruntime_tests providers_test.cpp)
target_include_directories(fatops_onnxruntime_tests PRIVATE ../cpp)
target_compile_options(fatops_onnxruntime_tests PRIVATE -Og)
# The program's own search path finds libfatops, which the library expects beside itself.
target_link_libraries(fatops_onnxruntime_tests PRIVATE fatops_onnxruntime fatops GTest::gtest_main)
target_link_options(fatops_onnxruntime_tests PRIVATE LINKER:--allow-shlib-undefined)

add_test(NAME onnxruntime COMMAND fatops_onnxruntime_tests --gtest_brief=1)
