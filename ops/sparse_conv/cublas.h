// Dense products through cuBLAS, which is loaded at run time: the library needs neither its headers nor its file.
#pragma once

#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

// Takes the copy that the process has loaded, or else one on the loader's path. The answer never changes, so a call's
// results repeat.
bool has_cublas();

// Queues d = a @ b in fp32 or fp64, with `b` row-major and no epilogue. `workspace` is aligned to 256 bytes.
void cublas_gemm(const GatherProblem& problem, DType dtype, void* workspace, int64_t workspace_bytes, void* stream);

}  // namespace fatops::detail::convolution
