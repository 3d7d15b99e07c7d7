#include "deform_conv/plan.h"

namespace fatops::detail::deformable {
namespace {

using convolution::has_wgmma;

const Variant kRegisterSamples{"register_samples"};
const Variant kFewSamples{"few_samples"};  // Those that are too few to be worth sorting.

// The slices with which the tiles that are left after the whole waves end soonest.
int count_slices(int tiles, int tile_n, int wave, int steps) {
  int best = 1;
  double least = steps + tuning::kStepsToStartABlock;
  for (int slices = 2; slices <= steps && tiles * slices <= 2 * wave; ++slices) {
    const double time = ceil_div(tiles * slices, wave) * (ceil_div(steps, slices) + tuning::kStepsToStartABlock) +
                        tuning::kStepsToAddSlices +
                        tuning::kStepsForAWaveOfPartials * tile_n / 128 * tiles * slices / wave;
    if (time < least) {
      least = time;
      best = slices;
    }
  }
  return best;
}

// For the weight's gradient in TF32, cuBLAS splits K only if its tiles of 128 x 128 leave multiprocessors idle, and not
// if they spill into a last wave that is nearly empty. A batch of equal slices makes up for that.
int count_even_slices(int64_t tiles, int pixels, const Gpu& gpu) {
  const auto time_with = [&](int slices) {
    const auto waves = ceil_div<int64_t>(tiles * slices, gpu.multiprocessors);
    return waves * (pixels / slices + tuning::kPixelsToWriteATile);
  };
  int best = 1;
  for (int slices = 2; tiles > gpu.multiprocessors && slices <= tuning::kMostEvenSlices; ++slices) {
    if (pixels % slices == 0 && time_with(slices) < time_with(best)) best = slices;
  }
  return best;
}

// Enough to fill the GPU. cuBLAS splits K itself for one group, but not for a batch of them.
int count_weight_slices(const Problem& problem, const BackwardPlan& plan, bool allows_tf32, const Gpu& gpu) {
  const Shape& shape = problem.shape;
  const Chunks chunks(shape, problem.dtype);
  const int depth = chunks.depth * chunks.elements;
  if (!plan.uses_cublas) {
    const int64_t tiles = int64_t{shape.groups} * ceil_div(shape.group_outputs(), convolution::kPortableTileM) *
                          ceil_div(depth, portable_tile_n(size_of(problem.dtype)));
    const auto to_fill = static_cast<int>(ceil_div<int64_t>(4 * int64_t{gpu.multiprocessors}, tiles));
    return lesser(to_fill, ceil_div(plan.round, 256));
  }
  const int64_t tiles = int64_t{ceil_div(shape.group_outputs(), 128)} * ceil_div(depth, 128);
  if (shape.groups > 1) {
    const auto to_fill = static_cast<int>(tuning::kWavesOfSlices * gpu.multiprocessors / tiles);
    const int slices = lesser(to_fill, plan.round / tuning::kLeastPixelsPerSlice);
    return slices / shape.groups >= tuning::kLeastSlicesPerGroup ? slices : 1;
  }
  const bool is_one_tf32_round = problem.dtype == DType::f32 && allows_tf32 && plan.round == shape.out_pixels();
  return is_one_tf32_round ? count_even_slices(tiles, plan.round, gpu) : 1;
}

bool admits_cublas(DType dtype, const Gpu& gpu, bool (*has_cublas)(), Refusals& refusals) {
  const bool has_type = dtype != DType::bf16 || gpu.image.arch >= convolution::kTensorArch;
  const char* obstacle = !has_type ? "in this image it takes no bf16" : has_cublas() ? nullptr : "it was not found";
  return refusals.admits(convolution::kCublasVariant, obstacle);
}

// The length of even rounds of output pixels, each of which takes `bytes` of `budget`.
int round_within(int64_t budget, int64_t bytes, const Shape& shape) {
  const int pixels = greater(shape.out_pixels(), 1);
  return ceil_div(pixels, static_cast<int>(ceil_div<int64_t>(pixels, greater<int64_t>(budget / bytes, 1))));
}

// The widest tile samples least often. Only warpgroups have the registers for 256 columns.
int choose_tile_n(const Shape& shape, int steps, bool uses_wgmma, const Gpu& gpu, Refusals& refusals) {
  const int outputs = shape.group_outputs();
  if (outputs <= 128 || !uses_wgmma) return outputs <= 64 ? 64 : 128;
  const int64_t all_steps =
      int64_t{ceil_div(shape.out_pixels(), kTileM)} * shape.groups * ceil_div(outputs, 256) * steps;
  const bool is_small = all_steps < int64_t{tuning::kLeastStepsPerSmForWidestTile} * gpu.multiprocessors;
  return is_small && refusals.admits(convolution::kNarrowTilesVariant, nullptr) ? 128 : 256;
}

const char* obstacle_to_registers(const Shape& shape, const Chunks& chunks, const ForwardPlan& plan, const Gpu& gpu) {
  if (chunks.segment != chunks.group) return "it needs one offset group in each group";
  if (chunks.group % kStepChunks != 0) return "it needs groups of a multiple of 128 bytes";
  if (shape.taps > tuning::kMostTapsKept) return "it needs at most 16 taps";
  // Its blocks overlap no tile's stores with the next one's samples, which matters more as tiles get narrower.
  return plan.tile_n < 256 && plan.tiles > gpu.multiprocessors ? "it needs over 128 outputs, or fewer tiles" : nullptr;
}

void plan_tensor_cores(const Shape& shape, const Chunks& chunks, const Gpu& gpu, ForwardPlan& plan,
                       Refusals& refusals) {
  const bool uses_wgmma = has_wgmma(gpu) && plan.math != Math::split_tf32;
  plan.steps = ceil_div(chunks.depth, kStepChunks);
  plan.tile_n = choose_tile_n(shape, plan.steps, uses_wgmma, gpu, refusals);
  plan.tiles_n = ceil_div(shape.group_outputs(), plan.tile_n);
  plan.tiles = int64_t{ceil_div(shape.out_pixels(), kTileM)} * shape.groups * plan.tiles_n;
  const bool in_registers =
      uses_wgmma && refusals.admits(kRegisterSamples, obstacle_to_registers(shape, chunks, plan, gpu));
  const bool is_specialised = uses_wgmma && !in_registers;
  plan.mainloop = in_registers     ? ForwardMainloop::in_registers
                  : is_specialised ? ForwardMainloop::specialised
                                   : ForwardMainloop::lockstep;
  // Narrow offset groups take a line's worth under one tap, and not one group's under several taps, which would all lie
  // in the same banks of the L1 cache. On an H100 in fp16, basicvsr then takes 174 us and not 228.
  plan.sample_chunks = plan.span;
  if (kStepChunks % chunks.segment == 0 && chunks.group % kStepChunks == 0) plan.span = kStepChunks;

  const int warps = is_specialised ? tuning::sampling_warps(plan.tile_n) : 8;
  const int lines = in_registers ? tuning::kWeightStages * plan.tile_n : tuning::kStages * (kTileM + plan.tile_n);
  const auto bytes_with = [&](int64_t slots) {
    return convolution::kStageAlignment + lines * kLineBytes +
           slots * (kTileM + warps) * table_entry_bytes(kChunkBytes / chunks.elements);
  };
  plan.streams = chunks.segment != chunks.group || shape.taps > tuning::kMostTapsKept ||
                 bytes_with(shape.taps) > gpu.shared_bytes_per_block;
  plan.slots = plan.streams ? tuning::streamed_slots(is_specialised, plan.sample_chunks) : shape.taps;
  plan.shared_bytes = static_cast<int>(bytes_with(plan.slots));
  const int blocks = lesser(uses_wgmma ? 1 : tuning::lockstep_blocks_per_sm(gpu.image.arch, plan.tile_n),
                            gpu.shared_bytes_per_block / plan.shared_bytes);
  const int wave = gpu.multiprocessors * greater(blocks, 1);
  const auto left = static_cast<int>(plan.tiles % wave);
  plan.slices = left == 0 ? 1 : count_slices(left, plan.tile_n, wave, plan.steps);
  plan.split_tiles = plan.slices > 1 ? left : 0;
}

}  // namespace

Chunks::Chunks(const Shape& shape, DType dtype)
    : elements(kChunkBytes / static_cast<int>(size_of(dtype))),
      segment(ceil_div(shape.segment, elements)),
      group(shape.group_channels() / shape.segment * segment),
      offset_group(shape.channels / shape.offset_groups / shape.segment * segment),
      pixel(group * shape.groups),
      depth(group * shape.taps) {}

ForwardPlan plan_forward(const Problem& problem, bool allows_tf32, const Gpu& gpu, bool (*has_cublas)(),
                         Refusals& refusals) {
  const Shape& shape = problem.shape;
  const Chunks chunks(shape, problem.dtype);
  ForwardPlan plan{};
  if (shape.group_channels() < chunks.elements) {
    plan.name = "direct";
    plan.kernel = ForwardKernel::direct;
    return plan;
  }
  plan.span = chunks.segment % kStepChunks == 0 ? kStepChunks : chunks.segment;
  plan.math = convolution::choose_math(problem.dtype, allows_tf32, gpu, refusals);
  // The table holds places in 32 bits, from the first item of a warp's rows.
  const int64_t items = lesser(ceil_div(kTileM - 1, shape.out_area()) + 1, shape.batch);
  if (items * shape.area() * chunks.pixel > UINT32_MAX / kChunkBytes) plan.math = Math::portable;
  if (plan.math == Math::portable && admits_cublas(problem.dtype, gpu, has_cublas, refusals)) {
    plan.name = "columns, cuBLAS";
    plan.kernel = ForwardKernel::cublas;
    plan.span = chunks.group;
    plan.tile_n = 1;
    const int64_t sum_bytes = shape.out_channels * size_of(accumulator_dtype(problem.dtype));
    plan.round = round_within(tuning::kForwardColumnBytes, chunks.column_bytes(shape) + sum_bytes, shape);
    return plan;
  }
  if (plan.math == Math::portable) {
    plan.name = convolution::has_wmma(problem.dtype, gpu.image.arch) ? "implicit GEMM, wmma" : "implicit GEMM, scalar";
    plan.kernel = ForwardKernel::portable;
    plan.tile_n = portable_tile_n(size_of(problem.dtype));
    plan.tiles_n = ceil_div(shape.group_outputs(), plan.tile_n);
    plan.tiles = int64_t{ceil_div(shape.out_pixels(), convolution::kPortableTileM)} * shape.groups * plan.tiles_n;
    return plan;
  }
  plan.name = plan.math == Math::split_tf32 ? "implicit GEMM, split TF32"
              : has_wgmma(gpu)              ? "implicit GEMM, wgmma"
                                            : "implicit GEMM, mma";
  plan.kernel = ForwardKernel::tensor;
  plan_tensor_cores(shape, chunks, gpu, plan, refusals);
  return plan;
}

BackwardPlan plan_backward(const Problem& problem, bool deterministic, bool allows_tf32, const Gpu& gpu,
                           bool (*has_cublas)(), Refusals& refusals) {
  const Shape& shape = problem.shape;
  const Chunks chunks(shape, problem.dtype);
  BackwardPlan plan{};
  plan.uses_cublas = admits_cublas(problem.dtype, gpu, has_cublas, refusals);
  plan.round = round_within(tuning::kBackwardColumnBytes, chunks.column_bytes(shape), shape);

  // A lane takes two pieces of up to four channels.
  const int channels = chunks.offset_group * chunks.elements;
  plan.lanes =
      1 << lesser(greater(log2_ceil(ceil_div(channels, 2 * lesser(chunks.elements, 4))), channels > 8 ? 2 : 1), 5);
  const int64_t samples = int64_t{plan.round} * shape.offset_groups * shape.taps;
  const bool are_few = samples * channels < tuning::kLeastSortedElements && !kFewSamples.is_skipped();
  const char* obstacle = !problem.grad.input                       ? "the input needs no gradient"
                         : channels < tuning::kLeastSortedChannels ? "it needs wider offset groups"
                         : are_few                                 ? "it needs a larger problem"
                                                                   : nullptr;
  plan.order = deterministic && problem.grad.input         ? Order::by_cell
               : refusals.admits(kSortedVariant, obstacle) ? Order::sorted
                                                           : Order::as_given;
  const int64_t busy_lanes = int64_t{gpu.multiprocessors} * tuning::kWarpsPerSmForLongRuns * 32;
  const int64_t longest = plan.order == Order::by_cell ? plan.lanes : ceil_div(samples * plan.lanes, busy_lanes);
  plan.run = static_cast<int>(
      lesser<int64_t>(longest, plan.order == Order::sorted ? tuning::kLongestSortedRun : tuning::kLongestRun));
  // On an H100, bevformer_stage4 in TF32 then takes 591 us and not 617.
  plan.transposes_weight = plan.uses_cublas && problem.dtype == DType::f32;

  plan.slices = count_weight_slices(problem, plan, allows_tf32, gpu);

  constexpr const char* kNames[][3] = {{"columns", "columns, sorted", "columns, by cell"},
                                       {"columns, cuBLAS", "columns, cuBLAS, sorted", "columns, cuBLAS, by cell"}};
  plan.name = kNames[plan.uses_cublas ? 1 : 0][static_cast<int>(plan.order)];
  return plan;
}

}  // namespace fatops::detail::deformable
