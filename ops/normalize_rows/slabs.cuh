// How blocks share an array [rows, C], and how they reduce over its rows without atomics.
//
// A block takes a tile of channels in one slab of rows, and each thread keeps to one vector of those channels. Rows are
// dealt to the threads of all slabs in turn, so the grid moves through memory as one. Both passes have two phases:
// reduce over the rows, then write each row with the totals. With one slab, one launch does both. Otherwise the first
// launch leaves a partial result for each slab, and every block of the second merges those of its tile, in a fixed
// order. That repeated work is cheaper than a third launch.
#pragma once

#include "core/cuda/packs.cuh"
#include "normalize_rows/problem.h"
#include "normalize_rows/tuning.h"

namespace fatops::detail::normalization {

// Two values for some rows of one channel.
template <typename Real>
struct alignas(2 * sizeof(Real)) Partial {
  Real first, second;
};

struct Slabs {
  int tile;  // Channels.
  int tiles;
  int count;
  int row_threads;   // That cover a tile's row.
  int rows_at_once;  // Of a block.
  int groups;        // Of a tile's width of threads, which merge partial results.
  int rounds;        // In which every thread has a row.
  int last_rows;     // Of the round after them.
  bool reduces;      // Whether this launch reads the rows to reduce them.
  bool writes;       // Whether it has the totals, and goes on to the second phase.
  void* partials;    // [count, C]

  __device__ __forceinline__ int slab() const { return static_cast<int>(blockIdx.x / tiles); }
  __device__ __forceinline__ int first_channel() const { return static_cast<int>(blockIdx.x % tiles) * tile; }

  __device__ __forceinline__ bool owns_channel(const Problem& problem) const {
    return block_thread() < tile && first_channel() + block_thread() < problem.channels;
  }
};

// One thread's N channels in each of its rows.
template <int N>
struct ThreadRows {
  int column;  // In the tile.
  int channel;
  int count;
  int first;
  int step;

  __device__ __forceinline__ ThreadRows(const Problem& problem, const Slabs& slabs)
      : column(block_thread() % slabs.row_threads * N),
        channel(slabs.first_channel() + column),
        first(slabs.slab() * slabs.rows_at_once + block_thread() / slabs.row_threads),
        step(slabs.count * slabs.rows_at_once) {
    const bool has_rows = channel < problem.channels && block_thread() < slabs.rows_at_once * slabs.row_threads;
    count = has_rows ? slabs.rounds + (first < slabs.last_rows ? 1 : 0) : 0;
  }
};

// One thread's vectors of an array, one after another. The second phase goes backwards, since the rows that were read
// last are still in the L2 cache, and reads each for the last time.
template <typename T, int N, bool SecondPhase>
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const void* array, int64_t pitch, const ThreadRows<N>& rows)
      : exists_(array != nullptr), step_((SecondPhase ? -pitch : pitch) * rows.step) {
    const int64_t row = rows.first + (SecondPhase ? int64_t{greater(rows.count - 1, 0)} * rows.step : 0);
    at_ = static_cast<T*>(const_cast<void*>(array)) + (exists_ && rows.count > 0 ? row * pitch + rows.channel : 0);
  }

  __device__ __forceinline__ explicit operator bool() const { return exists_; }

  __device__ __forceinline__ Pack<T, N> load() {
    const auto* from = reinterpret_cast<const typename Pack<T, N>::Unit*>(advance());
    return bit_cast<Pack<T, N>>(SecondPhase ? __ldcs(from) : *from);
  }

  __device__ __forceinline__ void store(const Accumulator<T> (&values)[N]) { store_narrowed(advance(), values); }

 private:
  __device__ __forceinline__ T* advance() {
    T* const current = at_;
    at_ += step_;
    return current;
  }

  bool exists_;
  int64_t step_;
  T* at_;
};

// Keeps `InFlight` of a thread's `count` calls of `load` ahead of their use, starting at once.
template <int InFlight, typename Loaded>
class Lookahead {
 public:
  template <typename Load>
  __device__ __forceinline__ Lookahead(int count, const Load& load) : count_(count) {
#pragma unroll
    for (int index = 0; index < InFlight; ++index) {
      if (index < count) load(loaded_[index]);
    }
  }

  __device__ __forceinline__ const Loaded& front() const { return loaded_[0]; }

  template <typename Load, typename Use>
  __device__ __forceinline__ void for_each(const Load& load, const Use& use) {
#pragma unroll 1
    for (int left = count_; left > 0; left -= InFlight) {
#pragma unroll
      for (int index = 0; index < InFlight; ++index) {
        if (index < left) use(loaded_[index]);
        if (index + InFlight < left) load(loaded_[index]);
      }
    }
  }

 private:
  int count_;
  Loaded loaded_[InFlight] = {};
};

// Lives in shared memory. Its functions are for the whole block, and give thread c the total of the tile's channel c.
// `Merge` is made from the part with the most rows, and has `add(each part, its rows)`, `rows` and `total()`.
template <typename Real, int N, typename Merge>
class TileReduction {
 public:
  // If the launch does not go on, the total is left for the next one.
  __device__ __forceinline__ Partial<Real> of_threads(const Problem& problem, const Slabs& slabs,
                                                      const Real (&first)[N], const Real (&second)[N]) {
#pragma unroll
    for (int index = 0; index < N; ++index) threads_[block_thread() * N + index] = {first[index], second[index]};
    __syncthreads();
    const Partial<Real> total =
        merge(problem, slabs, threads_, slabs.tile, slabs.rows_at_once, slabs.slab() * slabs.rows_at_once, 1);
    if (!slabs.writes && slabs.owns_channel(problem))
      partials(slabs)[int64_t{slabs.slab()} * problem.channels + block_thread()] = total;
    return total;
  }

  __device__ __forceinline__ Partial<Real> of_slabs(const Problem& problem, const Slabs& slabs) {
    return merge(problem, slabs, partials(slabs), problem.channels, slabs.count, 0, slabs.rows_at_once);
  }

 private:
  static __device__ __forceinline__ Partial<Real>* partials(const Slabs& slabs) {
    return static_cast<Partial<Real>*>(slabs.partials) + slabs.first_channel();
  }

  // Part p of `parts` [count, pitch] is of the threads that start at the `length` rows from `first + p length`. Groups
  // of threads take the parts in turn, and the first group then merges their results.
  __device__ __forceinline__ Partial<Real> merge(const Problem& problem, const Slabs& slabs, const Partial<Real>* parts,
                                                 int pitch, int count, int first, int length) {
    constexpr int kInFlight = 9;
    const int groups = lesser(slabs.groups, count), group = block_thread() / slabs.tile;
    const int column = block_thread() - group * slabs.tile;
    if (group < groups && slabs.first_channel() + column < problem.channels) {
      const auto most_extra = static_cast<Real>(length), rows = static_cast<Real>(slabs.rounds) * most_extra;
      auto extra = static_cast<Real>(slabs.last_rows - first - group * length);
      const Partial<Real>* next = parts + (int64_t{group} * pitch + column);
      Merge own(*next);
#pragma unroll 1
      for (int part = group; part < count; part += kInFlight * groups) {
        Partial<Real> loaded[kInFlight] = {};
#pragma unroll
        for (int index = 0; index < kInFlight; ++index, next += int64_t{groups} * pitch) {
          if (part + index * groups < count) loaded[index] = *next;
        }
#pragma unroll
        for (int index = 0; index < kInFlight; ++index, extra -= static_cast<Real>(groups * length)) {
          if (part + index * groups >= count) break;
          own.add(loaded[index], rows + fmin(fmax(extra, Real{0}), most_extra));
        }
      }
      groups_[block_thread()] = own.total();
      group_rows_[block_thread()] = own.rows;
    }
    __syncthreads();
    if (!slabs.owns_channel(problem)) return {};
    Merge all(groups_[column]);
#pragma unroll 4
    for (int index = 0; index < groups; ++index)
      all.add(groups_[index * slabs.tile + column], group_rows_[index * slabs.tile + column]);
    return all.total();
  }

  alignas(16) Partial<Real> threads_[tuning::kThreads * N];
  Partial<Real> groups_[tuning::kThreads];
  Real group_rows_[tuning::kThreads];
};

template <typename T, int N>
__device__ __forceinline__ void round_to(Accumulator<T> (&values)[N]) {
  widen_pack(narrow_pack<T>(values), values);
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

// A launch that does not follow a first phase waits for the stream's last kernel at once, so that the next launch may
// read the operands before its own wait.
__device__ __forceinline__ void begin_launch(bool follows_first_phase) {
  if (!follows_first_phase) pdl_wait();
  pdl_launch_dependents();
}

inline Slabs plan_slabs(const Problem& problem, int per_thread, bool reduces, bool writes_rows, const Gpu& gpu) {
  Slabs slabs{};
  const int channels = greater(problem.channels, 1);  // With none, one block still counts the batch.
  const bool is_large = problem.rows * channels >= tuning::kMinElementsForWideTiles;
  const int widest = !is_large ? kWarpSize : channels % 64 == 0 ? 64 : tuning::kMaxTile;
  slabs.tile = lesser(round_up(ceil_div(channels, ceil_div(channels, widest)), kWarpSize), channels);
  slabs.tiles = ceil_div(channels, slabs.tile);
  slabs.groups = lesser(tuning::kThreads / slabs.tile, 16);
  slabs.row_threads = slabs.tile / per_thread;
  slabs.rows_at_once = tuning::kThreads / slabs.row_threads;
  const int64_t most = lesser<int64_t>(gpu.multiprocessors / slabs.tiles,
                                       ceil_div(problem.rows, slabs.rows_at_once * tuning::kMinRowsPerThread));
  const bool is_one_slab = reduces ? problem.rows <= tuning::kMaxRowsForOneLaunch : !writes_rows;
  slabs.count = is_one_slab ? 1 : static_cast<int>(greater<int64_t>(most, 1));
  const int round = slabs.count * slabs.rows_at_once;
  slabs.rounds = static_cast<int>(problem.rows / round);
  slabs.last_rows = static_cast<int>(problem.rows % round);
  slabs.reduces = reduces;
  slabs.writes = !reduces || slabs.count == 1;
  return slabs;
}

// Plans a pass, and launches `kernel_for(type, elements in a thread's vector)` once or twice.
template <typename Pass, typename KernelFor>
void launch_phases(const Pass& problem, Call& call, bool reduces, bool writes_rows, const KernelFor& kernel_for) {
  with_float_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    const bool is_whole = problem.channels > 0 && problem.channels % kPerVector<T> == 0;
    Slabs slabs = plan_slabs(problem, is_whole ? kPerVector<T> : 1, reduces, writes_rows, call.gpu());
    slabs.partials = call.scratch<Partial<Accumulator<T>>>(slabs.writes ? 0 : int64_t{slabs.count} * problem.channels);
    if (!call.start(slabs.writes ? "rows" : "slabs")) return;

    const auto kernel = is_whole ? kernel_for(type, std::integral_constant<int, kPerVector<T>>{})
                                 : kernel_for(type, std::integral_constant<int, 1>{});
    const Grid grid{int64_t{slabs.tiles} * slabs.count, tuning::kThreads};
    launch(call, kernel, grid.with_pdl(), problem, slabs);
    if (slabs.writes) return;
    slabs.reduces = false;
    slabs.writes = true;
    launch(call, kernel, (writes_rows ? grid : Grid{slabs.tiles, tuning::kThreads}).with_pdl(), problem, slabs);
  });
}

}  // namespace fatops::detail::normalization
