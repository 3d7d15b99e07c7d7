# fatops_c_test: the C API, from a program in strict C99.

enable_language(C)
add_executable(fatops_c_test c_api_test.c)
set_target_properties(fatops_c_test PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF
                                               EXPORT_COMPILE_COMMANDS OFF LINKER_LANGUAGE CXX)
target_compile_options(fatops_c_test PRIVATE -pedantic-errors ${FATOPS_HOST_FLAGS})
target_link_libraries(fatops_c_test PRIVATE fatops::fatops)

add_test(NAME c COMMAND fatops_c_test)
