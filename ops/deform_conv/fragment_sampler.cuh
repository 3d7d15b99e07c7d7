// Samples A straight into the registers from which `wgmma` takes it, so that it never crosses shared memory.
//
// Lane 4g + t has chunks t and t + 4 of rows g and g + 8 of its warp's 16. Instruction j of a step takes word j of each
// chunk, and the weight is packed to match. Lanes with an odd g load their two chunks in the other order, so that the
// eight lanes which the L1 cache serves together cover all its banks.
#pragma once

#include "deform_conv/sample_table.cuh"

namespace fatops::detail::deformable {

// For a table that holds each tap once, and groups of whole lines. A step is then one line under one tap.
template <typename Arithmetic>
class FragmentSampler {
  using T = convolution::Element<Arithmetic>;
  using Table = SampleTable<Arithmetic, convolution::kTensorWarps>;

 public:
  // Also starts the loads of `first_step`.
  __device__ __forceinline__ FragmentSampler(const ForwardGemm& gemm, const TableShape& shape, char* tables,
                                             const ForwardGemm::Tile& tile, int first_step)
      : table_(gemm, shape, tables, block_warp(), tile), taps_(gemm.order.taps.value()) {
    table_.fill(0);
    tap_ = gemm.order.taps.split(first_step);
    chunk_ = table_.group_start() + ptrdiff_t{first_step} * kLineBytes + warp_lane() % kStepChunks * kChunkBytes;
    load(0);
    load(1);
  }

  // Gives this step's fragments, and starts the loads of the next. The last step loads its own corners again.
  __device__ __forceinline__ void sample(uint32_t (&a)[4][4], bool is_last) {
    const int entry = first_entry();
    if (!is_last && ++tap_ == taps_) {
      tap_ = 0;
      chunk_ += kLineBytes;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto weights = table_.weights(entry + 8 * half);
      uint32_t words[2][4];
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        uint4 chunk = interpolate<T>(corners_[half][index], weights);
        if (TableEntry<T>::is_outside(weights)) chunk = {};
        memcpy(words[index], &chunk, sizeof(chunk));
      }
      load(half);
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const int word = index / 2, later = index % 2;
        uint32_t& to = a[word][2 * later + half];
        to = is_odd() ? words[1 - later][word] : words[later][word];
        asm volatile("" : "+r"(to));  // Or it would be chosen after the fence of `wgmma`, and need another.
      }
    }
  }

 private:
  static __device__ __forceinline__ bool is_odd() { return (warp_lane() & 4) != 0; }
  __device__ __forceinline__ int first_entry() const { return tap_ * Table::kPitch + warp_lane() / 4; }

  __device__ __forceinline__ void load(int half) {
    const uint4 places = table_.places(first_entry() + 8 * half);
    load_corners(kept(chunk_), places, corners_[half][0]);
    load_corners(kept(chunk_ + (is_odd() ? -kLineBytes / 2 : kLineBytes / 2)), places, corners_[half][1]);
  }

  Table table_;
  int taps_;
  int tap_;            // Of the loads in flight.
  const char* chunk_;  // This lane's first of that step, in the first item's first pixel.
  uint4 corners_[2][2][kCorners];
};

}  // namespace fatops::detail::deformable
