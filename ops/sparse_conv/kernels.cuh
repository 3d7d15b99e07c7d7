// The launchers of the GPU kernels. Each constructor reserves the workspace that its plan needs.
#pragma once

#include "core/cuda/launch.cuh"
#include "sparse_conv/packing.cuh"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {

// How the gather's blocks divide its tiles. See tile_scheduler.cuh.
struct TileSchedule {
  SchedulePlan plan;
  uint32_t* masks = nullptr;     // For stream-K, the offsets that some row of each tile has.
  unsigned* counters = nullptr;  // A ticket for each tile along N, and then flags. 0 before a launch, and after it.
  float4* partials = nullptr;    // [tiles along N, workers, a block's accumulators]
  bool is_ready = false;         // The caller has set the masks and counters. Otherwise the kernel just before does.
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
  TileSchedule schedule_;
  bool follows_layer_;
};

// What `TensorGather` runs if the plan is narrow.
void launch_narrow_gather(const GatherProblem& problem, const GatherPlan& plan, Grid grid, const Call& call);

// A gather of at most `kThinGatherN` columns, with no epilogue. `problem.b` is [volume, n, k], and `k` is whole runs.
void launch_thin_gather(const GatherProblem& problem, DType dtype, PdlChain& chain, const Call& call);

// A gather for every image and dtype. `problem.b` is [volume, k, n].
void launch_portable_gather(const GatherProblem& problem, DType dtype, const GatherPlan& plan, const Call& call);

// How the blocks of the weight's gradient cut the pair lists, and where they leave their sums.
struct PairSlices {
  int most;  // Of all the lists together, in one round.
  int rounds;
  int first_round;    // Of this launch.
  int* starts;        // [volume + 1] gets each offset's first slot, and then the number of slots.
  void* partials;     // [most * rounds, slot_elements], in the accumulator type.
  bool starts_early;  // Otherwise it waits for the kernel just before, which writes operands or is the previous round.
};

// A slice's sums are [in_channels, out_channels], and start at a whole vector.
FATOPS_INLINE int64_t slot_elements(const WeightProblem& problem) {
  return round_up(problem.in_channels * problem.out_channels, 4);
}

// Which of the call's kernels for the features' gradient may run beside those for the weight's.
enum class Overlap : uint8_t { none, with_previous, with_next };

// The gradients of the weight and the bias.
class WeightGradient {
 public:
  WeightGradient(const WeightProblem& problem, const WeightPlan& plan, Call& call);

  void run(const Call& call, PdlChain& chain, Overlap overlap) const;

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
