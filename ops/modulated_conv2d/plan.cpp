#include "modulated_conv2d/plan.h"

#include "modulated_conv2d/tuning.h"

namespace fatops::detail::modulated {
namespace {

const Variant kPixels{"modulated_pixels"};
const Variant kBlur{"modulated_blur"};

const char* obstacle_to(const Problem& problem) {
  if (problem.x.dtype == DType::f64) return "it does not take fp64";
  if (problem.batch * problem.channels == 0 || problem.pixels() == 0 || !problem.x) return "the operands are empty";
  if (problem.channels * size_of(problem.x.dtype) % 16 != 0) return "it needs channels that fill whole vectors";
  if (problem.colours > kMostColours) return "it needs at most 3 colours";
  constexpr int64_t kLimit = int64_t{1} << 30;
  if (problem.batch * problem.pixels() >= kLimit ||
      problem.channels * greater(problem.width, problem.input_width) >= kLimit)
    return "it needs fewer than 2^30 pixels, and elements in a row";
  return nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, Refusals& refusals) {
  if (!refusals.admits(problem.blur ? kBlur : kPixels, obstacle_to(problem))) return Kernel::general;
  return problem.blur ? Kernel::blur : Kernel::pixels;
}

int rows_per_segment(int rows, int64_t threads, const Gpu& gpu) {
  const int64_t wanted = ceil_div(int64_t{blur::kWantedThreadsPerSm} * gpu.multiprocessors, threads);
  const auto segments = static_cast<int>(lesser<int64_t>(wanted, ceil_div(rows, blur::kFewestRows)));
  return ceil_div(rows, greater(segments, ceil_div(rows, blur::kMostRows)));
}

}  // namespace fatops::detail::modulated
