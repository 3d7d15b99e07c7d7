#include "sparse_conv/plan.h"

#include <string_view>

#include "sparse_conv/tuning.h"
#include "sparse_conv/weight_tuning.h"

namespace fatops::detail::convolution {
namespace {

const Variant kFewPairs{"few_pairs"};  // Those that are few enough for one round of the weight's gradient.
constexpr int kMaxSlots = 1 << 22;  // More than a table of a terabyte needs, and few enough to count pairs in 32 bits.

int per_chunk(DType dtype) { return kChunkBytes / static_cast<int>(size_of(dtype)); }

const char* tensor_core_obstacle(DType dtype, bool allows_tf32, int arch) {
  if (arch < kTensorArch) return "it needs an image of sm_80 or later";
  if (dtype == DType::f64) return "it takes no fp64";
  // The other cards' TF32 is no faster than their fp32, so two products would be slower than one.
  const bool splits = arch == 80 || arch == 90 || arch / 10 == 10;
  return dtype == DType::f32 && !allows_tf32 && !splits ? "in this image fp32 needs allow_tf32" : nullptr;
}

const char* name_of(Math math, DType dtype, const Gpu& gpu) {
  if (math == Math::split_tf32) return "implicit GEMM, split TF32";
  if (math != Math::portable) return has_wgmma(gpu) ? "implicit GEMM, wgmma" : "implicit GEMM, mma";
  return has_wmma(dtype, gpu.image.arch) ? "implicit GEMM, wmma" : "implicit GEMM, scalar";
}

// The narrowest compiled tile that covers `n`, or else the widest.
int portable_tile_n(DType dtype, int n) {
  return size_of(dtype) == 2 && n > 64 ? 128 : size_of(dtype) <= 4 && n > 32 ? 64 : 32;
}

// The stages that fit when `blocks` share a multiprocessor.
int stages_with(int blocks, int stage_bytes, int table_bytes, const Gpu& gpu) {
  constexpr int kReservedBytes = 1024;  // CUDA keeps these for each block.
  const int per_block = (gpu.shared_bytes_per_block + kReservedBytes) / blocks - kReservedBytes;
  return (per_block - kStageAlignment - table_bytes) / stage_bytes;
}

// The most stages with which `blocks` still share a multiprocessor. Occupancy gives way if they are under `min_stages`.
int count_stages(int stage_bytes, int table_bytes, int blocks, int min_stages, const Gpu& gpu) {
  while (blocks > 1 && stages_with(blocks, stage_bytes, table_bytes, gpu) < min_stages) --blocks;
  return greater(lesser(stages_with(blocks, stage_bytes, table_bytes, gpu), tuning::kMaxStages), 2);
}

// Plans the gather on the tensor cores.
class GatherPlanner {
 public:
  GatherPlanner(const Problem& problem, Math math, const Gpu& gpu)
      : problem_(problem),
        gather_(problem.gather),
        gpu_(gpu),
        math_(math),
        uses_wgmma_(has_wgmma(gpu) && math != Math::split_tf32),
        chunks_(ceil_div(gather_.k, per_chunk(problem.dtype))),
        steps_(ceil_div<int64_t>(int64_t{gather_.volume} * chunks_, kStepChunks)),
        tiles_(ceil_div(gather_.m, kGatherTileM)),
        busy_tiles_(problem.expected_m > 0 ? ceil_div(problem.expected_m, kGatherTileM) : tiles_) {}

  GatherPlan plan() const {
    if (const GatherPlan narrow = plan_narrow(); narrow.is_narrow) return narrow;
    const GatherPlan split = plan_tiles(true);
    return split.schedule.kind == Scheduling::stream_k ? split : plan_tiles(false);
  }

 private:
  static constexpr int kStepChunks = kLineBytes / kChunkBytes;

  GatherPlan start_plan(int tile_n) const {
    GatherPlan plan;
    plan.math = math_;
    plan.tile_n = tile_n;
    plan.tiles_m = tiles_;
    plan.tiles_n = ceil_div(gather_.n, tile_n);
    return plan;
  }

  GatherPlan plan_narrow() const {
    const bool suits = gather_.volume == 1 || gather_.volume > kOffsetsPerPass ||
                       (math_ == Math::split_tf32 && busy_tiles_ > tuning::kMinNarrowTilesPerSm * gpu_.multiprocessors);
    const int64_t bytes = kNarrowHeaderBytes + int64_t{gather_.volume} * chunks_ * kNarrowGatherN * kChunkBytes;
    const int table_bytes = slab_table_bytes(gather_.volume);
    const int64_t room = (gpu_.shared_bytes_per_block - bytes) / table_bytes / 4 * 4;
    if (!suits || gather_.n > kNarrowGatherN || room < tuning::kMinNarrowGatherWarps) return {};
    const auto warps = static_cast<int>(lesser<int64_t>(room, kMaxNarrowGatherWarps));
    GatherPlan plan = start_plan(kNarrowGatherN);
    plan.is_narrow = true;
    plan.threads = 32 * warps;
    plan.schedule.workers = lesser(gpu_.multiprocessors, 2 * tiles_);
    plan.shared_bytes = static_cast<int>(bytes) + warps * table_bytes;
    return plan;
  }

  // The widest tile reads the least, unless it is mostly empty or leaves multiprocessors idle, as coarse levels can.
  int choose_tile_n(bool may_split) const {
    const int n = gather_.n;
    int tile_n = uses_wgmma_ ? 256 : 128;  // Only warpgroups have the registers for 256 columns.
    const auto is_wasteful = [&] {
      const int64_t blocks = int64_t{busy_tiles_} * ceil_div(n, tile_n);
      const int fill = may_split ? tuning::kStreamKFillColumns / tile_n : 2;
      return 4 * round_up(n, tile_n / 2) <= 3 * round_up(n, tile_n) ||
             (tile_n > 64 && fill * blocks <= gpu_.multiprocessors && !kNarrowTilesVariant.is_skipped());
    };
    while (tile_n > 32 && is_wasteful()) tile_n /= 2;
    // On an H100, a room's transposed layer of 96 channels takes 32 us in fp32 with this tile, and 37 with one of 128.
    const bool has_96 = math_ == Math::split_tf32 || (uses_wgmma_ && math_ != Math::tf32);
    return tile_n == 128 && n <= 96 && has_96 ? 96 : tile_n;
  }

  GatherPlan plan_tiles(bool may_split) const {
    GatherPlan plan = start_plan(choose_tile_n(may_split));
    plan.threads = kGatherThreads;
    // The weight's gradient fills what the gather leaves idle: on an H100, both gradients of a room's layer of 256
    // channels take 144 us, and 152 with a late release. A next layer would only wait there.
    plan.releases_early = static_cast<bool>(problem_.weight.grad_weight);
    const int stage_bytes = (kGatherTileM + plan.tile_n) * kLineBytes;
    const int table_bytes = gather_table_bytes(plan.tile_n, gather_.volume);
    const auto workers_with = [&](int blocks) { return greater(blocks * gpu_.multiprocessors / plan.tiles_n, 1); };
    int blocks = tuning::gather_blocks_per_sm(plan.tile_n, problem_.dtype == DType::f32 && !uses_wgmma_);
    if (stages_with(blocks, stage_bytes, table_bytes, gpu_) < tuning::kMinStages) blocks = 1;

    if (suits_queue(workers_with(1), workers_with(blocks))) {
      plan.schedule = {Scheduling::queue, tiles_, workers_with(blocks)};
    } else if (may_split) {
      if (plan.tile_n > 64) blocks = 1;  // On a room, 96 channels take 23.5 us with one block and 24.5 with two.
      plan.schedule = plan_stream_k(plan, workers_with(blocks));
    } else {
      if (!gains_from_two_blocks(plan.tile_n, workers_with(1))) blocks = 1;
      plan.schedule = {Scheduling::fixed, tiles_, lesser(workers_with(blocks), tiles_)};
    }
    plan.stages = lesser(stages_with(blocks, stage_bytes, table_bytes, gpu_), kMaxGatherStages);
    plan.shared_bytes = kStageAlignment + plan.stages * stage_bytes + table_bytes;
    return plan;
  }

  bool gains_from_two_blocks(int tile_n, int multiprocessors) const {
    if (gather_.volume > tuning::kMaxShortTileOffsets)
      return busy_tiles_ > tuning::kMinTilesPerSmForTwoBlocks * multiprocessors;
    return busy_tiles_ > multiprocessors && (tile_n <= 64 || busy_tiles_ <= 2 * multiprocessors);
  }

  // A dense product's tiles are all alike. The counter needs a schedule or a workspace.
  bool suits_queue(int multiprocessors, int workers) const {
    return gather_.neighbors != nullptr && (problem_.schedule != nullptr || problem_.max_partial_bytes > 0) &&
           busy_tiles_ > greater(tuning::kMinQueuedTilesPerSm * multiprocessors, (kFixedTurns + 1) * workers);
  }

  // Its kind is `fixed` if stream-K does not suit.
  SchedulePlan plan_stream_k(const GatherPlan& plan, int workers) const {
    const tuning::StreamKPolicy policy = math_ == Math::split_tf32 ? tuning::kStreamKSplitTf32
                                         : !uses_wgmma_            ? tuning::kStreamKMma
                                         : math_ == Math::tf32     ? tuning::kStreamKWgmmaTf32
                                                                   : tuning::kStreamKWgmma;
    const double min_steps = policy.min_steps * (plan.releases_early ? tuning::kStreamKStepsBeforeWeight : 1);
    if (gather_.volume == 1 || !allows_stream_k(gather_.m, gather_.volume) || static_cast<double>(steps_) < min_steps)
      return {};
    const int64_t ranges = ceil_div<int64_t>(busy_tiles_ * steps_, tuning::kMinRangeSteps);
    const int64_t wanted = lesser<int64_t>(workers, ranges);
    const int64_t slot_bytes = int64_t{plan.tiles_n} * plan.tile_n * kGatherTileM * int64_t{sizeof(float)};
    const auto slots = static_cast<int>(lesser(wanted, problem_.max_partial_bytes / slot_bytes));
    if (slots < 2 || slots < lesser(tuning::kMinStreamKBlocks * static_cast<double>(wanted), 2.0 * busy_tiles_))
      return {};
    return {Scheduling::stream_k,
            tiles_,
            slots,
            chunks_,
            policy.tile_chunks,
            tuning::kMinRangeSteps * kStepChunks,
            ceil_div(tuning::kMinSliceSteps * kStepChunks, chunks_)};
  }

  const Problem& problem_;
  const GatherProblem& gather_;
  const Gpu& gpu_;
  Math math_;
  bool uses_wgmma_;
  int chunks_;     // Of an offset.
  int64_t steps_;  // Of a tile that has all the offsets.
  int tiles_;
  int busy_tiles_;  // Those that are not padding.
};

GatherPlan plan_gather(const Problem& problem, Math math, const Gpu& gpu) {
  const GatherProblem& gather = problem.gather;
  GatherPlan plan;
  if (!gather.d) return plan;
  if (math != Math::portable && gather.k > 0) return GatherPlanner(problem, math, gpu).plan();
  plan.tile_n = portable_tile_n(problem.dtype, gather.n);
  plan.tiles_m = ceil_div(gather.m, kPortableTileM);
  plan.tiles_n = ceil_div(gather.n, plan.tile_n);
  return plan;
}

// It reads the least, but leaves a wave of `wgmma` blocks too few slices to even out the lists of the largest weights.
// Without `wgmma` it needs the shared memory of the GPUs that it was measured for.
bool prefers_widest_weight_tile(const WeightProblem& problem, const Gpu& gpu) {
  if (!has_wgmma(gpu)) return gpu.shared_bytes_per_block >= tuning::kMinSharedBytesForWidestWeightTile;
  const int64_t tiles = int64_t{ceil_div(problem.in_channels, 128)} * (problem.out_channels / 256);
  return gpu.multiprocessors / tiles >= int64_t{tuning::kMinSlicesPerListForWidestTile} * problem.volume;
}

// Returns the blocks that share a multiprocessor.
int choose_weight_tile(const WeightProblem& problem, const Gpu& gpu, WeightPlan& plan) {
  const auto element_bytes = static_cast<int>(size_of(problem.dtype));
  const int chunk = per_chunk(problem.dtype), narrower = lesser(problem.in_channels, problem.out_channels);
  if (plan.math == Math::portable) {
    plan.tile_m = kPortableTileM;
    plan.tile_n = portable_tile_n(problem.dtype, problem.out_channels);
    return tuning::kPortableWeightBlocksPerSm;
  }
  if (problem.in_channels % chunk != 0 || problem.out_channels % chunk != 0 || narrower <= kNarrowWeightTile) {
    plan.kernel = WeightKernel::narrow;
    plan.tile_n = kNarrowWeightTile;
    const bool is_thin = problem.in_channels <= kThinWeightTileM && problem.out_channels % 4 == 0;
    plan.tile_m = is_thin ? kThinWeightTileM : kNarrowWeightTile;
    return tuning::narrow_weight_blocks_per_sm(element_bytes, is_thin);
  }
  plan.kernel = WeightKernel::wide;
  plan.tile_m = narrower <= 64 ? 64 : 128;
  const bool is_widest = narrower > 64 && element_bytes == 2 && problem.out_channels % 256 == 0 &&
                         prefers_widest_weight_tile(problem, gpu);
  plan.tile_n = is_widest ? 256 : plan.tile_m;
  const int blocks = tuning::wide_weight_blocks_per_sm(plan.tile_n);
  const int stage_bytes = (plan.tile_m + plan.tile_n) * kLineBytes;
  plan.stages = count_stages(stage_bytes, kWideWeightTableBytes, blocks, tuning::kMinStages, gpu);
  plan.shared_bytes = kStageAlignment + plan.stages * stage_bytes + kWideWeightTableBytes;
  return blocks;
}

void plan_rounds(const WeightProblem& problem, int64_t tiles, WeightPlan& plan) {
  int64_t rounds = ceil_div(int64_t{problem.capacity} * problem.volume, plan.slices * tuning::kMaxEntriesPerSlice);
  const bool keeps_step = plan.math != Math::portable && tiles == 1 && problem.volume >= tuning::kMinListsToKeepStep;
  if (keeps_step) {
    const int64_t row_bytes = (int64_t{problem.in_channels} + problem.out_channels) * size_of(problem.dtype);
    rounds = greater(rounds, problem.capacity * row_bytes / tuning::kOperandBytesPerRound);
  }
  const int least_rounds = kFewPairs.is_skipped() ? 3 : 1;
  plan.rounds = static_cast<int>(greater<int64_t>(lesser<int64_t>(rounds, kMaxSlots / plan.slices), least_rounds));
  plan.launches = keeps_step ? plan.rounds : 1;
}

WeightPlan plan_weight_gradient(const WeightProblem& problem, Math math, bool follows_gather, const Gpu& gpu) {
  WeightPlan plan;
  plan.math = math;
  if (problem.grad_bias) {
    plan.bias_groups = lesser(greater(problem.grad_rows / tuning::kRowsPerBiasGroup, 1),
                              tuning::kBiasGroupsPerSm * gpu.multiprocessors);
  }
  if (!problem.grad_weight) return plan;
  const int blocks_per_sm = choose_weight_tile(problem, gpu, plan);
  const int64_t tiles =
      int64_t{ceil_div(problem.in_channels, plan.tile_m)} * ceil_div(problem.out_channels, plan.tile_n);
  // Each list has one slice. Further ones fill a wave, or else add half of one, if there can be pairs enough.
  int64_t wave = int64_t{blocks_per_sm} * gpu.multiprocessors / tiles;
  // Short slices should not wait for the multiprocessors that the gather's last tiles hold.
  const bool is_quick =
      plan.kernel == WeightKernel::narrow ||
      (plan.kernel == WeightKernel::wide && size_of(problem.dtype) == 2 && tiles == 1 && plan.tile_n < 256);
  const bool is_small = problem.capacity <= tuning::kMaxRowsPerSmForPartialWave * gpu.multiprocessors;
  if (follows_gather && is_quick && is_small)
    wave = wave * tuning::kPartialWavePercent / 100;
  else if (plan.tile_m == kThinWeightTileM && size_of(problem.dtype) == 2 && is_small)
    wave = wave * tuning::kThinWavePercent / 100;
  const int64_t entries = int64_t{problem.capacity} * problem.volume;
  if (plan.tile_n == 256 && !has_wgmma(gpu) && wave > 0) {
    const int64_t to_even_out = ceil_div(int64_t{tuning::kEvenSlicesPerList} * problem.volume, wave);
    wave *= greater<int64_t>(lesser(to_even_out, entries / tuning::kMinEntriesPerSliceForMoreWaves / wave), 1);
  }
  const int64_t worthwhile = entries / tuning::kMinPairsPerSlice;
  const int64_t further =
      lesser(2 * wave >= 3 * int64_t{problem.volume} ? wave - problem.volume : wave / 2, worthwhile);
  plan.slices = problem.volume + static_cast<int>(greater<int64_t>(further, 1));
  plan_rounds(problem, tiles, plan);
  plan.blocks = plan.slices * tiles * plan.rounds / plan.launches;
  // A submanifold layer's longest list has about a third of the pairs.
  const int longest = plan.slices * plan.rounds / lesser(problem.volume, 3);
  plan.sum_threads = 1 << lesser(log2_ceil(ceil_div(longest, tuning::kSlicesPerSumThread)), 5);
  return plan;
}

// A tile would be almost all padding: in N, and in K too, since few of a large window's cells are occupied.
bool is_thin(const GatherProblem& gather, Math math) {
  return math != Math::portable && gather.d && gather.n <= kThinGatherN && gather.volume > kOffsetsPerPass &&
         gather.k > 0 && gather.k % kThinLaneK == 0 && gather.a.is_in_chunks() && gather.epilogue.is_empty();
}

const char* cublas_obstacle(const Problem& problem, Math math, bool (*has_cublas)()) {
  const GatherProblem& gather = problem.gather;
  if (math != Math::portable) return "the tensor-core kernels need no second pass for the epilogue";
  if (size_of(problem.dtype) == 2) return "it would round the sums before the epilogue";
  if (int64_t{gather.m} * gather.n * gather.k < tuning::kMinCublasProducts) return "the product is too small";
  return has_cublas() ? nullptr : "it is not installed";
}

}  // namespace

bool has_wgmma(const Gpu& gpu) {
  const std::string_view image = gpu.image.name;
  return image == "sm_90a" || image == "compute_90a";
}

Math choose_math(DType dtype, bool allows_tf32, const Gpu& gpu, Refusals& refusals) {
  if (!refusals.admits(kTensorCoresVariant, tensor_core_obstacle(dtype, allows_tf32, gpu.image.arch)))
    return Math::portable;
  if (dtype == DType::f32) return allows_tf32 ? Math::tf32 : Math::split_tf32;
  return dtype == DType::f16 ? Math::f16 : Math::bf16;
}

Plan make_plan(const Problem& problem, bool allows_tf32, const Gpu& gpu, bool (*has_cublas)(), Refusals& refusals) {
  const Math math = choose_math(problem.dtype, allows_tf32, gpu, refusals);
  const bool is_dense = problem.gather.d && problem.gather.neighbors == nullptr;
  // A variant that is skipped must not be loaded either.
  if (is_dense && refusals.admits(kCublasVariant,
                                  kCublasVariant.is_skipped() ? nullptr : cublas_obstacle(problem, math, has_cublas)))
    return {"cuBLAS", true, {}, {}};
  if (is_thin(problem.gather, math))
    return {"pair by pair", false, {}, plan_weight_gradient(problem.weight, math, false, gpu), true};
  return {name_of(math, problem.dtype, gpu), false, plan_gather(problem, math, gpu),
          plan_weight_gradient(problem.weight, math, static_cast<bool>(problem.gather.d), gpu)};
}

}  // namespace fatops::detail::convolution
