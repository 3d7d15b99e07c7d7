// The backward pass, in rounds of as many output pixels as the workspace has columns for:
//
//     columns = grad_output weight          a product
//     columns = the samples                 columns.cu, which passes on what they held
//     grad_weight += grad_output' columns   a product, or several if one sum would be too long to be accurate
#include "deform_conv/columns.cuh"
#include "sparse_conv/cublas.h"
#include "sparse_conv/portable_gemm.cuh"

namespace fatops::detail::deformable {

using convolution::DenseProducts;
using convolution::kPortableThreads;
using convolution::kPortableTileM;

// Stands in for cuBLAS. If `TransposesA`, the result is in the accumulator type, and K is cut into `slices` whose
// results follow one another.
template <typename T, bool TransposesA>
__global__ void __launch_bounds__(kPortableThreads) products_kernel(const DenseProducts products, const int slices) {
  using Result = std::conditional_t<TransposesA, Accumulator<T>, T>;
  constexpr int kN = portable_tile_n(sizeof(T)), kK = convolution::kTileK<T>;
  using Gemm = convolution::PortableGemm<T, kN, TransposesA>;
  __shared__ typename Gemm::Stages stages;
  const unsigned tiles_n = ceil_div(products.n, kN), tiles_m = ceil_div(products.m, kPortableTileM);
  const auto first_column = static_cast<int>(blockIdx.x % tiles_n) * kN;
  const auto first_row = static_cast<int>(blockIdx.x / tiles_n % tiles_m) * kPortableTileM;
  const auto matrix = static_cast<int>(blockIdx.x / tiles_n / tiles_m), item = matrix % products.count;
  const auto matrix_of = [&](const DenseProducts::Matrices& given) {
    return convolution::Matrix{static_cast<T*>(given.data) + item * given.stride, given.pitch, kChunkBytes};
  };
  const int length = round_up(ceil_div(products.k, slices), kK);
  int k = matrix / products.count * length;
  const int end = min(k + length, products.k);

  Gemm sums;
  sums.mainloop(stages, ceil_div(max(end - k, 0), kK), [&](auto& stage) {
    const auto along_k = [&](int row) { return k + row < end ? k + row : -1; };
    if constexpr (TransposesA) {
      stage.a.load(matrix_of(products.a), products.m, first_row, along_k);
    } else {
      stage.a.load(matrix_of(products.a), end, k,
                   [&](int row) { return first_row + row < products.m ? first_row + row : -1; });
    }
    stage.b.load(matrix_of(products.b), products.n, first_column, along_k);
    k += kK;
  });
  sums.for_each_quad(stages, [&](int quad, const Accumulator<T>(&values)[convolution::kQuad]) {
    const int row = first_row + Gemm::row_of(quad), column = first_column + Gemm::column_of(quad);
    if (row >= products.m) return;
    Result* const to =
        static_cast<Result*>(products.d.data) + matrix * products.d.stride + int64_t{row} * products.d.pitch;
    Accumulator<T> totals[convolution::kQuad];
#pragma unroll
    for (int index = 0; index < convolution::kQuad; ++index) {
      const bool adds = TransposesA && products.adds && column + index < products.n;
      totals[index] = values[index] + (adds ? widen(to[column + index]) : 0);
    }
    convolution::store_quad(to, products.n, column, sizeof(T) < 8, totals);
  });
}

constexpr int kSumThreads = 256;
constexpr int kSumChunks = 8;  // Of a row, for each block.
constexpr int kMostSlabs = 256;

// The first half of the bias's gradient: the sum of each slab of the rows.
template <typename T>
__global__ void __launch_bounds__(kSumThreads)
    slab_sums_kernel(const T* rows, const int count, const int width, const int slabs, Accumulator<T>* slab_sums) {
  using Real = Accumulator<T>;
  constexpr int kLines = kSumThreads / kSumChunks, kPlaces = kSumChunks * kPerVector<T>;
  __shared__ Real lines[kLines][kPlaces];
  const auto slab = static_cast<int>(blockIdx.x % slabs), first = static_cast<int>(blockIdx.x / slabs) * kPlaces;
  const int line = block_thread() / kSumChunks, own = block_thread() % kSumChunks * kPerVector<T>;
  Real sums[kPerVector<T>] = {};
#pragma unroll 4
  for (int row = slab * kLines + line; row < (first + own < width ? count : 0); row += slabs * kLines) {
    Real values[kPerVector<T>];
    load_widened(rows + int64_t{row} * width + first + own, values);
#pragma unroll
    for (int index = 0; index < kPerVector<T>; ++index) sums[index] += values[index];
  }
#pragma unroll
  for (int index = 0; index < kPerVector<T>; ++index) lines[line][own + index] = sums[index];
  __syncthreads();
  if (block_thread() >= kPlaces || first + block_thread() >= width) return;
  Real sum = 0;
  for (const auto& of_line : lines) sum += of_line[block_thread()];
  slab_sums[int64_t{slab} * width + first + block_thread()] = sum;
}

namespace {

DenseProducts::Matrices advanced(DenseProducts::Matrices matrices, int64_t elements, DType dtype) {
  matrices.data = static_cast<char*>(matrices.data) + elements * size_of(dtype);
  return matrices;
}

class Backward {
 public:
  Backward(const Problem& problem, const BackwardPlan& plan, Call& call)
      : problem_(problem), shape_(problem.shape), plan_(plan), chunks_(problem.shape, problem.dtype) {
    const Operands& grad = problem.grad;
    const DType wide = accumulator_dtype(problem.dtype);
    const auto rows_of_input = [&](const Planes& planes, DType dtype) {
      return PixelRows(planes, shape_.batch, shape_.channels, shape_.area(), shape_.segment, dtype, call);
    };
    before_.images[0] = rows_of_input(problem.given.input, problem.dtype);
    before_.images[1] = {problem.output, shape_.batch, shape_.out_channels, shape_.out_area(), shape_.group_outputs(),
                         problem.dtype,  call};
    before_.weight = {problem, plan.transposes_weight ? PackedWeight::Form::transposed : PackedWeight::Form::rows,
                      chunks_.group, chunks_.elements, call};
    if (grad.input) {
      after_.input = rows_of_input(grad.input, wide);
      before_.cleared = after_.input.rows;
      before_.cleared_chunks = int64_t{after_.input.pixels} * after_.input.width * size_of(wide) / kChunkBytes;
    }
    after_.weight = before_.weight;
    after_.weight.weight = grad.weight;
    after_.slices = shape_.batch > 0 && grad.weight ? plan.slices : 0;
    after_.weight.data = call.scratch_bytes(after_.weight.chunks() * chunks_.elements * after_.slices, size_of(wide));
    after_.bias = grad.bias;
    after_.slabs = grad.bias ? lesser(ceil_div(shape_.out_pixels(), 128), kMostSlabs) : 0;
    after_.bias_sums = slab_sums_ = call.scratch_bytes(int64_t{after_.slabs} * grads().width, size_of(wide));
    pass_.emplace(problem, plan, before_.images[0], after_.input.rows, call);
    workspace_ = call.scratch<char>(plan.uses_cublas ? tuning::kCublasWorkspaceBytes : 0);
  }

  void run(const Call& call) const {
    prepare(before_, problem_.dtype, call);
    with_float_type(problem_.dtype, [&](auto type) {
      using T = typename decltype(type)::Type;
      const Grid grid{int64_t{after_.slabs} * ceil_div(grads().width, kSumChunks * kPerVector<T>), kSumThreads};
      launch(call, slab_sums_kernel<T>, grid, static_cast<const T*>(grads().rows), grads().pixels, grads().width,
             after_.slabs, static_cast<Accumulator<T>*>(slab_sums_));
    });
    for (int first = 0; pass_ && first < shape_.out_pixels(); first += plan_.round)
      run_round(*pass_, first, lesser(plan_.round, shape_.out_pixels() - first), call);
    complete(after_, shape_, problem_.dtype, call);
  }

 private:
  const PixelRows& grads() const { return before_.images[1]; }

  void run_round(const ColumnPass& pass, int first, int count, const Call& call) const {
    const int outputs = before_.weight.rows.value(), depth = chunks_.depth * chunks_.elements;
    const int64_t matrix = int64_t{outputs} * depth;
    char* const own_grads = static_cast<char*>(grads().rows) + int64_t{first} * grads().width * size_of(problem_.dtype);
    const DenseProducts::Matrices of_grads{own_grads, grads().width, outputs};
    const DenseProducts::Matrices columns{pass.columns(), depth * shape_.groups, depth};
    const bool is_transposed = before_.weight.form == PackedWeight::Form::transposed;
    const DenseProducts::Matrices weight{before_.weight.data, is_transposed ? outputs : depth, matrix, is_transposed};
    const DType dtype = problem_.dtype;
    const bool has_gradients = problem_.grad.input || problem_.wants_sample_gradients();
    if (has_gradients) multiply({count, depth, outputs, shape_.groups, of_grads, weight, columns, dtype, dtype}, call);
    if (has_gradients || problem_.grad.weight) pass.run(first, count, call);
    if (!problem_.grad.weight) return;
    const DenseProducts::Matrices transposed_grads{own_grads, grads().width, outputs, true};
    const DenseProducts::Matrices sums{after_.weight.data, depth, matrix};
    const int length = ceil_div(count, ceil_div(ceil_div(count, plan_.slices), tuning::kMostPixelsPerSum));
    for (int done = 0; done < count; done += length) {
      multiply({outputs, depth, lesser(length, count - done), shape_.groups,
                advanced(transposed_grads, int64_t{done} * transposed_grads.pitch, dtype),
                advanced(columns, int64_t{done} * columns.pitch, dtype), sums, dtype, accumulator_dtype(dtype),
                first + done > 0},
               call);
    }
  }

  void multiply_with_cublas(const DenseProducts& products, const Call& call) const {
    convolution::cublas_products(products, call.allows_tf32(), workspace_, tuning::kCublasWorkspaceBytes,
                                 call.stream());
  }

  // A batch has one stride and one length. So each group is a batch of slices, and the pixels left over come last.
  void multiply_slices_with_cublas(const DenseProducts& whole, int slices, const Call& call) const {
    const int length = whole.k / slices;
    DenseProducts part = whole;
    part.k = length;
    part.count = slices;
    for (int group = 0; group < whole.count; ++group) {
      part.a = advanced(whole.a, group * whole.a.stride, whole.dtype);
      part.b = advanced(whole.b, group * whole.b.stride, whole.dtype);
      part.d = advanced(whole.d, group * whole.d.stride, whole.result_dtype);
      part.a.stride = int64_t{length} * whole.a.pitch;
      part.b.stride = int64_t{length} * whole.b.pitch;
      part.d.stride *= whole.count;
      multiply_with_cublas(part, call);
    }
    DenseProducts rest = whole;
    rest.k = whole.k % slices;
    rest.a = advanced(whole.a, slices * part.a.stride, whole.dtype);
    rest.b = advanced(whole.b, slices * part.b.stride, whole.dtype);
    rest.adds = true;
    if (rest.k > 0) multiply_with_cublas(rest, call);
  }

  void multiply(const DenseProducts& products, const Call& call) const {
    const int slices = products.a.is_transposed ? plan_.slices : 1;
    if (plan_.uses_cublas)
      return slices == 1 ? multiply_with_cublas(products, call) : multiply_slices_with_cublas(products, slices, call);
    const int64_t tiles =
        int64_t{ceil_div(products.m, kPortableTileM)} * ceil_div(products.n, portable_tile_n(size_of(products.dtype)));
    with_float_type(products.dtype, [&](auto type) {
      using T = typename decltype(type)::Type;
      launch(call, products.a.is_transposed ? products_kernel<T, true> : products_kernel<T, false>,
             {tiles * products.count * slices, kPortableThreads}, products, slices);
    });
  }

  const Problem& problem_;
  const Shape& shape_;
  const BackwardPlan& plan_;
  Chunks chunks_;
  Preparation before_;
  Completion after_;
  std::optional<ColumnPass> pass_;
  void* slab_sums_;
  void* workspace_;
};

}  // namespace

void backward_cuda(const Problem& problem, Call& call) {
  const BackwardPlan plan = plan_backward(problem, call.deterministic(), call.allows_tf32(), call.gpu(),
                                          convolution::has_cublas, call.refusals());
  const Backward backward(problem, plan, call);
  if (call.start(plan.name)) backward.run(call);
}

}  // namespace fatops::detail::deformable
