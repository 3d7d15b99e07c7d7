#include "flow_projection/plan.h"

#include "flow_projection/tuning.h"

namespace fatops::detail::projection {
namespace {

const Variant kSmallFrames{"small_frames"};

const char* obstacle_to_small_frames(const Problem& problem, const Gpu& gpu) {
  const FrameShape& shape = problem.shape;
  if (problem.fill_holes) return "it does not fill holes";
  const int64_t tiles = int64_t{shape.batch} * ceil_div(shape.height, kTileSide) * ceil_div(shape.width, kTileSide);
  const int64_t work = ceil_div<int64_t>(tiles, gpu.multiprocessors) * (int64_t{shape.area()} + kSourcesPerBlockStart);
  return work > kMostSourcesPerSm ? "the frames are too large for every block to read one" : nullptr;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, bool deterministic, const Gpu& gpu, Refusals& refusals) {
  if (deterministic) return Kernel::sorted;
  return refusals.admits(kSmallFrames, obstacle_to_small_frames(problem, gpu)) ? Kernel::small_frames : Kernel::atomics;
}

}  // namespace fatops::detail::projection
