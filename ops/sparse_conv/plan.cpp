#include "sparse_conv/plan.h"

#include <string_view>

namespace fatops::detail::convolution {
namespace {

bool has_wgmma(const Gpu& gpu) {
  const std::string_view image = gpu.image.name;
  return image == "sm_90a" || image == "compute_90a";
}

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

// The most stages with which `blocks` still share a multiprocessor. Occupancy gives way if they are under `min_stages`.
int count_stages(int stage_bytes, int table_bytes, int blocks, int min_stages, const Gpu& gpu) {
  constexpr int kReservedBytes = 1024;  // CUDA keeps these for each block.
  const auto stages_with = [&](int sharing) {
    const int per_block = (gpu.shared_bytes_per_block + kReservedBytes) / sharing - kReservedBytes;
    return (per_block - kStageAlignment - table_bytes) / stage_bytes;
  };
  while (blocks > 1 && stages_with(blocks) < min_stages) --blocks;
  return greater(lesser(stages_with(blocks), tuning::kMaxStages), 2);
}

// The widest tile reads the least, unless it is mostly empty or leaves multiprocessors idle, as coarse levels can.
int gather_tile_n(int n, int busy_tiles, int widest, const Gpu& gpu) {
  int tile_n = widest;
  const auto is_wasteful = [&] {
    const int64_t blocks = int64_t{busy_tiles} * ceil_div(n, tile_n);
    return 4 * round_up(n, tile_n / 2) <= 3 * round_up(n, tile_n) || (tile_n > 64 && 2 * blocks <= gpu.multiprocessors);
  };
  while (tile_n > 32 && is_wasteful()) tile_n /= 2;
  return tile_n;
}

SplitKPlan plan_split_k(const Problem& problem, const GatherPlan& plan, int busy_tiles, const Gpu& gpu) {
  const tuning::SplitKPolicy policy = plan.math == Math::split_tf32 ? tuning::kSplitKSplitTf32
                                      : plan.math == Math::tf32     ? tuning::kSplitKTf32
                                                                    : tuning::kSplitK16Bit;
  const int volume = problem.gather.volume;
  const int wave = gpu.multiprocessors * tuning::gather_blocks_per_sm(plan.tile_n) / plan.tiles_n;
  const int chunks = ceil_div(problem.gather.k, per_chunk(problem.dtype));
  const int min_steps =
      problem.schedule != nullptr ? lesser(policy.min_steps, tuning::kMinScheduledSteps) : policy.min_steps;
  const int min_offsets = ceil_div(min_steps * kLineBytes / kChunkBytes, chunks);
  if (!allows_split_k(plan.tiles_m, volume) || volume < 2 * min_offsets || busy_tiles > policy.max_waves * wave)
    return {};
  const int extra = lesser(static_cast<int>(policy.extra_waves * wave), ceil_div(busy_tiles * volume, min_offsets));
  const int wanted = lesser(static_cast<int>(policy.slot_waves * wave), extra + lesser(extra, busy_tiles));
  const int64_t slot_bytes = int64_t{plan.tiles_n} * plan.tile_n * kGatherTileM * int64_t{sizeof(float)};
  const auto slots = static_cast<int>(lesser<int64_t>(wanted, problem.max_partial_bytes / slot_bytes));
  if (slots < 2 || (slots < wanted && slots < tuning::kMinSlotWaves * wave)) return {};
  return {lesser(extra, slots), slots, min_offsets};
}

GatherPlan plan_gather(const Problem& problem, Math math, const Gpu& gpu) {
  const GatherProblem& gather = problem.gather;
  GatherPlan plan;
  if (!gather.d) return plan;
  if (math == Math::portable || gather.k == 0) {
    plan.tile_n = portable_tile_n(problem.dtype, gather.n);
    plan.tiles_m = ceil_div(gather.m, kPortableTileM);
    plan.tiles_n = ceil_div(gather.n, plan.tile_n);
    return plan;
  }
  plan.math = math;
  plan.tiles_m = ceil_div(gather.m, kGatherTileM);
  const int busy_tiles = problem.expected_m > 0 ? ceil_div(problem.expected_m, kGatherTileM) : plan.tiles_m;
  // Only warpgroups have the registers and the shared memory for 256 columns.
  plan.tile_n = gather_tile_n(gather.n, busy_tiles, has_wgmma(gpu) && math != Math::split_tf32 ? 256 : 128, gpu);
  // On an H200 a room's layer of 96 channels takes 31 us with this tile, and 36 with one of 128.
  if (plan.tile_n == 128 && gather.n <= 96 && has_wgmma(gpu) && size_of(problem.dtype) == 2) plan.tile_n = 96;
  // The weight's gradient fills what the gather leaves idle. A next layer would only wait there, and MinkUNet34C took
  // 2 to 3% longer on two clouds of three.
  plan.releases_early = static_cast<bool>(problem.weight.grad_weight);
  plan.tiles_n = ceil_div(gather.n, plan.tile_n);
  plan.split_k = plan_split_k(problem, plan, busy_tiles, gpu);

  const int64_t blocks = int64_t{busy_tiles + plan.split_k.extra_slices} * plan.tiles_n;
  const bool prefers_occupancy =
      plan.tile_n == 32 &&
      (math == Math::split_tf32 || blocks > int64_t{tuning::kNarrowBlocksPerSmToDropAStage} * gpu.multiprocessors);
  const int stage_bytes = (kGatherTileM + plan.tile_n) * kLineBytes;
  const int table_bytes = gather_table_bytes(plan.tile_n, gather.volume);
  plan.stages = count_stages(stage_bytes, table_bytes, tuning::gather_blocks_per_sm(plan.tile_n),
                             tuning::kMinStages - (prefers_occupancy ? 1 : 0), gpu);
  plan.shared_bytes = kStageAlignment + plan.stages * stage_bytes + table_bytes;
  return plan;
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
    plan.tile_m = plan.tile_n = kNarrowWeightTile;
    return tuning::narrow_weight_blocks_per_sm(element_bytes);
  }
  plan.kernel = WeightKernel::wide;
  plan.tile_m = narrower <= 64 ? 64 : 128;
  const bool is_widest = narrower > 64 && element_bytes == 2 && problem.out_channels % 256 == 0 && has_wgmma(gpu);
  plan.tile_n = is_widest ? 256 : plan.tile_m;
  const int blocks = tuning::wide_weight_blocks_per_sm(plan.tile_n);
  const int stage_bytes = (plan.tile_m + plan.tile_n) * kLineBytes;
  const int pair_bytes = 8 * tuning::wide_weight_pair_batch(plan.tile_n);
  plan.stages = count_stages(stage_bytes, pair_bytes, blocks, tuning::kMinStages, gpu);
  plan.shared_bytes = kStageAlignment + plan.stages * stage_bytes + pair_bytes;
  return blocks;
}

WeightPlan plan_weight_gradient(const WeightProblem& problem, Math math, const Gpu& gpu) {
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
  // Each list has one slice. Further ones fill a wave, if there are pairs enough.
  const int64_t wave = int64_t{blocks_per_sm} * gpu.multiprocessors / tiles;
  const int64_t worthwhile = int64_t{problem.capacity} * problem.volume / tuning::kMinPairsPerSlice;
  const int64_t further = lesser(greater(wave - problem.volume, wave / 2), worthwhile);
  plan.slices = problem.volume + static_cast<int>(greater<int64_t>(further, 1));
  plan.blocks = plan.slices * tiles;
  return plan;
}

const char* cublas_obstacle(const Problem& problem, Math math, bool (*has_cublas)()) {
  const GatherProblem& gather = problem.gather;
  if (math != Math::portable) return "the tensor-core kernels need no second pass for the epilogue";
  if (size_of(problem.dtype) == 2) return "it would round the sums before the epilogue";
  if (int64_t{gather.m} * gather.n * gather.k < tuning::kMinCublasProducts) return "the product is too small";
  return has_cublas() ? nullptr : "it is not installed";
}

}  // namespace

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
  return {name_of(math, problem.dtype, gpu), false, plan_gather(problem, math, gpu),
          plan_weight_gradient(problem.weight, math, gpu)};
}

}  // namespace fatops::detail::convolution
