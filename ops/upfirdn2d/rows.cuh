// Aligned 16-byte access to rows that start anywhere. StyleGAN's odd widths put every row at another alignment, so a
// thread loads the aligned chunks round its window and shifts them into place in registers.
#pragma once

#include "core/cuda/packs.cuh"

namespace fatops::detail::resample {

// Moves `words` down by `bytes`, a multiple of `Grain` below `Limit`. Selects, since registers cannot be indexed.
template <int Grain, int Limit, int N>
__device__ __forceinline__ void shift_down(uint32_t (&words)[N], unsigned bytes) {
  static_assert(Limit == 8 || Limit == 16);
#pragma unroll
  for (int step = Limit / 8; step >= 1; --step) {
#pragma unroll
    for (int index = 0; index < N - 1; ++index) {
      const uint32_t moved = words[lesser(index + step, N - 1)];
      const uint32_t kept = words[index];
      words[index] = (bytes & 4 * step) != 0 ? moved : kept;
    }
  }
  if constexpr (Grain == 2) {
#pragma unroll
    for (int index = 0; index + 1 < N; ++index)
      words[index] = __funnelshift_r(words[index], words[index + 1], 8 * bytes);
  }
}

// N consecutive elements of a row, of which those in [begin, end) exist and the others count as 0.
template <typename T, int N>
class RowWindow {
  static constexpr int kSize = sizeof(T);
  static constexpr int kChunks = ceil_div(N * kSize + 16 - kSize, 16);
  static constexpr int kWords = ceil_div(N * kSize, 4);

 public:
  struct Loaded {
    uint32_t words[4 * kChunks];
    unsigned shift;
  };

  __device__ RowWindow(int begin, int end)
      : begin_bytes_(kSize * lesser(greater(begin, 0), N)), end_bytes_(kSize * lesser(greater(end, 0), N)) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const auto exists = [&](int byte) { return byte >= begin_bytes_ && byte < end_bytes_; };
      masks_[word] = (exists(4 * word) ? 0xffffU : 0) | (exists(4 * word + 2) ? 0xffff0000U : 0);
    }
    if (begin_bytes_ >= end_bytes_) begin_bytes_ = 16 * kChunks + 16;
  }

  // Touches only chunks that hold an element that exists.
  __device__ __forceinline__ Loaded load(const T* first, bool row_exists) const {
    Loaded loaded;
    loaded.shift = reinterpret_cast<uintptr_t>(first) % 16;
    const auto* chunks = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(first) - loaded.shift);
    const int shift = static_cast<int>(loaded.shift);
    const int end = row_exists ? end_bytes_ + shift : 0;
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const bool wanted = 16 * index < end && 16 * index + 16 > begin_bytes_ + shift;
      const uint4 chunk = wanted ? __ldg(chunks + index) : uint4{};
      memcpy(&loaded.words[4 * index], &chunk, sizeof(chunk));
    }
    return loaded;
  }

  __device__ __forceinline__ void unpack(Loaded loaded, float (&values)[N][1]) const {
    shift_down<kSize, 16>(loaded.words, loaded.shift);
#pragma unroll
    for (int word = 0; word < kWords; ++word) loaded.words[word] &= masks_[word];
#pragma unroll
    for (int index = 0; index < N; ++index) values[index][0] = widen_element<T>(loaded.words, index);
  }

 private:
  int begin_bytes_;
  int end_bytes_;
  uint32_t masks_[kWords];
};

// Writes N consecutive results of a row, of which those in [begin, end) exist. Neighbouring lanes hold neighbouring
// runs, so where rows are misaligned each skips to its first aligned address, takes the start of its right neighbour's
// run, and stores one aligned pack. Every lane of the warp must call `store`.
template <typename T, int N>
class RowWriter {
  static constexpr int kSize = sizeof(T);
  static constexpr int kBytes = N * kSize;
  static constexpr int kWords = kBytes / 4;

 public:
  // `has_left`, `has_right`: whether some lane holds the adjacent run of the same row. The right one is the next lane.
  __device__ RowWriter(int begin, int end, bool is_aligned, bool has_left, bool has_right)
      : is_aligned_(is_aligned),
        existing_(bits(begin, end)),
        own_packs_(bits(begin, end - N + 1) & (has_right ? ~0U : 1U)),
        left_packs_(has_left ? bits(begin + N, end + 1) : 0) {}

  // For the run before a row's first, which is the end of the row above. It stores only the pack across the two.
  static __device__ RowWriter for_seam() {
    RowWriter writer(0, 0, false, false, true);
    writer.own_packs_ = bits(1, N);
    return writer;
  }

  // With `ends_singly`, the elements at the row's ends that no pack within it covers are stored one by one.
  __device__ __forceinline__ void store(T* first, bool row_exists, bool ends_singly,
                                        const float (&values)[N][1]) const {
    float flat[N];
#pragma unroll
    for (int index = 0; index < N; ++index) flat[index] = values[index][0];
    const Pack<T, N> own = narrow_pack<T>(flat);
    if (is_aligned_) {
      if (row_exists) own.store(first);
      return;
    }
    const unsigned skipped = -static_cast<unsigned>(reinterpret_cast<uintptr_t>(first)) % kBytes / kSize;
    uint32_t words[2 * kWords];
    memcpy(words, &own, kBytes);
#pragma unroll
    for (int word = 0; word < kWords; ++word) words[kWords + word] = __shfl_down_sync(kWholeWarp, words[word], 1);
    shift_down<kSize, kBytes>(words, skipped * kSize);
    Pack<T, N> aligned;
    memcpy(&aligned, words, kBytes);
    const bool has_pack = (own_packs_ >> skipped & 1) != 0;
    if (row_exists && has_pack) aligned.store(first + skipped);
    if (!row_exists || !ends_singly) return;
    const unsigned tail = ~0U << skipped;
    const unsigned rest = existing_ & ((has_pack ? 0 : tail) | ((left_packs_ >> skipped & 1) != 0 ? 0 : ~tail));
    if (rest != 0) store_singly(first, own, rest);
  }

 private:
  // The bits from `begin` up to `end`, of the low N.
  static __device__ __forceinline__ unsigned bits(int begin, int end) {
    return ~0U << lesser(greater(begin, 0), N) & ~(~0U << lesser(greater(end, 0), N));
  }

  static __device__ __forceinline__ void store_singly(T* to, const Pack<T, N>& pack, unsigned wanted) {
    T elements[N];
    memcpy(elements, &pack, sizeof(pack));
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if ((wanted >> index & 1) != 0) to[index] = elements[index];
    }
  }

  bool is_aligned_;    // Every run is a whole, aligned pack.
  unsigned existing_;  // A bit for each element.
  // A bit for each number of skipped elements, which says whether this lane, or its left neighbour, has a whole pack.
  unsigned own_packs_;
  unsigned left_packs_;
};

}  // namespace fatops::detail::resample
