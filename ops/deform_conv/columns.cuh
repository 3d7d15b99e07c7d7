// The backward pass's step between its two products. It reads each sample's gradient from the columns, passes that on
// to the input, the offset and the mask, and leaves the sample itself in its place for the weight's gradient.
#pragma once

#include <optional>

#include "core/cuda/buckets.cuh"
#include "deform_conv/sampling.cuh"

namespace fatops::detail::deformable {

// A column is [group][tap][padded channel]. It reserves workspace when it is made, which belongs before `Call::start`.
class ColumnPass {
 public:
  // `input_sums` are rows like `input`'s in the accumulator type, or null.
  ColumnPass(const Problem& problem, const BackwardPlan& plan, const PixelRows& input, void* input_sums, Call& call);

  void* columns() const { return columns_; }

  // The columns are those of `count` output pixels from `first` on.
  void run(int first, int count, const Call& call) const;

 private:
  const Problem& problem_;
  const BackwardPlan& plan_;
  const PixelRows& input_;
  void* input_sums_;
  void* columns_;
  int samples_;                     // Of a round, with some that stand for no pixel.
  int planes_;                      // The items that a round can touch, times the offset groups.
  std::optional<Buckets> buckets_;  // For the stable sort.
  int32_t* counts_ = nullptr;       // These three are for the counting sort.
  int2* ranks_ = nullptr;
  int32_t* sorted_ = nullptr;
};

}  // namespace fatops::detail::deformable
