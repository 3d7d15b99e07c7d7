// Operands in the form that the tensor-core kernels load: K contiguous, in whole aligned chunks.
#pragma once

#include "core/cuda/packs.cuh"
#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

// Copies [matrices, rows, k] with any strides and dtype to dense rows of whole chunks, filled up with zeros.
struct Packing {
  static constexpr int kRowsPerWarp = kWarpSize / 2;

  AnyFloats from;
  int64_t matrices = 0, rows = 0, k = 0;
  int64_t matrix_stride = 0, row_stride = 0, k_stride = 0;
  void* to = nullptr;  // Null if there is nothing to copy.

  Packing() = default;

  Packing(const View& view, DType dtype, Call& call)
      : from(any_floats(view)),
        matrices(view.sizes[0]),
        rows(view.sizes[1]),
        k(view.sizes[2]),
        matrix_stride(view.strides[0]),
        row_stride(view.strides[1]),
        k_stride(view.strides[2]),
        to(call.scratch_bytes(matrices * rows, round_up(k * size_of(dtype), kChunkBytes))) {}

  template <typename T>
  int64_t warps() const {
    const int64_t count = matrices * ceil_div(rows, kRowsPerWarp) * ceil_div(k, 2 * kPerVector<T>);
    if (count > INT32_MAX)
      reject("an operand that must be repacked must have fewer than 2^40 bytes, got ", count, " x 512");
    return count;
  }

  // A warp takes two chunks of consecutive rows, which in a weight that is being transposed lie side by side. So it
  // reads and writes whole sectors.
  template <typename T>
  __device__ __forceinline__ void copy(unsigned warp) const {
    const auto groups = static_cast<unsigned>(ceil_div(rows, kRowsPerWarp));
    const auto chunks = static_cast<unsigned>(ceil_div(k, kPerVector<T>));
    const unsigned group = warp / ceil_div(chunks, 2), chunk = warp % ceil_div(chunks, 2) * 2 + warp_lane() % 2;
    const int64_t matrix = group / groups, row = int64_t{group % groups} * kRowsPerWarp + warp_lane() / 2;
    if (matrix >= matrices || row >= rows || chunk >= chunks) return;
    float values[kPerVector<T>];
    with_elements(from, [&](const auto* elements) {
#pragma unroll
      for (int index = 0; index < kPerVector<T>; ++index) {
        const int64_t at = int64_t{chunk} * kPerVector<T> + index;
        const auto value = elements[matrix * matrix_stride + row * row_stride + lesser(at, k - 1) * k_stride];
        values[index] = at < k ? static_cast<float>(widen(value)) : 0;
      }
    });
    store_narrowed(static_cast<T*>(to) + ((matrix * rows + row) * chunks + chunk) * kPerVector<T>, values);
  }
};

}  // namespace fatops::detail::convolution
