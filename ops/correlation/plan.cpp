#include "correlation/plan.h"

#include "correlation/tuning.h"

namespace fatops::detail::cost_volume {
namespace {

const Variant kQuads{"quads"};

const char* obstacle_to_quads(const Problem& problem) {
  if (problem.step > 2) return "it needs a stride2 of 1 or 2";
  if (problem.dtype == DType::f64) return "it does not take fp64";
  if (problem.step == 2 && problem.dtype != DType::f32) return "it needs fp32 for a stride2 of 2";
  return nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, Refusals& refusals) {
  return refusals.admits(kQuads, obstacle_to_quads(problem)) ? Kernel::quads : Kernel::general;
}

int choose_split_k(const Problem& problem, int64_t jobs, const Gpu& gpu) {
  const int64_t resident_warps = int64_t{kForwardBlocksPerSm} * kForwardWarps * gpu.multiprocessors;
  int split_k = 1;
  while (split_k < kForwardWarps && jobs * split_k < resident_warps && 2 * split_k <= problem.channels) split_k *= 2;
  return split_k;
}

}  // namespace fatops::detail::cost_volume
