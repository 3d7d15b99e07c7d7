# libfatops_onnxruntime.so. It needs ONNX Runtime's C header and none of its libraries, and is left out without it.

# Not cached, since pip deletes its build environment.
find_path(FATOPS_ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATHS $ENV{CONDA_PREFIX}/include
          PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_CACHE)
set(version 0)
if(FATOPS_ONNXRUNTIME_INCLUDE_DIR)
  file(STRINGS ${FATOPS_ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION ")
  string(REGEX MATCH "[0-9]+" version "${version}")
endif()
if(NOT version GREATER_EQUAL 18)
  message(STATUS "fatops: onnxruntime_c_api.h of 1.18 or later was not found, so the ONNX Runtime library is left out")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
fatops_add_adapter(fatops_onnxruntime ${sources})
target_include_directories(fatops_onnxruntime SYSTEM PUBLIC ${FATOPS_ONNXRUNTIME_INCLUDE_DIR})
