// The three GPU kernels, fastest first, and what they share.
#pragma once

#include "core/cuda/packs.cuh"
#include "filtered_lrelu/problem.h"

namespace fatops::detail::filtered {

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

  void finish(const Problem& problem, const Call& call) const;
};

// The taps that the fast kernels have room for, for each unit of a stage's factor.
constexpr int kTapsPerPhase = 6;

// Calls `body(up, down)` with constants if the factors are those of StyleGAN3 or of its gradient, and the taps fit.
template <typename Body>
bool with_fast_factors(const Problem& problem, const Body& body) {
  const int up = problem.up.x.up, down = problem.down.x.down;
  if (greater(problem.up.x.taps, problem.up.y.taps) > kTapsPerPhase * up) return false;
  if (greater(problem.down.x.taps, problem.down.y.taps) > kTapsPerPhase * down) return false;
  constexpr std::integral_constant<int, 2> kTwo;
  constexpr std::integral_constant<int, 4> kFour;
  if (up == 2 && down == 2) return body(kTwo, kTwo), true;
  if (up == 4 && down == 2) return body(kFour, kTwo), true;
  if (up == 2 && down == 4) return body(kTwo, kFour), true;
  return false;
}

// The first two return false, having done nothing, if they cannot take the problem. The tensor cores lay the pieces out
// in their own way, so they take a problem only if they take its adjoint too.
bool filter_on_tensor_cores(Problem problem, const Sides& sides, Call& call);
bool filter_by_strips(Problem problem, const Sides& sides, Call& call);
void filter_in_general(const Problem& problem, Call& call);

// Before a kernel writes pieces row by row, since the planes of 16-bit types have room beyond their rows.
void clear_spare_pieces(const Problem& problem, const Call& call);

}  // namespace fatops::detail::filtered
