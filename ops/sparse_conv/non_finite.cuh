// Redoing the sums that come out as NaN or infinity.
//
// The fast kernels take two short cuts that hold only for finite operands. An absent neighbour is a row of zeros, and
// 0 x inf is NaN; split TF32 subtracts an operand's high part from it, and inf - inf is NaN. Either can only make a sum
// non-finite, never hide that it is. So such sums are taken again in plain arithmetic, and ordinary data pays one test.
#pragma once

#include <cmath>

#include "core/cuda/packs.cuh"
#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

// Which of a thread's `Count` accumulators are not finite.
template <int Count>
class NonFinite {
 public:
  NonFinite() = default;

  __device__ __forceinline__ explicit NonFinite(const float (&accumulators)[Count]) {
    float sums[4] = {};  // Independent chains. One that overflows costs only the closer look.
#pragma unroll
    for (int index = 0; index < Count; ++index) sums[index % 4] += accumulators[index];
    if (std::isfinite(sums[0] + sums[1] + (sums[2] + sums[3]))) return;
#pragma unroll
    for (int index = 0; index < Count; ++index) note(index, accumulators[index]);
  }

  template <typename Real>
  __device__ __forceinline__ void note(int index, Real accumulator) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (word == index / 32 && !std::isfinite(accumulator)) words_[word] |= 1U << index % 32;
    }
  }

  // Calls `redo(index)` for each, from one call site.
  template <typename Redo>
  __device__ __forceinline__ void for_each(const Redo& redo) {
    uint32_t any = 0;
#pragma unroll
    for (const uint32_t word : words_) any |= word;
    FATOPS_KEEP_LOOP
    for (int first = 0; any != 0 && first < Count; first += 32) {
      FATOPS_KEEP_LOOP
      for (uint32_t bits = words_[0]; bits != 0; bits &= bits - 1) redo(first + __ffs(static_cast<int>(bits)) - 1);
      // An index that varied would move the words to local memory.
#pragma unroll
      for (int word = 1; word < kWords; ++word) words_[word - 1] = words_[word];
    }
  }

 private:
  static constexpr int kWords = ceil_div(Count, 32);

  uint32_t words_[kWords] = {};
};

// Computes and stores one element of the result from the neighbours that are present. `problem.b` is [volume, n, k],
// and both operands are in whole chunks, if `KMajor`; otherwise it is [volume, k, n]. Nothing undoes a NaN, so the sum
// stops at the first: data that is full of them, as after an overflow in mixed-precision training, stays cheap.
template <typename T, bool KMajor>
__device__ __forceinline__ void redo_element(const GatherProblem& problem, int row, int column) {
  constexpr int kStep = KMajor ? kPerVector<T> : 1;
  if (row < 0 || column >= problem.n) return;
  Accumulator<T> sum = 0;
  FATOPS_KEEP_LOOP
  for (int offset = 0; offset < problem.volume && !std::isnan(sum); ++offset) {
    const int neighbor = problem.neighbor(row, offset);
    if (neighbor < 0) continue;
    const T* a = problem.a.row<const T>(neighbor);
    const T* b = static_cast<const T*>(problem.b) + int64_t{offset} * problem.n * problem.k +
                 (KMajor ? int64_t{column} * problem.k : column);
    FATOPS_KEEP_LOOP
    for (int k = 0; k < problem.k && !std::isnan(sum); k += kStep) {
      Accumulator<T> of_a[kStep], of_b[kStep];
      widen_pack(Pack<T, kStep>::load(a + k), of_a);
      load_widened(b + (KMajor ? k : int64_t{k} * problem.n), of_b);
#pragma unroll
      for (int index = 0; index < kStep; ++index) sum += of_a[index] * of_b[index];
    }
  }
  problem.d.row<T>(row)[column] = problem.epilogue.apply<T>(sum, row, column);
}

}  // namespace fatops::detail::convolution
