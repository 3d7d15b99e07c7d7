#include "boxes/problem.h"
#include "core/simd.h"
#include "core/threads.h"

namespace fatops::detail::boxes {
namespace {

// The work of one task, large enough to be worth waking a thread for.
constexpr int64_t kPairsPerTask = 8192;
constexpr int64_t kBoundsPerTask = 1 << 17;
constexpr int kPointsPerTask = 2048;

// NMS tests this many boxes in parallel against those kept before them, and then in order against one another.
constexpr int kBand = 512;

// The boxes that NMS has kept, with an array for each side of their bounds.
class KeptBoxes {
 public:
  KeptBoxes(const Suppression& problem, Call& call)
      : problem_(problem),
        pitch_(problem.count + kLanes<float>),
        ranks_(call.scratch<int32_t>(problem.count)),
        sides_(call.scratch<float>(4 * pitch_)) {}

  int size() const { return size_; }

  void add(int rank) {
    const Bounds& bounds = problem_.bounds[rank];
    const float sides[] = {bounds.left, bounds.top, bounds.right, bounds.bottom};
    for (int side = 0; side < 4; ++side) sides_[side * pitch_ + size_] = sides[side];
    ranks_[size_++] = rank;
  }

  // Whether one of them, from number `begin` on, suppresses the box of `rank`.
  bool suppress(int rank, int begin) const {
    const Bounds own = problem_.bounds[rank];
    for (int first = begin; first < size_; first += kLanes<float>) {
      const float* sides = sides_ + first;
      const auto meets = (load(sides) <= own.right) & (load(sides + pitch_) <= own.bottom) &
                         (load(sides + 2 * pitch_) >= own.left) & (load(sides + 3 * pitch_) >= own.top);
      if (sum_lanes(meets) == 0) continue;
      for (int lane = 0; lane < lesser(kLanes<float>, size_ - first); ++lane) {
        if (meets[lane] != 0 && problem_.suppresses(ranks_[first + lane], rank)) return true;
      }
    }
    return false;
  }

 private:
  const Suppression& problem_;
  int64_t pitch_;
  int32_t* ranks_;
  float* sides_;
  int size_ = 0;
};

void contain_points(const Containment& problem, int64_t item, int64_t first, int count) {
  float x[kPointsPerTask], y[kPointsPerTask], z[kPointsPerTask];
  const int64_t start = item * problem.point_count + first;
  for (int point = 0; point < count; ++point) {
    const float* from = problem.points + 3 * (start + point);
    x[point] = from[0], y[point] = from[1], z[point] = from[2];
    if (!problem.is_mask) problem.output[start + point] = -1;
  }
  for (int box = problem.box_count - 1; box >= 0; --box) {
    const Cuboid cuboid = problem.cuboid(item, box);
    if (problem.is_mask) {
      int32_t* to = problem.mask_row(item, box) + first;
      for (int point = 0; point < count; ++point) to[point] = cuboid.holds(x[point], y[point], z[point]) ? 1 : 0;
    } else {
      int32_t* to = problem.output + start;
      for (int point = 0; point < count; ++point) {
        const int32_t later = to[point];
        to[point] = cuboid.holds(x[point], y[point], z[point]) ? box : later;
      }
    }
  }
}

}  // namespace

template <>
void overlap_cpu<kIsa>(const Overlaps& problem, Call& call) {
  if (!call.start("pairs")) return;
  parallel_ranges(call.threads(), problem.count, kPairsPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin / problem.columns; row * problem.columns < end; ++row) {
      const int64_t start = row * problem.columns, last = lesser(end - start, problem.columns);
      for (int64_t column = greater<int64_t>(begin - start, 0); column < last; ++column) problem.write(row, column);
    }
  });
}

template <>
void suppress_cpu<kIsa>(const Suppression& problem, Call& call) {
  auto* keys = call.scratch<uint64_t>(problem.count);
  KeptBoxes kept(problem, call);
  if (!call.start("bands")) return;
  rank_on_host(problem, keys);
  for (int first = 0; first < problem.count; first += kBand) {
    const int size = lesser(kBand, problem.count - first), earlier = kept.size();
    bool is_suppressed[kBand];
    parallel_ranges(call.threads(), size, ceil_div(kBoundsPerTask, earlier + 1), [&](int begin, int end, int) {
      for (int box = begin; box < end; ++box) is_suppressed[box] = kept.suppress(first + box, 0);
    });
    for (int box = 0; box < size; ++box) {
      if (is_suppressed[box] || kept.suppress(first + box, earlier)) continue;
      problem.keep[kept.size()] = problem.indices[first + box];
      kept.add(first + box);
    }
  }
  for (int index = kept.size(); index < problem.count; ++index) problem.keep[index] = -1;
  *problem.kept_count = kept.size();
}

template <>
void contain_cpu<kIsa>(const Containment& problem, Call& call) {
  if (!call.start("tiles")) return;
  const int64_t tiles = ceil_div(problem.point_count, kPointsPerTask);
  parallel_tasks(call.threads(), problem.batch * tiles, [&](int64_t task, int) {
    const int64_t first = task % tiles * kPointsPerTask;
    contain_points(problem, task / tiles, first, lesser<int64_t>(kPointsPerTask, problem.point_count - first));
  });
}

}  // namespace fatops::detail::boxes
