// CUDA's error codes as the library's exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace fatops::detail {

inline void check_cuda(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the next call starts clean.
  fail(error == cudaErrorMemoryAllocation ? Code::out_of_memory : Code::runtime_error, "CUDA error ",
       static_cast<int>(error), " (", cudaGetErrorName(error), ") while ", doing, ": ", cudaGetErrorString(error));
}

}  // namespace fatops::detail
