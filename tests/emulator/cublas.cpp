// Stands in for ops/sparse_conv/cublas.cpp, so that the kernels round cuBLAS's products run too.
#include "sparse_conv/cublas.h"

namespace fatops::detail::convolution {
namespace {

template <typename T>
T& element(const DenseProducts::Matrices& matrices, int64_t item, int64_t row, int64_t column) {
  if (matrices.is_transposed) std::swap(row, column);
  return static_cast<T*>(matrices.data)[item * matrices.stride + row * matrices.pitch + column];
}

template <typename T, typename Result>
void multiply(const DenseProducts& products) {
  for (int item = 0; item < products.count; ++item) {
    for (int row = 0; row < products.m; ++row) {
      for (int column = 0; column < products.n; ++column) {
        auto& result = element<Result>(products.d, item, row, column);
        Accumulator<T> sum = products.adds ? widen(result) : 0;
        for (int k = 0; k < products.k; ++k)
          sum += widen(element<T>(products.a, item, row, k)) * widen(element<T>(products.b, item, k, column));
        result = narrow<Result>(sum);
      }
    }
  }
}

}  // namespace

bool has_cublas() { return true; }

void cublas_gemm(const GatherProblem& problem, DType dtype, void* workspace, int64_t workspace_bytes, void* stream) {
  const DenseProducts::Matrices a{problem.a.data, problem.a.pitch, 0}, b{const_cast<void*>(problem.b), problem.n, 0};
  cublas_products({problem.m, problem.n, problem.k, 1, a, b, {problem.d.data, problem.d.pitch, 0}, dtype, dtype}, false,
                  workspace, workspace_bytes, stream);
}

void cublas_products(const DenseProducts& products, bool /*allows_tf32*/, void* /*workspace*/,
                     int64_t /*workspace_bytes*/, void* /*stream*/) {
  with_float_type(products.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    products.result_dtype == products.dtype ? multiply<T, T>(products) : multiply<T, Accumulator<T>>(products);
  });
}

}  // namespace fatops::detail::convolution
