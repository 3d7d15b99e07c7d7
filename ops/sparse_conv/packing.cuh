// Operands in the form that the tensor-core kernels copy from.
#pragma once

#include "core/cuda/packs.cuh"
#include "core/layout.h"

namespace fatops::detail::convolution {

// Copies [matrices, rows, depth] with any strides and dtype to dense rows of whole chunks, filled up with zeros.
struct Packing {
  static constexpr int kRun = kWarpSize / 2;

  AnyFloats from;
  int64_t matrices, rows, depth;
  int64_t matrix_stride, row_stride, depth_stride;
  void* to = nullptr;  // Null if `from` has that form already.

  Packing(const View& view, DType dtype, Call& call)
      : from(any_floats(view)),
        matrices(view.sizes[0]),
        rows(view.sizes[1]),
        depth(view.sizes[2]),
        matrix_stride(view.strides[0]),
        row_stride(view.strides[1]),
        depth_stride(view.strides[2]) {
    const int64_t bytes = depth * size_of(dtype);
    if (view.dtype != dtype || !is_contiguous(view) || !is_aligned(view.data, 16) || bytes % 16 != 0) {
      to = call.scratch_bytes(matrices * rows, round_up(bytes, 16));
    }
  }

  const void* result() const { return to != nullptr ? to : from.data; }

  template <typename T>
  int64_t warps() const {
    const int64_t count = to == nullptr ? 0 : matrices * ceil_div(rows, kRun) * ceil_div(depth, 2 * kPerVector<T>);
    if (count > INT32_MAX)
      reject("an operand that must be repacked must have fewer than 2^40 bytes, got ", count, " x 512");
    return count;
  }

  // A warp takes two chunks of a run of rows, which in a weight that is being transposed lie side by side. So it reads
  // and writes whole sectors.
  template <typename T>
  __device__ __forceinline__ void copy(unsigned warp) const {
    const auto runs = static_cast<unsigned>(ceil_div(rows, kRun));
    const auto chunks = static_cast<unsigned>(ceil_div(depth, kPerVector<T>));
    const unsigned run = warp / ceil_div(chunks, 2), chunk = warp % ceil_div(chunks, 2) * 2 + warp_lane() % 2;
    const int64_t matrix = run / runs, row = int64_t{run % runs} * kRun + warp_lane() / 2;
    if (matrix >= matrices || row >= rows || chunk >= chunks) return;
    float values[kPerVector<T>];
    with_elements(from, [&](const auto* elements) {
#pragma unroll
      for (int index = 0; index < kPerVector<T>; ++index) {
        const int64_t at = int64_t{chunk} * kPerVector<T> + index;
        const auto value = elements[matrix * matrix_stride + row * row_stride + lesser(at, depth - 1) * depth_stride];
        values[index] = at < depth ? static_cast<float>(widen(value)) : 0;
      }
    });
    store_narrowed(static_cast<T*>(to) + ((matrix * rows + row) * chunks + chunk) * kPerVector<T>, values);
  }
};

}  // namespace fatops::detail::convolution
