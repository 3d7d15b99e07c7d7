// A thread takes a quad, four pixels side by side, and a chunk of the displacements along their row. Those meet only
// twelve pixels of the other operand, so four 16-byte loads feed 36 multiply-adds. A warp takes a patch of 32 x 4
// pixels, and the warps of a block read nearly the same rows, which the cache shares among them.
//
// As a matrix product, M is the pixels. N is the displacements and K the channels in the forward pass, and the other
// way round in the backward pass.
#include "correlation/quads.cuh"

#include "core/cuda/packs.cuh"
#include "core/cuda/tiling.cuh"
#include "core/layout.h"
#include "correlation/plan.h"
#include "correlation/tuning.h"

namespace fatops::detail::cost_volume {
namespace {

constexpr int kQuad = 4;
constexpr int kQuadsAcross = 8;
using Patches = Tiling<kWarpSize / kQuadsAcross, kQuadsAcross * kQuad>;

// The pixels that a quad meets over a chunk, in whole quads.
template <int Step>
constexpr int kSpan = round_up(kQuad + (kChunk<Step> - 1) * Step, kQuad);

struct Place {
  int item;
  int y;
  int x;

  __device__ __forceinline__ explicit Place(const Tile& patch)
      : item(patch.item),
        y(patch.top + warp_lane() / kQuadsAcross),
        x(patch.left + warp_lane() % kQuadsAcross * kQuad) {}
};

// The pixels of a row from `x` on, with zeros outside [0, width). `Aligned` promises whole, aligned quads.
template <bool Aligned, typename T, int Count>
__device__ __forceinline__ void load_span(const T* from, int x, int width, float (&values)[Count]) {
  constexpr int kUnit = Aligned ? kQuad : 1;
#pragma unroll
  for (int first = 0; first < Count; first += kUnit) {
    Pack<T, kUnit> pack{};
    if (static_cast<unsigned>(x + first) < static_cast<unsigned>(width)) {
      pack = Pack<T, kUnit>::load_constant(from + first);
    }
    float unit[kUnit];
    widen_pack(pack, unit);
#pragma unroll
    for (int index = 0; index < kUnit; ++index) values[first + index] = unit[index];
  }
}

// `available` pixels of the row remain.
template <typename T>
__device__ __forceinline__ void store_quad(T* to, int available, bool aligned, const float (&accumulators)[kQuad],
                                           float scale) {
  const float values[] = {accumulators[0] * scale, accumulators[1] * scale, accumulators[2] * scale,
                          accumulators[3] * scale};
  if (aligned) return store_narrowed(to, values);
#pragma unroll
  for (int index = 0; index < kQuad; ++index) {
    if (index < available) to[index] = narrow<T>(values[index]);
  }
}

// The width of row `y`, which is 0 outside the frame.
__device__ __forceinline__ int width_at(const FrameShape& shape, int y) {
  return y >= 0 && y < shape.height ? shape.width : 0;
}

struct ForwardParams {
  Patches patches;
  Divisor chunks;
  Divisor side;
  int64_t jobs;  // A job is one chunk of one row of displacements, over a patch.
  int split_k;   // The warps that divide a job's channels among them, where jobs are too few to fill the GPU.
  bool aligned;
};

template <bool Aligned, int Step, typename T>
__device__ __forceinline__ void forward_mainloop(const Problem& problem, const Place& place, int v, int first_u,
                                                 int split, int split_k, float (&accumulators)[kChunk<Step>][kQuad]) {
  const FrameShape& shape = problem.shape;
  const int other_x = place.x + problem.shift(first_u);
  const int other_y = place.y + problem.shift(v);
  const int64_t start = int64_t{split} * shape.area();
  const int64_t stride = int64_t{split_k} * shape.area();
  const T* a = problem.a.of<T>(place.item) + start + int64_t{place.y} * shape.width + place.x;
  const T* b = problem.b.of<T>(place.item) + start + int64_t{other_y} * shape.width + other_x;
  // Two channels at a time, so that the loads of both are in flight together.
#pragma unroll 1
  for (int channel = split; channel < problem.channels; channel += 2 * split_k) {
    float own[2][kQuad];
    float others[2][kSpan<Step>];
#pragma unroll
    for (int turn = 0; turn < 2; ++turn, a += stride, b += stride) {
      const bool exists = channel + turn * split_k < problem.channels;
      load_span<Aligned>(a, place.x, exists ? width_at(shape, place.y) : 0, own[turn]);
      load_span<Aligned>(b, other_x, exists ? width_at(shape, other_y) : 0, others[turn]);
    }
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
#pragma unroll
      for (int u = 0; u < kChunk<Step>; ++u) {
#pragma unroll
        for (int pixel = 0; pixel < kQuad; ++pixel)
          accumulators[u][pixel] += own[turn][pixel] * others[turn][pixel + u * Step];
      }
    }
  }
}

template <int Step, typename T>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize, kForwardBlocksPerSm)
    forward_kernel(const Problem problem, const ForwardParams params) {
  const FrameShape& shape = problem.shape;
  const int warp = block_thread() / kWarpSize;
  const int split = warp & (params.split_k - 1);
  const int64_t job = int64_t{blockIdx.x} * (kForwardWarps / params.split_k) + warp / params.split_k;
  auto rest = static_cast<int>(lesser(job, params.jobs - 1));
  const int first_u = params.chunks.split(rest) * kChunk<Step>;
  const int v = params.side.split(rest);
  const Place place(params.patches[rest]);

  float accumulators[kChunk<Step>][kQuad] = {};
  if (params.aligned) {
    forward_mainloop<true, Step, T>(problem, place, v, first_u, split, params.split_k, accumulators);
  } else {
    forward_mainloop<false, Step, T>(problem, place, v, first_u, split, params.split_k, accumulators);
  }

  // The epilogue. With split-K, the warps of a job add up their accumulators through shared memory, in a fixed order.
  const bool writes = job < params.jobs && place.x < shape.width && place.y < shape.height;
  const int count = writes ? lesser(kChunk<Step>, problem.side() - first_u) : 0;
  const auto store = [&](int u, const float (&quad)[kQuad]) {
    const int64_t plane = v * problem.side() + first_u + u;
    store_quad(problem.volume.of<T>(place.item) + plane * shape.area() + place.y * shape.width + place.x,
               shape.width - place.x, params.aligned, quad, static_cast<float>(problem.scale));
  };
  if (params.split_k == 1) {
#pragma unroll
    for (int u = 0; u < kChunk<Step>; ++u) {
      if (u < count) store(u, accumulators[u]);
    }
    return;
  }
  const auto partial = [](int of_warp, int u) {
    return dynamic_shared<float4>() + (of_warp * kChunk<Step> + u) * kWarpSize + warp_lane();
  };
#pragma unroll
  for (int u = 0; u < kChunk<Step>; ++u)
    *partial(warp, u) = {accumulators[u][0], accumulators[u][1], accumulators[u][2], accumulators[u][3]};
  __syncthreads();
#pragma unroll 1
  for (int u = split; u < count; u += params.split_k) {
    float4 total{};
#pragma unroll 2
    for (int other = 0; other < params.split_k; ++other) {
      const float4 part = *partial(warp - split + other, u);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    store(u, {total.x, total.y, total.z, total.w});
  }
}

struct BackwardParams {
  Patches patches;
  Divisor groups;  // Of channels.
  int64_t jobs;    // For each gradient. A job is one group over a patch.
  int blocks_for_a;
  bool has_absent_terms;  // In a last chunk that is not full, or at pixels that the pooling leaves out.
};

// Adds one chunk of one row of displacements. For `b`'s gradient, `mirrored`, these run backwards, and the volume's
// gradient is read where `a` is.
template <bool Aligned, int Step, typename T>
__device__ __forceinline__ void add_chunk(const Problem& problem, const Place& place, bool mirrored, int first_channel,
                                          int v, int first_u, float (&accumulators)[kBackwardChannels][kQuad]) {
  const FrameShape& shape = problem.shape;
  const int64_t area = shape.area();
  const int other_x = place.x + problem.shift(first_u);
  const int other_y = place.y + problem.shift(v);
  const int64_t other_pixel = int64_t{other_y} * shape.width + other_x;
  const int other_width = width_at(shape, other_y);
  const int count = problem.side() - first_u;
  const int plane = v * problem.side() + first_u;
  const T* volume = problem.volume.of<T>(place.item);

  float factors[kChunk<Step>][kQuad];
  if (mirrored) {
    const T* from = volume + (problem.planes() - 1 - plane) * area + other_pixel;
#pragma unroll
    for (int u = 0; u < kChunk<Step>; ++u, from -= area) {
      float span[kSpan<Step>];  // Only the loads that are used remain.
      load_span<Aligned>(from, other_x, u < count ? other_width : 0, span);
#pragma unroll
      for (int pixel = 0; pixel < kQuad; ++pixel) factors[u][pixel] = span[pixel + u * Step];
    }
  } else {
    const T* from = volume + plane * area + place.y * shape.width + place.x;
#pragma unroll
    for (int u = 0; u < kChunk<Step>; ++u, from += area) {
      load_span<Aligned>(from, place.x, u < count ? shape.width : 0, factors[u]);
    }
  }

  const T* other =
      (mirrored ? problem.a.of<T>(place.item) : problem.b.of<T>(place.item)) + first_channel * area + other_pixel;
#pragma unroll
  for (int channel = 0; channel < kBackwardChannels; ++channel, other += area) {
    float others[kSpan<Step>];
    load_span<Aligned>(other, other_x, first_channel + channel < problem.channels ? other_width : 0, others);
#pragma unroll
    for (int u = 0; u < kChunk<Step>; ++u) {
#pragma unroll
      for (int pixel = 0; pixel < kQuad; ++pixel)
        accumulators[channel][pixel] += factors[u][pixel] * others[pixel + u * Step];
    }
  }
}

// Computes again those of a thread's stored results that are not finite, which an absent term may have spoilt.
template <typename T>
__device__ __forceinline__ void redo_non_finite(const Problem& problem, const Pooling& pooling, const Place& place,
                                                bool mirrored, int first_channel, T* gradient) {
  const FrameShape& shape = problem.shape;
#pragma unroll 1
  for (int index = 0; index < kBackwardChannels * kQuad; ++index) {
    const int channel = first_channel + index / kQuad, x = place.x + index % kQuad;
    if (channel >= problem.channels || x >= shape.width) continue;
    T& result = gradient[int64_t{channel} * shape.area() + place.y * shape.width + x];
    if (isfinite(widen(result))) continue;
    result = narrow<T>(gradient_at<float>(problem, pooling, mirrored, place.item, channel, place.y, x));
  }
}

template <bool Aligned, int Step, typename T>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize,
                                  backward_blocks_per_sm(FATOPS_ARCH, Aligned, Step, sizeof(T)))
    backward_kernel(const Problem problem, const Pooling pooling, const BackwardParams params) {
  const FrameShape& shape = problem.shape;
  const auto block = static_cast<int>(blockIdx.x);
  const bool mirrored = block >= params.blocks_for_a;
  const int64_t job =
      int64_t{mirrored ? block - params.blocks_for_a : block} * kBackwardWarps + block_thread() / kWarpSize;
  if (job >= params.jobs) return;
  auto rest = static_cast<int>(job);
  const int first_channel = params.groups.split(rest) * kBackwardChannels;
  const Place place(params.patches[rest]);
  if (place.x >= shape.width || place.y >= shape.height) return;

  float accumulators[kBackwardChannels][kQuad] = {};
#pragma unroll 1
  for (int v = 0; v < problem.side(); ++v) {
#pragma unroll 1
    for (int first_u = 0; first_u < problem.side(); first_u += kChunk<Step>) {
      add_chunk<Aligned, Step, T>(problem, place, mirrored, first_channel, v, first_u, accumulators);
    }
  }
  T* gradient = mirrored ? problem.grad_b.of<T>(place.item) : problem.grad_a.of<T>(place.item);
#pragma unroll
  for (int channel = 0; channel < kBackwardChannels; ++channel) {
    if (first_channel + channel >= problem.channels) break;
    store_quad(gradient + int64_t{first_channel + channel} * shape.area() + place.y * shape.width + place.x,
               shape.width - place.x, Aligned, accumulators[channel], static_cast<float>(problem.scale));
  }
  if (!params.has_absent_terms) return;
  float total = 0;
#pragma unroll
  for (const auto& quad : accumulators) total += (quad[0] + quad[1]) + (quad[2] + quad[3]);
  if (!isfinite(total)) redo_non_finite(problem, pooling, place, mirrored, first_channel, gradient);
}

template <int Step>
bool has_aligned_quads(const Problem& problem) {
  bool aligned = problem.shape.width % kQuad == 0 && problem.shift(0) % kQuad == 0 &&
                 (problem.side() <= kChunk<Step> || kChunk<Step> * Step % kQuad == 0);
  for (const Frames& frames : {problem.a, problem.b, problem.volume, problem.grad_a, problem.grad_b}) {
    aligned &= is_aligned(frames.elements.data, kQuad * size_of(problem.dtype)) && frames.batch_stride % kQuad == 0;
  }
  return aligned;
}

int64_t checked_jobs(int64_t jobs) {
  if (jobs > INT32_MAX) reject("the operands must fit a grid of 2^31 warps, got ", jobs, " warps");
  return jobs;
}

// Calls `body(step constant, Tag<T>)`.
template <typename Body>
void with_step_and_type(const Problem& problem, const Body& body) {
  if (problem.step == 2) return body(std::integral_constant<int, 2>{}, Tag<float>{});
  with_single_precision_type(problem.dtype, [&](auto type) { body(std::integral_constant<int, 1>{}, type); });
}

}  // namespace

void forward_by_quads(const Problem& problem, const Call& call) {
  with_step_and_type(problem, [&](auto step, auto type) {
    constexpr int kStep = decltype(step)::value;
    const Patches patches(problem.shape);
    const Divisor chunks(ceil_div(problem.side(), kChunk<kStep>));
    const int64_t jobs = checked_jobs(patches.count() * problem.side() * chunks.value());
    const int split_k = choose_split_k(problem, jobs, call.gpu());
    const ForwardParams params{patches, chunks,  Divisor(problem.side()),
                               jobs,    split_k, has_aligned_quads<kStep>(problem)};
    const size_t shared_bytes = split_k == 1 ? 0 : sizeof(float4) * kForwardWarps * kWarpSize * kChunk<kStep>;
    launch(call, forward_kernel<kStep, typename decltype(type)::Type>,
           {ceil_div(jobs * split_k, kForwardWarps), kForwardWarps * kWarpSize, shared_bytes}, problem, params);
  });
}

void backward_by_quads(const Problem& problem, const Pooling& pooling, const Call& call) {
  const Patches patches(problem.shape);
  const int groups = ceil_div(problem.channels, kBackwardChannels);
  const int64_t jobs = checked_jobs(patches.count() * groups);
  const auto blocks = static_cast<int>(ceil_div(jobs, kBackwardWarps));
  with_step_and_type(problem, [&](auto step, auto type) {
    using T = typename decltype(type)::Type;
    constexpr int kStep = decltype(step)::value;
    const BackwardParams params{patches, Divisor(greater(groups, 1)), jobs, problem.grad_a ? blocks : 0,
                                problem.side() % kChunk<kStep> != 0 || pooling.has_gaps(problem.shape)};
    launch(call, has_aligned_quads<kStep>(problem) ? backward_kernel<true, kStep, T> : backward_kernel<false, kStep, T>,
           {params.blocks_for_a + (problem.grad_b ? blocks : 0), kBackwardWarps * kWarpSize}, problem, pooling, params);
  });
}

}  // namespace fatops::detail::cost_volume
