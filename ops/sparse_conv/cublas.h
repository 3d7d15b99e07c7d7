// Dense products through cuBLAS, which is loaded at run time: the library needs neither its headers nor its file.
#pragma once

#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

// Takes the copy that the process has loaded, or else one on the loader's path. The answer never changes, so a call's
// results repeat.
bool has_cublas();

// Queues d = a @ b in fp32 or fp64, with `b` row-major and no epilogue. `workspace` is aligned to 256 bytes.
void cublas_gemm(const GatherProblem& problem, DType dtype, void* workspace, int64_t workspace_bytes, void* stream);

// `count` products d = a @ b, or d += a @ b, of row-major matrices: d is m x n, and k is summed over.
struct DenseProducts {
  struct Matrices {
    void* data;
    int pitch;
    int64_t stride;              // From one matrix to the next.
    bool is_transposed = false;  // Only an operand can be.
  };

  int m;
  int n;
  int k;
  int count;
  Matrices a;
  Matrices b;
  Matrices d;
  DType dtype;
  DType result_dtype;  // The same, or its accumulator.
  bool adds = false;
};

// Queues them in any floating-point dtype; bf16 needs sm_80.
void cublas_products(const DenseProducts& products, bool allows_tf32, void* workspace, int64_t workspace_bytes,
                     void* stream);

}  // namespace fatops::detail::convolution
