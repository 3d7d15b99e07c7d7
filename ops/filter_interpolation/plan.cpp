#include "filter_interpolation/plan.h"

#include "filter_interpolation/tuning.h"

namespace fatops::detail::interpolation {
namespace {

const Variant kWindows{"windows"};

const char* obstacle_to_windows(const Problem& problem) {
  static_assert(kFewestWindowChannels >= kGroup);
  if (problem.size != kFastSize) return "it needs a 4 x 4 filter";
  if (problem.dtype == DType::f64) return "it does not take fp64";
  if (problem.channels < kFewestWindowChannels) return "so few channels do not pay for a window";
  if (problem.shape.area() * size_of(problem.dtype) * kGroup > INT32_MAX) return "it needs planes under 512 MiB";
  return nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, Refusals& refusals) {
  return refusals.admits(kWindows, obstacle_to_windows(problem)) ? Kernel::windows : Kernel::direct;
}

int gradient_shared_bytes(const Gpu& gpu) {
  constexpr int kReservedByDriver = 1024;
  const int half = gpu.shared_bytes_per_block / 2 - kReservedByDriver;
  return lesser(greater(half, kLeastGradientSharedBytes), kMostGradientSharedBytes);
}

}  // namespace fatops::detail::interpolation
