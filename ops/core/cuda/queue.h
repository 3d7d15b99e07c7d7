// The one way in which the library's kernels are queued. gpu.cpp implements it.
#pragma once

#include <cuda_runtime_api.h>

namespace fatops::detail {

// As `cudaLaunchKernelExC`, in the thread's current context.
cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* entry, void** arguments);

}  // namespace fatops::detail
