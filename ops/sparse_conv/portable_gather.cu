// The forward pass and the features' gradient as an implicit GEMM, for every image and dtype. A block owns a tile of
// rows that have similar neighbours, skips the offsets that none of them has, and gathers the others into its stages.
#include "sparse_conv/kernels.cuh"
#include "sparse_conv/non_finite.cuh"
#include "sparse_conv/portable_gemm.cuh"

namespace fatops::detail::convolution {
namespace {

// The neighbours of a tile's rows under up to 32 offsets. Lives in shared memory.
struct TileNeighbors {
  int rows[kPortableTileM];
  int of[kPortableTileM][kWarpSize + 1];
  unsigned present[kPortableThreads / kWarpSize];

  // For the whole block. Returns a bit for each offset from `first_offset` on that some row has.
  __device__ unsigned load(const GatherProblem& problem, int first_offset) {
    constexpr int kRowsPerWarp = kPortableTileM * kWarpSize / kPortableThreads;
    const int first_row = block_warp() * kRowsPerWarp;
    const int offset = first_offset + warp_lane();
    __syncthreads();
    int found[kRowsPerWarp];
#pragma unroll
    for (int index = 0; index < kRowsPerWarp; ++index)
      found[index] = offset < problem.volume ? problem.neighbor(rows[first_row + index], offset) : -1;
    bool any = false;
#pragma unroll
    for (int index = 0; index < kRowsPerWarp; ++index) {
      of[first_row + index][warp_lane()] = found[index];
      any = any || found[index] >= 0;
    }
    const unsigned in_warp = __ballot_sync(kWholeWarp, any);
    if (warp_lane() == 0) present[block_warp()] = in_warp;
    __syncthreads();
    return present[0] | present[1] | present[2] | present[3];
  }
};

template <typename T>
__device__ __forceinline__ void finish_quad(const GatherProblem& problem, int row, int column,
                                            Accumulator<T> (&values)[kQuad]) {
  using Real = Accumulator<T>;
  const GemmEpilogue& epilogue = problem.epilogue;
  const auto inside = [&](int index) { return min(column + index, problem.n - 1); };
  if (epilogue.residual) {
#pragma unroll
    for (int index = 0; index < kQuad; ++index) values[index] += widen(epilogue.residual.row<T>(row)[inside(index)]);
  }
  if (epilogue.bias) {
#pragma unroll
    for (int index = 0; index < kQuad; ++index) values[index] += epilogue.bias.load<Real>(inside(index));
  }
#pragma unroll
  for (Real& value : values) value = epilogue.activate<Real>(value);
  const bool is_aligned = problem.n % kQuad == 0 && problem.d.alignment >= lesser<int>(kQuad * sizeof(T), kChunkBytes);
  store_quad(problem.d.row<T>(row), problem.n, column, is_aligned, values);
}

// Here `problem.b` is [volume, k, n].
template <typename T, int N>
__global__ void __launch_bounds__(kPortableThreads) portable_gather_kernel(const GatherProblem problem) {
  using Gemm = PortableGemm<T, N, false>;
  __shared__ typename Gemm::Stages stages;
  __shared__ TileNeighbors neighbors;

  const unsigned tiles_n = ceil_div(problem.n, N);
  const auto first_column = static_cast<int>(blockIdx.x % tiles_n * N);
  // Rows with the most neighbours sort last. Starting with them keeps long blocks out of the grid's tail.
  const int64_t tile = (gridDim.x - 1 - blockIdx.x) / tiles_n;
  if (threadIdx.x < kPortableTileM)
    neighbors.rows[threadIdx.x] = problem.sorted_row(tile * kPortableTileM + threadIdx.x);

  Gemm gemm;
#pragma unroll 1
  for (int first_offset = 0; first_offset < problem.volume; first_offset += kWarpSize) {
    unsigned remaining = neighbors.load(problem, first_offset);
    int k = 0;
    gemm.mainloop(stages, __popc(remaining) * ceil_div(problem.k, kTileK<T>), [&](auto& stage) {
      const int offset = __ffs(static_cast<int>(remaining)) - 1;
      const T* b = static_cast<const T*>(problem.b) + int64_t{first_offset + offset} * problem.k * problem.n;
      stage.a.load(problem.a, problem.k, k, [&](int row) { return neighbors.of[row][offset]; });
      stage.b.load(dense_matrix<T>(b, problem.n), problem.n, first_column,
                   [&](int row) { return k + row < problem.k ? k + row : -1; });
      k += kTileK<T>;
      if (k < problem.k) return;
      k = 0;
      remaining &= remaining - 1;
    });
  }
  NonFinite<N / 8 * kQuad> non_finite;
  gemm.for_each_quad(stages, [&](int quad, Accumulator<T>(&values)[kQuad]) {
    const int row = neighbors.rows[Gemm::row_of(quad)];
    if (row < 0) return;
#pragma unroll
    for (int index = 0; index < kQuad; ++index) non_finite.note(quad * kQuad + index, values[index]);
    finish_quad<T>(problem, row, first_column + Gemm::column_of(quad), values);
  });
  non_finite.for_each([&](int index) {
    redo_element<T, false>(problem, neighbors.rows[Gemm::row_of(index / kQuad)],
                           first_column + Gemm::column_of(index / kQuad) + index % kQuad);
  });
}

}  // namespace

void launch_portable_gather(const GatherProblem& problem, DType dtype, const GatherPlan& plan, const Call& call) {
  with_portable_tile(dtype, plan.tile_n, [&](auto type, auto tile_n) {
    launch(call, portable_gather_kernel<typename decltype(type)::Type, tile_n>,
           {int64_t{plan.tiles_m} * plan.tiles_n, kPortableThreads}, problem);
  });
}

}  // namespace fatops::detail::convolution
