// How a warp shares out heads and samples. A group of lanes reads one pixel's channels in one coalesced access.
#pragma once

#include "core/cuda/packs.cuh"
#include "deform_attn/levels.cuh"
#include "deform_attn/tuning.h"

namespace fatops::detail::deform_attn {

// log2 of the lanes that cover a head, `per_lane` channels each: 4 lanes at least, one for each corner's dot product.
inline int group_bits_for(int channels, int per_lane) {
  return greater(2, lesser(5, log2_ceil(ceil_div(channels, per_lane))));
}

// One head's pixels, from a lane's first channel on.
template <typename T>
struct Pixels {
  T* first;
  int pitch_bytes;

  __device__ Pixels(const Problem& problem, T* array, int64_t image, int head, int channel)
      : first(array + problem.plane(image, head) + channel),
        pitch_bytes(problem.pixel_pitch() * static_cast<int>(sizeof(T))) {}

  __device__ __forceinline__ T* at(int pixel) const { return row_at(first, pixel, pitch_bytes); }
};

// Sums four values over a group of lanes in 2 + log2(lanes) shuffles, by halving what each lane carries.
// A lane gets the total of value `lane % 4`.
template <typename Real>
__device__ __forceinline__ Real sum_four_over_group(const Real (&values)[4], int lanes) {
  const bool odd = (warp_lane() & 1) != 0;
  const bool upper = (warp_lane() & 2) != 0;
  const Real top = (odd ? values[1] : values[0]) + __shfl_xor_sync(kWholeWarp, odd ? values[0] : values[1], 1);
  const Real bottom = (odd ? values[3] : values[2]) + __shfl_xor_sync(kWholeWarp, odd ? values[2] : values[3], 1);
  Real sum = (upper ? bottom : top) + __shfl_xor_sync(kWholeWarp, upper ? top : bottom, 2);
  if (lanes > 4) sum += __shfl_xor_sync(kWholeWarp, sum, 4);
  if (lanes > 8) {
    sum += __shfl_xor_sync(kWholeWarp, sum, 8);
    if (lanes > 16) sum += __shfl_xor_sync(kWholeWarp, sum, 16);
  }
  return sum;
}

// Adds up the same lane of each group within `all_lanes`.
template <typename Real, int N>
__device__ __forceinline__ void sum_over_groups(Real (&accumulators)[N], int group_lanes, int all_lanes) {
#pragma unroll 1
  for (int distance = group_lanes; distance < all_lanes; distance *= 2) {
#pragma unroll
    for (int index = 0; index < N; ++index)
      accumulators[index] += __shfl_xor_sync(kWholeWarp, accumulators[index], distance);
  }
}

// For every lane of an aligned group of `lanes` that share `item`.
template <typename Real>
__device__ Softmax<Real> softmax_over_lanes(const Problem& problem, int64_t item, int lanes) {
  const auto logit = [&](int point) { return problem.weights.load<Real>(item * problem.points + point); };
  const int lane = warp_lane() & (lanes - 1);
  Real peak = -INFINITY;
#pragma unroll 1
  for (int point = lane; point < problem.points; point += lanes) peak = greater(peak, logit(point));
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    peak = greater(peak, __shfl_xor_sync(kWholeWarp, peak, distance));
  }
  Real sum = 0;
#pragma unroll 1
  for (int point = lane; point < problem.points; point += lanes) sum += Problem::exponential(logit(point) - peak);
  return {peak, 1 / sum_over_lanes(sum, lanes), 0};
}

// The grid of a kernel that takes one (query, head) item after another.
//
// Blocks run head by head, so the pixels that an SM has cached are the ones that its next queries want.
struct ItemGrid {
  int group_bits;  // log2 of the lanes that cover a head's channels.
  int item_bits;   // log2 of the lanes of an item. With few items, several groups split an item's samples.
  int head_bits;   // log2 of the heads that are taken together, so that their pixels fill a cache line.
  int rounds;      // Items that each lane takes, one after another.
  int threads;
  int blocks_per_plane;

  static constexpr int kMaxThreads = by_query::kMaxThreads;
  template <typename T>
  static constexpr int kBlocksPerSm = sizeof(T) == 8 ? 1 : by_query::kBlocksPerSm;

  ItemGrid(const Problem& problem, int channels_per_lane, const Gpu& gpu)
      : group_bits(group_bits_for(problem.channels, channels_per_lane)), item_bits(group_bits), head_bits(0) {
    const int64_t resident_threads = int64_t{gpu.multiprocessors} * kMaxThreads * kBlocksPerSm<float>;
    while (item_bits < 5 && (problem.items() << item_bits) < resident_threads) ++item_bits;
    while ((problem.channels * size_of(problem.dtype) << head_bits) <= 64 && problem.heads % (2 << head_bits) == 0 &&
           head_bits < 3) {
      ++head_bits;
    }
    const int64_t waves = (problem.items() << item_bits) / resident_threads;
    threads = waves >= by_query::kWavesForLargeBlocks ? kMaxThreads : by_query::kSmallThreads;
    rounds = waves >= by_query::kWavesForTwoRounds ? 2 : 1;
    blocks_per_plane = static_cast<int>(ceil_div(int64_t{problem.queries} << head_bits, rounds * threads >> item_bits));
  }

  int64_t blocks(const Problem& problem) const {
    return problem.batch * (problem.heads >> head_bits) * blocks_per_plane;
  }

  struct Item {
    int64_t image;
    SampleId first;
    bool real;  // Lanes beyond the last query repeat it and store nothing, so that warps stay whole.
  };

  __device__ __forceinline__ Item item(const Problem& problem, const LevelTable& table, int round) const {
    const unsigned plane = blockIdx.x / blocks_per_plane;
    const unsigned planes_per_image = problem.heads >> head_bits;
    const unsigned image = plane / planes_per_image;
    const unsigned block = blockIdx.x - plane * blocks_per_plane;
    const unsigned index = (block * rounds + round) * (threads >> item_bits) + (threadIdx.x >> item_bits);
    const auto position = static_cast<int>(index >> head_bits);
    const auto head =
        static_cast<int>((plane - image * planes_per_image) << head_bits | (index & ((1 << head_bits) - 1)));
    const int query = table.query_at<3>(problem, min(position, problem.queries - 1));
    return {image, {int64_t{image} * problem.queries + query, head, 0, 0}, position < problem.queries};
  }
};

// Weight times bilinear share. Minus zero marks a corner that must not be read: 0 * NaN would not vanish.
template <typename Real>
struct alignas(16) Shares {
  Real of[4];

  Shares() = default;
  __device__ __forceinline__ Shares(const Cell<Real>& cell, Real weight) {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner)
      of[corner] = cell.has(corner) ? fma(weight, cell.share(corner), Real{0}) : -Real{0};
  }

  __device__ __forceinline__ bool has(int corner) const {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    return bit_cast<Bits>(of[corner]) != bit_cast<Bits>(-Real{0});
  }
};

template <typename T, int N, typename Counts>
__device__ __forceinline__ void add_corners(const Accumulator<T> (&shares)[4], const Pack<T, N> (&corners)[4],
                                            Accumulator<T> (&accumulators)[N], const Counts& counts) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    Accumulator<T> values[N];
    widen_pack(corners[corner], values);
#pragma unroll
    for (int channel = 0; channel < N; ++channel) {
      if (counts(corner)) accumulators[channel] += shares[corner] * values[channel];
    }
  }
}

template <typename T, int N>
__device__ __forceinline__ void dot_corners(const Accumulator<T> (&grad)[N], const Pack<T, N> (&corners)[4],
                                            Accumulator<T> (&dots)[4]) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    Accumulator<T> values[N];
    widen_pack(corners[corner], values);
    dots[corner] = grad[0] * values[0];
#pragma unroll
    for (int channel = 1; channel < N; ++channel) dots[corner] += grad[channel] * values[channel];
  }
}

// The samples that a warp has located, one per lane, for its groups to read. Lives in shared memory.
template <typename Real>
struct LocatedSamples {
  // One spare entry after each item keeps the items that a warp reads at once in different banks.
  static constexpr int kEntries = kWarpSize + kWarpSize / 4;

  Shares<Real> shares[kEntries];
  int2 rows[kEntries];  // The left pixel of the upper and of the lower row.

  static __device__ __forceinline__ int first_entry(int item_bits) {
    return (warp_lane() >> item_bits) * ((1 << item_bits) + 1);
  }

  __device__ __forceinline__ void put(int entry, const Cell<Real>& cell, int width, Real weight) {
    shares[entry] = {cell, weight};
    rows[entry] = make_int2(cell.top_left, cell.top_left + width);
  }
};

// Loads the four corners of a located sample. Those that are not to be read keep what they held, which spares
// the instructions that would clear them.
template <typename T, int N>
__device__ __forceinline__ void load_corners(const Pixels<const T>& pixels, int2 rows,
                                             const Shares<Accumulator<T>>& shares, Pack<T, N> (&corners)[4]) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const T* pixel = pixels.at((corner / 2 == 0 ? rows.x : rows.y) + corner % 2);
    if (shares.has(corner)) corners[corner] = Pack<T, N>::load_constant(pixel);
  }
}

// Calls `body(Tag<T>{}, channels per lane as a constant)`: up to `MostChannels`, or one where that does not divide
// the head. fp64 is for checking gradients and always takes the second form.
// Only that form can locate a window's samples, which matters unless the kernel is given them.
template <int MostChannels, bool Locates = true, typename Body>
void with_lane_width(const Problem& problem, Body&& body) {
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    constexpr int kWide = lesser(MostChannels, kPerVector<T>);
    if constexpr (!std::is_same_v<T, double>) {
      if (problem.channels % kWide == 0 && !(Locates && problem.window))
        return body(type, std::integral_constant<int, kWide>{});
    }
    body(type, std::integral_constant<int, 1>{});
  });
}

}  // namespace fatops::detail::deform_attn
