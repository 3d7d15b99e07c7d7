// The gather for a result of at most four columns over a large window, such as the features' gradient of a network's
// first layer. Most of its table is empty, so it lists each row's neighbours and then takes a dot product for each.
//
// A warp has eight rows. Lane 4g + t works on row g, and reads eight of every 32 elements of K, from 8t on.
#include "core/cuda/packs.cuh"
#include "sparse_conv/kernels.cuh"

namespace fatops::detail::convolution {

constexpr int kThinThreads = 128;
constexpr int kThinRowLanes = 4;
constexpr int kThinOffsets = 4 * kWarpSize;  // In one pass over the table.
[[maybe_unused]] constexpr int kThinPairsInFlight = 4;

template <typename T>
using ThinRun = Pack<T, kThinLaneK>;

// A row's sums in 16 bits. As `mma` sees it, the lanes of row g bring column g of its B, and rows g and g + 8 of its A:
// the weights of two columns. So the diagonals have the dot products, and nothing else can reach them.
template <typename T>
struct ThinSums {
  float fragments[kThinGatherN / 2][4] = {};

  __device__ __forceinline__ void add(bool exists, const ThinRun<T>& run, const ThinRun<T> (&b)[kThinGatherN]) {
    const auto kept = [&](uint32_t word) { return exists ? word : 0; };
#pragma unroll
    for (int column = 0; column < kThinGatherN; column += 2) {
      const uint4 &a = run.units[0], &even = b[column].units[0], &odd = b[column + 1].units[0];
      ptx::mma_16x8x16<T>(fragments[column / 2], {kept(even.x), kept(odd.x), kept(even.y), kept(odd.y)},
                          {kept(a.x), kept(a.y)});
      ptx::mma_16x8x16<T>(fragments[column / 2], {kept(even.z), kept(odd.z), kept(even.w), kept(odd.w)},
                          {kept(a.z), kept(a.w)});
    }
  }

  // For the whole warp.
  __device__ __forceinline__ float total(int column) const {
    const int row = warp_lane() / kThinRowLanes;
    const float* two = fragments[column / 2] + column % 2 * 2;
    return __shfl_sync(kWholeWarp, row % 2 == 0 ? two[0] : two[1], row * kThinRowLanes + row / 2);
  }
};

template <>
struct ThinSums<float> {
  float sums[kThinGatherN] = {};

  __device__ __forceinline__ void add(bool exists, const ThinRun<float>& run, const ThinRun<float> (&b)[kThinGatherN]) {
    float left[kThinLaneK], right[kThinLaneK];
    widen_pack(run, left);
#pragma unroll
    for (int column = 0; column < kThinGatherN; ++column) {
      widen_pack(b[column], right);
      float sum = sums[column];
#pragma unroll
      for (int index = 0; index < kThinLaneK; ++index) sum += left[index] * right[index];
      sums[column] = exists ? sum : sums[column];
    }
  }

  __device__ __forceinline__ float total(int column) const { return sum_over_lanes(sums[column], kThinRowLanes); }
};

// For the whole warp, each of whose lanes brings its row or -1. Lane 4g + t gets a bit for each neighbour that row g
// has in the 32 columns of the table from `first` + 32t on.
__device__ __forceinline__ unsigned find_neighbors(const GatherProblem& problem, int own_row, int first) {
  // Loads beyond the table's edges repeat its first row or last column, which costs less than leaving them out.
  int found[kWarpSize], row = 0;
#pragma unroll
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int column = lesser(first + lane % kThinRowLanes * kWarpSize + warp_lane(), problem.volume - 1);
    if (lane % kThinRowLanes == 0) row = __shfl_sync(kWholeWarp, greater(own_row, 0), lane);
    found[lane] = __ldg(row_at(problem.neighbors + column, row, problem.volume * int{sizeof(int32_t)}));
  }
  unsigned own = 0;
#pragma unroll
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const unsigned present = __ballot_sync(kWholeWarp, within(found[lane], problem.a_rows));
    own = warp_lane() == lane ? present : own;
  }
  const int columns = problem.volume - first - warp_lane() % kThinRowLanes * kWarpSize;
  if (columns <= 0 || own_row < 0) return 0;
  return columns < kWarpSize ? own & ((1U << columns) - 1) : own;
}

// For the whole warp. Turns a row's bits into a list of columns, and returns its length.
__device__ __forceinline__ int list_columns(unsigned bits, uint8_t* list) {
  const int part = warp_lane() % kThinRowLanes;
  int at = 0, count = 0;
#pragma unroll
  for (int other = 0; other < kThinRowLanes; ++other) {
    if (other == part) at = count;
    count += __shfl_sync(kWholeWarp, __popc(bits), other, kThinRowLanes);
  }
  __syncwarp();
  FATOPS_KEEP_LOOP
  for (; bits != 0; bits &= bits - 1)
    list[at++] = static_cast<uint8_t>(part * kWarpSize + __ffs(static_cast<int>(bits)) - 1);
  __syncwarp();
  return count;
}

// For the whole warp. Adds the products of the `count` neighbours in `list`, over the eight elements of K from `k` on.
template <int Columns, typename T>
__device__ __forceinline__ void add_neighbors(const GatherProblem& problem, int row, int first, const uint8_t* list,
                                              int count, int k, ThinSums<T>& sums) {
  const int32_t* entries = row_at(problem.neighbors + first, row, problem.volume * int{sizeof(int32_t)});
  const T* a = static_cast<const T*>(problem.a.data) + k;
  const T* b = static_cast<const T*>(problem.b) + k;
  const int b_pitch = problem.k * int{sizeof(T)};
  const int b_first = (problem.mirrored ? problem.volume - 1 - first : first) * problem.n;
  const int b_step = problem.mirrored ? -problem.n : problem.n;
  // A row that has run out loads the first row of each operand. Loads under a condition would wait for each other.
  int columns[kThinPairsInFlight], neighbors[kThinPairsInFlight];
  const auto fetch = [&](int from) {
#pragma unroll
    for (int index = 0; index < kThinPairsInFlight; ++index) {
      columns[index] = from + index < count ? list[from + index] : 0;
      neighbors[index] = __ldg(entries + columns[index]);
    }
  };
  fetch(0);
  FATOPS_KEEP_LOOP
  for (int done = 0; __any_sync(kWholeWarp, done < count) != 0; done += kThinPairsInFlight) {
    ThinRun<T> runs[kThinPairsInFlight];
    int b_rows[kThinPairsInFlight];
#pragma unroll
    for (int index = 0; index < kThinPairsInFlight; ++index) {
      const int neighbor = done + index < count ? neighbors[index] : 0;
      runs[index] = ThinRun<T>::load_constant(row_at(a, neighbor, problem.a.pitch * int{sizeof(T)}));
      b_rows[index] = b_first + columns[index] * b_step;
    }
    fetch(done + kThinPairsInFlight);
#pragma unroll
    for (int index = 0; index < kThinPairsInFlight; ++index) {
      ThinRun<T> weights[kThinGatherN];
#pragma unroll
      for (int column = 0; column < kThinGatherN; ++column) {
        weights[column] =
            column >= Columns
                ? ThinRun<T>{}
                : ThinRun<T>::load_constant(row_at(b, b_rows[index] + lesser(column, problem.n - 1), b_pitch));
      }
      sums.add(done + index < count, runs[index], weights);
    }
  }
}

// `Columns` is at least N.
template <typename T, int Columns>
__global__ void __launch_bounds__(kThinThreads, sizeof(T) == 2 ? 5 : 4)
    thin_gather_kernel(const GatherProblem problem) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    __shared__ uint8_t lists[kThinThreads / kThinRowLanes][kThinOffsets + 4];  // Padded against bank conflicts.
    pdl_launch_dependents();
    // Rows with the most neighbours sort last. Starting with them keeps them out of the grid's tail.
    const int64_t position = problem.m - 1 - global_thread() / kThinRowLanes;
    const int row = position >= 0 ? problem.sorted_row(position) : -1;
    uint8_t* const list = lists[threadIdx.x / kThinRowLanes];
    ThinSums<T> sums;
    FATOPS_KEEP_LOOP
    for (int first = 0; first < problem.volume; first += kThinOffsets) {
      const int count = list_columns(find_neighbors(problem, row, first), list);
      FATOPS_KEEP_LOOP
      for (int first_k = 0; first_k < problem.k; first_k += kThinRowLanes * kThinLaneK) {
        const int k = first_k + warp_lane() % kThinRowLanes * kThinLaneK;
        const bool has_k = k < problem.k;
        add_neighbors<Columns>(problem, greater(row, 0), first, list, has_k ? count : 0, has_k ? k : 0, sums);
      }
    }
#pragma unroll
    for (int column = 0; column < kThinGatherN; ++column) {
      const float total = sums.total(column);
      if (column == warp_lane() % kThinRowLanes && column < problem.n && row >= 0)
        problem.d.row<T>(row)[column] = narrow<T>(total);
    }
    if (blockIdx.x + 1 == gridDim.x) pdl_wait();  // For the weight's gradient, so that this grid ends after it.
  }
}

void launch_thin_gather(const GatherProblem& problem, DType dtype, PdlChain& chain, const Call& call) {
  const auto kernel_for = [&](auto element) {
    using T = decltype(element);
    return problem.n < kThinGatherN ? thin_gather_kernel<T, kThinGatherN - 1> : thin_gather_kernel<T, kThinGatherN>;
  };
  const auto kernel = dtype == DType::f16    ? kernel_for(Half{})
                      : dtype == DType::bf16 ? kernel_for(BFloat16{})
                                             : kernel_for(float{});
  launch(call, kernel, chain.next({ceil_div(problem.m, kThinThreads / kThinRowLanes), kThinThreads}), problem);
}

}  // namespace fatops::detail::convolution
