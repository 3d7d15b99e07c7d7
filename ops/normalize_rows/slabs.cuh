// How blocks share an array [rows, C], and how they reduce over its rows without atomics.
//
// A block takes a tile of 32 channels in one slab of rows, and each thread keeps to one vector of those channels. Both
// passes have two phases: reduce over the rows, then write each row with the totals. With one slab, one launch does
// both. Otherwise the first launch leaves a partial result for each slab, and every block of the second merges those of
// its tile, in a fixed order. That repeated work is cheaper than a third launch.
#pragma once

#include "core/cuda/packs.cuh"
#include "normalize_rows/problem.h"
#include "normalize_rows/tuning.h"

namespace fatops::detail::normalization {

constexpr int kTile = kWarpSize;
constexpr int kWarps = tuning::kThreads / kWarpSize;

// Two sums over `count` rows of one channel.
template <typename Real>
struct Partial {
  Real count, first, second;
};

struct Slabs {
  int tiles;
  int count;
  int64_t rows;     // In each.
  int row_threads;  // A power of two.
  bool reduces;     // Whether this launch reads the rows to reduce them.
  bool writes;      // Whether it has the totals, and goes on to the second phase.
  void* partials;   // [count, C]

  __device__ __forceinline__ int slab() const { return static_cast<int>(blockIdx.x / tiles); }
  __device__ __forceinline__ int first_channel() const { return static_cast<int>(blockIdx.x % tiles) * kTile; }
};

// One thread's N channels in every so-manyth row of its block's slab.
template <int N>
class ThreadRows {
 public:
  __device__ __forceinline__ ThreadRows(const Problem& problem, const Slabs& slabs)
      : column_((block_thread() & (slabs.row_threads - 1)) * N) {
    const int rows_at_once = tuning::kThreads / slabs.row_threads, channel = slabs.first_channel() + column_;
    const int64_t row = slabs.slab() * slabs.rows + block_thread() / slabs.row_threads;
    const int64_t rows_left = lesser(problem.rows, (slabs.slab() + 1) * slabs.rows) - row;
    first_ = row * problem.channels + channel;
    step_ = int64_t{rows_at_once} * problem.channels;
    count_ = channel < problem.channels && rows_left > 0 ? ceil_div(rows_left, rows_at_once) : 0;
  }

  __device__ __forceinline__ int column() const { return column_; }
  __device__ __forceinline__ int64_t count() const { return count_; }
  __device__ __forceinline__ int64_t first() const { return first_; }

  // Calls `use(offset, load(offset))` for each row, with `InFlight` loads ahead. The second phase goes backwards, since
  // the rows that were read last are still in the L2 cache.
  template <int InFlight, typename Load, typename Use>
  __device__ __forceinline__ void for_each(bool backwards, const Load& load, const Use& use) const {
    const int64_t step = backwards ? -step_ : step_;
    int64_t offset = backwards ? first_ + (count_ - 1) * step_ : first_;
#pragma unroll 1
    for (int64_t left = count_; left > 0; left -= InFlight, offset += InFlight * step) {
      decltype(load(offset)) loaded[InFlight] = {};
#pragma unroll
      for (int row = 0; row < InFlight; ++row) {
        if (row < left) loaded[row] = load(offset + row * step);
      }
#pragma unroll
      for (int row = 0; row < InFlight; ++row) {
        if (row < left) use(offset + row * step, loaded[row]);
      }
    }
  }

 private:
  int column_;
  int64_t first_, step_, count_;
};

// Lives in shared memory. Its functions are for the whole block, and give thread c < kTile the total of the tile's
// channel c. `Merge` joins two partial results, and one with a count of 0 changes nothing.
template <typename Real, typename Merge>
class TileReduction {
 public:
  // If the launch does not go on, the total is left for the next one.
  template <int N>
  __device__ __forceinline__ Partial<Real> of_threads(const Problem& problem, const Slabs& slabs, Real count,
                                                      Real (&first)[N], Real (&second)[N]) {
    for (int distance = kWarpSize / 2; distance >= slabs.row_threads; distance /= 2) {
      const Real other_count = __shfl_down_sync(kWholeWarp, count, distance);
#pragma unroll
      for (int index = 0; index < N; ++index) {
        const Partial<Real> other{other_count, __shfl_down_sync(kWholeWarp, first[index], distance),
                                  __shfl_down_sync(kWholeWarp, second[index], distance)};
        const Partial<Real> both = Merge{}({count, first[index], second[index]}, other);
        first[index] = both.first;
        second[index] = both.second;
      }
      count += other_count;
    }
    if (warp_lane() < slabs.row_threads) {
#pragma unroll
      for (int index = 0; index < N; ++index)
        warps_[block_warp()][warp_lane() * N + index] = {count, first[index], second[index]};
    }
    const Partial<Real> total = of_warps(problem, slabs);
    if (!slabs.writes && owns_channel(problem, slabs)) *partial(problem, slabs, slabs.slab()) = total;
    return total;
  }

  __device__ __forceinline__ Partial<Real> of_slabs(const Problem& problem, const Slabs& slabs) {
    constexpr int kInFlight = 4;
    pdl_wait();
    Partial<Real> total{};
    const int end = slabs.first_channel() + warp_lane() < problem.channels ? slabs.count : 0;
#pragma unroll 1
    for (int slab = block_warp(); slab < end; slab += kInFlight * kWarps) {
      Partial<Real> loaded[kInFlight] = {};
#pragma unroll
      for (int index = 0; index < kInFlight; ++index) {
        if (slab + index * kWarps < end) loaded[index] = *partial(problem, slabs, slab + index * kWarps);
      }
#pragma unroll
      for (const Partial<Real>& each : loaded) total = Merge{}(total, each);
    }
    warps_[block_warp()][warp_lane()] = total;
    return of_warps(problem, slabs);
  }

  static __device__ __forceinline__ bool owns_channel(const Problem& problem, const Slabs& slabs) {
    return block_thread() < kTile && slabs.first_channel() + block_thread() < problem.channels;
  }

 private:
  static __device__ __forceinline__ Partial<Real>* partial(const Problem& problem, const Slabs& slabs, int slab) {
    return static_cast<Partial<Real>*>(slabs.partials) + int64_t{slab} * problem.channels + slabs.first_channel() +
           warp_lane();
  }

  __device__ __forceinline__ Partial<Real> of_warps(const Problem& problem, const Slabs& slabs) {
    __syncthreads();
    Partial<Real> total{};
    if (owns_channel(problem, slabs)) {
#pragma unroll 4
      for (const auto& warp : warps_) total = Merge{}(total, warp[block_thread()]);
    }
    return total;
  }

  Partial<Real> warps_[kWarps][kTile];
};

template <typename T, int N>
__device__ __forceinline__ void round_to(Accumulator<T> (&values)[N]) {
  widen_pack(narrow_pack<T>(values), values);
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load_rows(const void* array, int64_t offset) {
  return array != nullptr ? Pack<T, N>::load(static_cast<const T*>(array) + offset) : Pack<T, N>{};
}

// Multiplies `values` by the activation's slope at `inputs`.
template <typename T, int N>
__device__ __forceinline__ void through_activation(const Problem& problem, const Accumulator<T> (&inputs)[N],
                                                   Accumulator<T> (&values)[N]) {
  if (problem.activation == Activation::relu) {
#pragma unroll
    for (int index = 0; index < N; ++index) values[index] = inputs[index] <= 0 ? 0 : values[index];
  } else if (problem.activation == Activation::lrelu) {
    const auto slope = static_cast<Accumulator<T>>(problem.negative_slope);
#pragma unroll
    for (int index = 0; index < N; ++index) values[index] *= inputs[index] <= 0 ? slope : 1;
    round_to<T>(values);
  }
}

// Plans a pass, and launches `kernel_for(type, elements in a thread's vector)` once or twice.
template <typename Pass, typename KernelFor>
void launch_phases(const Pass& problem, Call& call, bool reduces, bool writes_rows, const KernelFor& kernel_for) {
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    const bool is_whole = problem.channels % kPerVector<T> == 0;
    Slabs slabs{};
    // With no channel, one block still counts the batch.
    slabs.tiles = greater(ceil_div(problem.channels, kTile), 1);
    slabs.row_threads = 1 << log2_ceil(lesser(problem.channels, kTile) / (is_whole ? kPerVector<T> : 1));
    const int blocks = call.gpu().multiprocessors * tuning::kBlocksPerSm;
    const int64_t most = lesser<int64_t>(blocks / slabs.tiles, ceil_div(problem.rows, tuning::kMinSlabRows));
    const bool is_one_slab = reduces ? problem.rows <= tuning::kMaxRowsForOneLaunch : !writes_rows;
    slabs.count = is_one_slab ? 1 : static_cast<int>(greater<int64_t>(most, 1));
    slabs.rows = ceil_div(problem.rows, slabs.count);
    const bool takes_two = reduces && slabs.count > 1;
    slabs.partials = call.scratch<Partial<Accumulator<T>>>(takes_two ? int64_t{slabs.count} * problem.channels : 0);
    if (!call.start(takes_two ? "slabs" : "rows")) return;

    const auto kernel = is_whole ? kernel_for(type, std::integral_constant<int, kPerVector<T>>{})
                                 : kernel_for(type, std::integral_constant<int, 1>{});
    const Grid grid{int64_t{slabs.tiles} * slabs.count, tuning::kThreads};
    slabs.reduces = reduces;
    slabs.writes = !takes_two;
    launch(call, kernel, grid, problem, slabs);
    if (!takes_two) return;
    slabs.reduces = false;
    slabs.writes = true;
    launch(call, kernel, (writes_rows ? grid : Grid{slabs.tiles, tuning::kThreads}).with_pdl(), problem, slabs);
  });
}

}  // namespace fatops::detail::normalization
