// The forward pass and the features' gradient as an implicit matrix product. A block owns a tile of result rows that
// have similar neighbours, skips the offsets that none of them has, and gathers the others straight into the operands.
#include "core/cuda/marker.cuh"
#include "sparse_conv/products.cuh"
#include "sparse_conv/tensor_kernels.cuh"
#include "sparse_conv/weight_gradient.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::sparse_conv>();

namespace convolution {
namespace {

// The neighbours of a tile's rows under up to 32 offsets. Lives in shared memory.
struct TileNeighbors {
  int rows[kTileRows];
  int of[kTileRows][kWarpSize + 1];
  unsigned present[kThreads / kWarpSize];

  // For the whole block. Returns a bit for each offset from `first_offset` on that some row has.
  __device__ unsigned load(const GatherProblem& problem, int first_offset) {
    constexpr int kRowsPerWarp = kTileRows * kWarpSize / kThreads;
    const int warp = block_thread() / kWarpSize;
    const int offset = first_offset + warp_lane();
    __syncthreads();
    int found[kRowsPerWarp];
#pragma unroll
    for (int index = 0; index < kRowsPerWarp; ++index) {
      found[index] = offset < problem.volume ? problem.neighbor(rows[warp * kRowsPerWarp + index], offset) : -1;
    }
    bool any = false;
#pragma unroll
    for (int index = 0; index < kRowsPerWarp; ++index) {
      of[warp * kRowsPerWarp + index][warp_lane()] = found[index];
      any = any || found[index] >= 0;
    }
    const unsigned in_warp = __ballot_sync(kWholeWarp, any);
    if (warp_lane() == 0) present[warp] = in_warp;
    __syncthreads();
    return present[0] | present[1] | present[2] | present[3];
  }
};

template <typename T, int Columns>
__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherProblem problem) {
  using Real = Accumulator<T>;
  using Product = Pipeline<T, Columns, false>;
  __shared__ typename Product::Stages stages;
  __shared__ TileNeighbors neighbors;

  const unsigned across = ceil_div(problem.columns, Columns);
  const auto first_column = static_cast<int>(blockIdx.x % across * Columns);
  // Rows with the most neighbours sort last. Starting with them keeps long blocks out of the grid's tail.
  const int64_t tile = (gridDim.x - 1 - blockIdx.x) / across;
  if (threadIdx.x < kTileRows) neighbors.rows[threadIdx.x] = problem.row_at(tile * kTileRows + threadIdx.x);

  Product product;
#pragma unroll 1
  for (int first_offset = 0; first_offset < problem.volume; first_offset += kWarpSize) {
    unsigned remaining = neighbors.load(problem, first_offset);
    int depth = 0;
    product.run(stages, __popc(remaining) * ceil_div(problem.depth, kTileDepth<T>), [&](auto& stage) {
      const int offset = __ffs(static_cast<int>(remaining)) - 1;
      const T* weight =
          static_cast<const T*>(problem.weight) + int64_t{first_offset + offset} * problem.depth * problem.columns;
      stage.left.fill(static_cast<const T*>(problem.source), problem.depth, depth,
                      [&](int row) { return neighbors.of[row][offset]; });
      stage.right.fill(weight, problem.columns, first_column,
                       [&](int row) { return depth + row < problem.depth ? depth + row : -1; });
      depth += kTileDepth<T>;
      if (depth < problem.depth) return;
      depth = 0;
      remaining &= remaining - 1;
    });
  }
  product.finish(stages, [&](int index, int tile_column, Real(&values)[kRun]) {
    const int row = neighbors.rows[index];
    const int column = first_column + tile_column;
    if (row < 0) return;
    if (problem.bias) {
#pragma unroll
      for (int part = 0; part < kRun; ++part)
        values[part] += problem.bias.load<Real>(min(column + part, problem.columns - 1));
    }
#pragma unroll
    for (Real& value : values) value = problem.activate(value);
    store_run(static_cast<T*>(problem.result) + int64_t{row} * problem.columns, problem.columns, column, values);
  });
}

}  // namespace

void convolve_cuda(const Problem& problem, Call& call) {
  const WeightGradient weight_gradient(problem.weight, call);
  PdlChain chain;
  if (const TensorGather tensor = plan_tensor_gather(problem, call); tensor.variant != nullptr) {
    if (!call.start(tensor.variant)) return;
    weight_gradient.cut(call, chain);
    tensor.run(chain);
    return weight_gradient.run(call, chain, true);
  }
  GatherProblem gather = problem.gather;
  if (gather.result != nullptr) gather.weight = call.input(problem.gather_weight, problem.dtype).data;
  with_tile(problem.dtype, gather.columns, [&](auto type, auto columns) {
    using T = typename decltype(type)::Type;
    if (!call.start(has_tensor_cores<T>(call.gpu().image.arch) ? "implicit GEMM, wmma" : "implicit GEMM, scalar"))
      return;
    if (gather.result != nullptr) {
      const int64_t blocks = int64_t{ceil_div(gather.rows, kTileRows)} * ceil_div<int>(gather.columns, columns);
      launch(call, gather_kernel<T, columns>, {blocks, kThreads}, gather);
    }
    weight_gradient.cut(call, chain);
    weight_gradient.run(call, chain, false);
  });
}

}  // namespace convolution
}  // namespace fatops::detail
