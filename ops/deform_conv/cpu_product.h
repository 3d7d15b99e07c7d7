// The matrix product of the CPU kernels, blocked for the registers and the L1 cache.
#pragma once

#include "core/simd.h"

namespace fatops::detail::deformable {
inline namespace FATOPS_ISA {

// A block of sums, a row of B and a broadcast fill AVX-512's 32 registers, or the 16 of the others.
constexpr int kRows = 6;
constexpr int kVectors = kIsa == Isa::avx512 ? 4 : 2;
template <typename Real>
constexpr int kPanel = kVectors * kLanes<Real>;

constexpr int kTile = 8 * kRows;   // Output pixels.
constexpr int kDepth = 2 * kTile;  // So many rows of a panel stay in the L1 cache.

// A wide layer's weights do not fit the L2 cache. While a tile multiplies some rows of a panel it fetches the next
// ones, so many bytes at each step.
template <typename Real>
constexpr int64_t kPrefetchStep = kPanel<Real> * sizeof(Real) * kRows / kTile;

template <typename Real>
struct Strided {
  Real* data;
  int64_t row_stride;
  int64_t step;  // In A, from one column to the next. In B, from one panel of columns to the next.
};

template <int Vectors, typename Real>
FATOPS_INLINE void multiply_block(const Real* const (&a)[kRows], int64_t a_step, const Real* b, int64_t b_step,
                                  int depth, Real* c, int64_t pitch, bool adds, const char* wanted_later) {
  Vector<Real> sums[kRows][Vectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    __builtin_prefetch(wanted_later + step * kPrefetchStep<Real>, 0, 2);
    Vector<Real> of_b[Vectors];
#pragma GCC unroll 4
    for (int index = 0; index < Vectors; ++index) of_b[index] = load(b + step * b_step + index * kLanes<Real>);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vector<Real> factor = splat(a[row][step * a_step]);
#pragma GCC unroll 4
      for (int index = 0; index < Vectors; ++index)
        sums[row][index] = multiply_add(factor, of_b[index], sums[row][index]);
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < kRows * Vectors; ++index) {
    Real* const to = c + index / Vectors * pitch + index % Vectors * kLanes<Real>;
    const Vector<Real> sum = sums[index / Vectors][index % Vectors];
    store(to, adds ? load(to) + sum : sum);
  }
}

// c = a b, or c += a b. `c` has room for whole blocks of rows, and both it and `b` for whole vectors of columns.
template <typename Real>
void multiply(Strided<Real> a, Strided<Real> b, Real* c, int64_t pitch, int rows, int columns, int depth, bool adds) {
  for (int column = 0, vectors = 0; column < columns; column += vectors * kLanes<Real>) {
    vectors = ceil_div(columns - column, kLanes<Real>);
    vectors = vectors >= kVectors ? kVectors : lesser(vectors, 2);
    for (int first = 0; first < depth; first += kDepth) {
      const Real* panel = b.data + column / kPanel<Real> * b.step + column % kPanel<Real> + first * b.row_stride;
      const auto* next_panel = reinterpret_cast<const char*>(panel + lesser(kDepth, depth - first) * b.row_stride);
      for (int row = 0; row < rows; row += kRows) {
        const Real* of_a[kRows];
        for (int index = 0; index < kRows; ++index)
          of_a[index] = a.data + lesser(row + index, rows - 1) * a.row_stride + first * a.step;
        const auto block = [&](auto count) {
          multiply_block<count>(of_a, a.step, panel, b.row_stride, lesser(kDepth, depth - first),
                                c + row * pitch + column, pitch, adds || first > 0,
                                next_panel + int64_t{row} / kRows * kDepth * kPrefetchStep<Real>);
        };
        if (vectors == kVectors) {
          block(std::integral_constant<int, kVectors>{});
        } else {
          vectors == 2 ? block(std::integral_constant<int, 2>{}) : block(std::integral_constant<int, 1>{});
        }
      }
    }
  }
}

}  // namespace FATOPS_ISA
}  // namespace fatops::detail::deformable
