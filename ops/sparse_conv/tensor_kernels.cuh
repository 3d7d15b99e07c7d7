// The kernels of sm_80 and later. Those of products.cuh serve older images and fp64.
#pragma once

#include <functional>

#include "core/cuda/launch.cuh"
#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

struct TensorGather {
  const char* variant = nullptr;       // Null if these kernels do not take the problem.
  std::function<void(PdlChain&)> run;  // Its last kernel releases the next only once all before it have ended.
};

// Reserves workspace.
TensorGather plan_tensor_gather(const Problem& problem, Call& call);

// What a kernel needs to sum its pieces of the pair lists.
struct PieceSums {
  int pieces;
  const int* starts;
  void* partials;
  bool starts_are_ready;  // Otherwise the kernel just before writes them.
};

// How the weight's gradient is cut into tiles, each of which one block sums over one piece of a pair list.
struct WeightTiles {
  int rows = 0;  // 0 if the kernels do not take the problem.
  int columns = 0;
  int blocks_per_multiprocessor = 0;
  void (*run)(const WeightProblem& problem, const PieceSums& sums, int64_t blocks, const Call& call) = nullptr;

  int64_t count(const WeightProblem& problem) const {
    return int64_t{ceil_div(problem.in_channels, rows)} * ceil_div(problem.out_channels, columns);
  }
};

// The first takes wide layers of whole chunks, and the second the others.
WeightTiles wide_weight_tiles(const WeightProblem& problem, const Call& call);
WeightTiles narrow_weight_tiles(const WeightProblem& problem, const Call& call);

}  // namespace fatops::detail::convolution
