// Stands in for ops/core/cuda/queue.h.
#pragma once

// `entry` has lost its parameter types. The one caller, `launch` in launch.cuh, still has them in `kernel`.
#define queue_kernel(config, entry, arguments) \
  ::fatops::emulator::launch_kernel(kernel, (config).gridDim, (config).blockDim, arguments, (config).dynamicSmemBytes)
