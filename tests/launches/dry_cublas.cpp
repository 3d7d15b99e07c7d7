// A cuBLAS that is always there and runs nothing, so that the launches round its products are listed too.
#include "sparse_conv/cublas.h"

namespace fatops::detail::convolution {

bool has_cublas() { return true; }

void cublas_gemm(const GatherProblem& /*problem*/, DType /*dtype*/, void* /*workspace*/, int64_t /*workspace_bytes*/,
                 void* /*stream*/) {}

}  // namespace fatops::detail::convolution
