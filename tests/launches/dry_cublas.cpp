// A cuBLAS that runs nothing, so that the launches round its products are listed too.
#include "dry_device.h"
#include "sparse_conv/cublas.h"

namespace fatops::detail::convolution {

bool has_cublas() { return launches::is_cublas_installed; }

void cublas_gemm(const GatherProblem& /*problem*/, DType /*dtype*/, void* /*workspace*/, int64_t /*workspace_bytes*/,
                 void* /*stream*/) {}

void cublas_products(const DenseProducts& /*products*/, bool /*allows_tf32*/, void* /*workspace*/,
                     int64_t /*workspace_bytes*/, void* /*stream*/) {}

}  // namespace fatops::detail::convolution
