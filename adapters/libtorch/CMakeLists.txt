# libfatops_torch.so. Building it needs nothing of PyTorch's.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
fatops_add_adapter(fatops_torch ${sources})

# It must name libtorch_cpu.so, so that the loader finds the functions and initialises libtorch first. An empty library
# of that name is enough for the linker, and is not installed.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(fatops_torch_stub SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(fatops_torch_stub PROPERTIES OUTPUT_NAME torch_cpu LIBRARY_OUTPUT_DIRECTORY stub
                                                   EXPORT_COMPILE_COMMANDS OFF)
add_dependencies(fatops_torch fatops_torch_stub)
target_link_libraries(fatops_torch PRIVATE -Wl,--push-state,--no-as-needed $<TARGET_FILE:fatops_torch_stub>
                                           -Wl,--pop-state ${CMAKE_DL_LIBS})
