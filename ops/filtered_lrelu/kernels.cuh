// The four GPU kernels, fastest first, and what they share.
#pragma once

#include "core/cuda/packs.cuh"
#include "core/cuda/transpose.cuh"
#include "filtered_lrelu/plan.h"
#include "filtered_lrelu/tuning.h"

namespace fatops::detail::filtered {

enum class PieceLayout : int {
  // A byte holds four samples of a row, the first one lowest.
  rows,
  // The tensor cores' tiles of 16 x 32 samples, in row-major order. A tile has a word for each lane, with the 16
  // samples
  // that the lane holds as accumulators: two adjacent ones, a pair, in each of eight 8 x 8 blocks. Lane 4 g + t has row
  // g and columns 2 t and 2 t + 1 of a block, and pair i is in the block at row 8 (i % 2) and column 8 (i / 2).
  //
  //     bit i of byte    0                1                 2               3
  //     says of pair i   first negative   second negative   first clamped   second clamped
  fragments,
};

// sm_70 has no uniform registers, and its kernels need some 20 more of the others.
constexpr bool kIsShortOfRegisters = FATOPS_ARCH == 70;

constexpr int kTileRows = 16;
constexpr int kTileColumns = 32;

// The sum of each task's outputs, plane by plane. A second kernel adds them up, in a fixed order.
struct PartialSums {
  double* of_task = nullptr;  // Null if the problem has no sums.
  int64_t per_plane = 0;

  PartialSums() = default;
  PartialSums(const Problem& problem, int64_t tasks_per_plane, Call& call)
      : of_task(problem.sums ? call.scratch<double>(problem.planes() * tasks_per_plane) : nullptr),
        per_plane(tasks_per_plane) {}

  // Called by whole warps.
  template <typename Real>
  __device__ __forceinline__ void add_warp(int64_t task, Real sum) const {
    if (of_task == nullptr) return;
    sum = sum_over_lanes(sum);
    if (warp_lane() == 0) of_task[task] = sum;
  }

  // `follows_redo`: whether `redo_non_finite` may have changed the outputs, which must then be contiguous.
  void finish(const Problem& problem, bool follows_redo, const Call& call) const;
};

// Calls `body(up, down)` with the factors of a problem that a fast kernel takes, as constants.
template <typename Body>
void with_factors(const Problem& problem, const Body& body) {
  constexpr std::integral_constant<int, 2> kTwo;
  constexpr std::integral_constant<int, 4> kFour;
  if (problem.up.x.up == 4) return body(kFour, kTwo);
  if (problem.down.x.down == 4) return body(kTwo, kFour);
  body(kTwo, kTwo);
}

// A problem on contiguous, aligned arrays of `dtype`, which are copies if they must be. Arrays with their channels last
// are transposed, and that applies the scales too.
class Planar {
 public:
  Planar(const Problem& problem, const Sides& sides, DType dtype, Call& call);

  const Problem& problem() const { return problem_; }
  // In place of `Call::start`, and after the last kernel.
  [[nodiscard]] bool start(const char* variant, Call& call) const;
  void finish(const Call& call) const;

 private:
  const Problem& given_;
  Problem problem_;
  Layouts input_{}, output_{};  // Empty unless they are transposed.
};

// The strips take only fp32 and fp16.
void filter_channels_last(const Problem& problem, Call& call);
void filter_on_tensor_cores(const Planar& planar, Call& call);
void filter_by_strips(const Planar& planar, Call& call);
void filter_in_general(const Problem& problem, Call& call);

// Follows a fast kernel that multiplies by zeros in place of taps, or rounds to fp16 between its passes. Either can
// make NaN or infinity of an output that fp32 arithmetic would leave finite, and the kernel sets `*saw_non_finite` if
// it may have. Only then does this compute again, as the general kernel does, the outputs that are not finite and their
// pieces.
void redo_non_finite(const Problem& problem, PieceLayout layout, const int* saw_non_finite, const Call& call);

// Before a kernel writes pieces row by row, since the planes of 16-bit types have room beyond their rows.
void clear_spare_pieces(const Problem& problem, const Call& call);

}  // namespace fatops::detail::filtered
