#include "core/cuda/transpose.cuh"

#include "core/cuda/divisor.cuh"
#include "core/cuda/packs.cuh"
#include "core/layout.h"

namespace fatops::detail {
namespace {

constexpr int kWarps = 8;
constexpr int kSide = 64;

// One side of a tile: `lines` runs of `length` adjacent elements, `pitch` apart.
struct Runs {
  AnyFloats array;
  int64_t start;
  int64_t pitch;
  int lines;
  int length;
};

// Calls `body(address, line, position, turn, part)` for this thread's accesses, each of `N` elements.
template <int N, typename T, typename Body>
__device__ __forceinline__ void for_each_access(T* elements, const Runs& runs, const Body& body) {
  T* line = elements + runs.start + block_warp() * runs.pitch + warp_lane() * N;
#pragma unroll
  for (int turn = 0; turn < kSide / kWarps; ++turn, line += kWarps * runs.pitch) {
#pragma unroll
    for (int part = 0; part < 2 / N; ++part) {
      const int own = block_warp() + turn * kWarps, position = warp_lane() * N + part * kWarpSize;
      if (own < runs.lines && position < runs.length) body(line + part * kWarpSize, own, position, turn, part);
    }
  }
}

// A block moves 64 channels of 64 pixels through shared memory, in accesses of `N` elements.
template <int N, bool ToPlanes>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    transpose_kernel(const Layouts layouts, const float* scales, Divisor channel_tiles, Divisor pixel_tiles) {
  __shared__ float tile[kSide][kSide + 1];
  __shared__ float factors[kSide];
  auto image = static_cast<int>(blockIdx.x);
  const int64_t channel = int64_t{channel_tiles.split(image)} * kSide,
                pixel = int64_t{pixel_tiles.split(image)} * kSide;
  const auto left_of = [](int64_t size, int64_t first) {
    return static_cast<int>(lesser<int64_t>(size - first, kSide));
  };
  const int channels = left_of(layouts.channels, channel), pixels = left_of(layouts.pixels, pixel);
  const int64_t plane = image * layouts.channels + channel;
  const Runs planar{layouts.planes, plane * layouts.pixels + pixel, layouts.pixels, channels, pixels};
  const Runs interleaved{layouts.channels_last, (image * layouts.pixels + pixel) * layouts.padded_channels + channel,
                         layouts.padded_channels, pixels, left_of(layouts.padded_channels, channel)};
  const Runs &from = ToPlanes ? interleaved : planar, &to = ToPlanes ? planar : interleaved;

  const auto with_type = [](const Runs& runs, const auto& body) {
    if (runs.array.dtype == DType::f32) return body(static_cast<float*>(runs.array.data));
    if (runs.array.dtype == DType::f16) return body(static_cast<Half*>(runs.array.data));
    body(static_cast<BFloat16*>(runs.array.data));
  };
  const float factor = scales != nullptr && block_thread() < channels ? scales[plane + block_thread()] : 1;
  with_type(from, [&](auto* elements) {
    using Loaded = Pack<std::remove_pointer_t<decltype(elements)>, N>;
    Loaded packs[kSide / kWarps][2 / N] = {};
    for_each_access<N>(elements, from,
                       [&](auto* at, int, int, int turn, int part) { packs[turn][part] = Loaded::load_constant(at); });
#pragma unroll
    for (int index = 0; index < kSide / kWarps * (2 / N); ++index) {
      const int turn = index / (2 / N), part = index % (2 / N);
      float values[N];
      widen_pack(packs[turn][part], values);
#pragma unroll
      for (int own = 0; own < N; ++own)
        tile[block_warp() + turn * kWarps][warp_lane() * N + part * kWarpSize + own] = values[own];
    }
  });
  if (block_thread() < kSide) factors[block_thread()] = factor;
  __syncthreads();
  with_type(to, [&](auto* elements) {
    for_each_access<N>(elements, to, [&](auto* at, int line, int position, int, int) {
      float values[N];
#pragma unroll
      for (int own = 0; own < N; ++own)
        values[own] = tile[position + own][line] * factors[ToPlanes ? line : position + own];
      store_narrowed(at, values);
    });
  });
}

bool is_in_pairs(const AnyFloats& array) { return is_aligned(array.data, 2 * size_of(array.dtype)); }

template <bool ToPlanes>
void transpose(const Layouts& layouts, const float* scales, const Call& call) {
  const int64_t channel_tiles = ceil_div(ToPlanes ? layouts.channels : layouts.padded_channels, kSide);
  const int64_t pixel_tiles = ceil_div(layouts.pixels, kSide), blocks = layouts.batch * channel_tiles * pixel_tiles;
  if (blocks == 0) return;
  if (blocks > INT32_MAX) reject("the operands must fit 2^31 tiles, got ", blocks);
  const bool in_pairs = layouts.pixels % 2 == 0 && layouts.padded_channels % 2 == 0 && is_in_pairs(layouts.planes) &&
                        is_in_pairs(layouts.channels_last);
  launch(call, in_pairs ? transpose_kernel<2, ToPlanes> : transpose_kernel<1, ToPlanes>, {blocks, kWarps * kWarpSize},
         layouts, scales, Divisor(channel_tiles), Divisor(pixel_tiles));
}

}  // namespace

void to_planes(const Layouts& layouts, const float* scales, const Call& call) {
  transpose<true>(layouts, scales, call);
}

void to_channels_last(const Layouts& layouts, const float* scales, const Call& call) {
  transpose<false>(layouts, scales, call);
}

}  // namespace fatops::detail
