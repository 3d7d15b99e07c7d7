# find_package(fatops) gives the targets fatops::fatops and fatops::torch, and the path fatops_ONNXRUNTIME_LIBRARY if the
# build has that library. It depends on no other package, CUDA included.
include("${CMAKE_CURRENT_LIST_DIR}/fatops-targets.cmake")

get_filename_component(_fatops_libraries "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
if(NOT TARGET fatops::torch)
  # A program calls nothing in this library, so the linker has to be told to keep it.
  add_library(fatops::torch INTERFACE IMPORTED)
  target_link_libraries(fatops::torch INTERFACE fatops::fatops -Wl,--push-state,--no-as-needed
                                                "${_fatops_libraries}/libfatops_torch.so" -Wl,--pop-state)
endif()
if(EXISTS "${_fatops_libraries}/libfatops_onnxruntime.so")
  set(fatops_ONNXRUNTIME_LIBRARY "${_fatops_libraries}/libfatops_onnxruntime.so")
endif()
unset(_fatops_libraries)
