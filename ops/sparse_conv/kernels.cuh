// The launchers of the GPU kernels. Each constructor reserves the workspace that its plan needs.
#pragma once

#include "core/cuda/launch.cuh"
#include "sparse_conv/packing.cuh"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {

// What the kernels need for split-K of the gather. See split_k.cuh.
struct SplitK {
  int tiles = 0;
  SplitKPlan plan;
  uint8_t* offset_counts = nullptr;  // [tiles, rounded up to 4]: the offsets that some row of each tile has.
  unsigned* arrivals = nullptr;      // [slots, tiles along N]: 0 before a launch, and again after it.
  float4* partials = nullptr;        // [slots, tiles along N, a block's accumulators]
  bool is_scheduled = false;  // The caller has counted the tiles' offsets. Otherwise the kernel just before does.
};

// The forward pass or the features' gradient, on the tensor cores of sm_80 and later.
class TensorGather {
 public:
  TensorGather(const Problem& problem, const GatherPlan& plan, Call& call);

  // Its last kernel lets a dependent one start only once all before it have ended.
  void run(const Call& call, PdlChain& chain) const;

 private:
  const GatherPlan& plan_;
  GatherProblem problem_;
  Packing a_;
  Packing b_;
  SplitK split_k_;
  bool follows_layer_;
};

// The same for every image and dtype. `problem.b` is [volume, k, n].
void launch_portable_gather(const GatherProblem& problem, DType dtype, const GatherPlan& plan, const Call& call);

// How the blocks of the weight's gradient cut the pair lists, and where they leave their sums.
struct PairSlices {
  int most;                 // Of all the lists together.
  int* starts;              // [volume + 1] gets each offset's first slice, and then the number of slices.
  void* partials;           // [slices, in_channels, out_channels], in the accumulator type.
  bool operands_are_ready;  // Otherwise the kernel just before may write them.
};

// The gradients of the weight and the bias.
class WeightGradient {
 public:
  WeightGradient(const WeightProblem& problem, const WeightPlan& plan, Call& call);

  // After the features' gradient, its slices fill the multiprocessors that the last tiles of that leave idle.
  void run(const Call& call, PdlChain& chain, bool follows_tensor_gather) const;

 private:
  const WeightProblem& problem_;
  const WeightPlan& plan_;
  void* partials_ = nullptr;
  int* starts_ = nullptr;
  void* bias_partials_ = nullptr;
};

void launch_narrow_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                          const Call& call);
void launch_wide_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                        const Call& call);

}  // namespace fatops::detail::convolution
