// Ball query through the bitmaps of slabs.h.
#include "core/simd.h"
#include "core/threads.h"
#include "points/slabs.h"

namespace fatops::detail::points {
namespace {

constexpr int kTilesPerTask = 16;
constexpr int kCentresPerTask = 128;
constexpr int kWidth = kLanes<float>;
static_assert(Slabs::kTileWords % kWidth == 0);

void build_tile(const BallQuery& problem, const Slabs& slabs, int tile) {
  uint32_t words[Slabs::kBitmaps][Slabs::kTileWords] = {};
  const int first = tile * Slabs::kTilePoints;
  for (int at = 0; at < lesser(Slabs::kTilePoints, problem.points.total - first); ++at) {
    slabs.for_each_bitmap(problem.points.rows[first + at],
                          [&](int bitmap) { words[bitmap][at / Slabs::kWordBits] |= 1U << at % Slabs::kWordBits; });
  }
  for (int bitmap = 0; bitmap < Slabs::kBitmaps; ++bitmap) {
    memcpy(slabs.bitmap(bitmap) + tile * Slabs::kTileWords, words[bitmap], sizeof(words[bitmap]));
  }
}

// Returns the number of neighbours that it has written.
int search(const BallQuery& problem, const Slabs& slabs, int centre_index, int32_t* row) {
  const Point centre = problem.centres.rows[centre_index];
  const auto [begin, end] = slabs.cloud_of(problem, centre_index);
  const uint32_t *x = slabs.bitmap_at(0, centre.x), *y = slabs.bitmap_at(1, centre.y);
  const uint32_t* z = slabs.bitmap_at(2, centre.z);
  const float limit = problem.radius * problem.radius;
  int found = 0;
  for (int word = begin / Slabs::kWordBits / kWidth * kWidth; word * Slabs::kWordBits < end; word += kWidth) {
    const Words near = load_bytes<Words>(x + word) & load_bytes<Words>(y + word) & load_bytes<Words>(z + word);
    // A bit for each lane that has a candidate.
    Words weights{};
    for (int lane = 0; lane < kWidth; ++lane) weights[lane] = 1U << lane;
    for (uint32_t lanes = sum_lanes(near != 0 ? weights : Words{}); lanes != 0; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      for (uint32_t bits = near[lane]; bits != 0; bits &= bits - 1) {
        const int index = (word + lane) * Slabs::kWordBits + __builtin_ctz(bits);
        if (index < begin || index >= end || !(squared_distance(problem.points.rows[index], centre) < limit)) continue;
        if (found == problem.neighbors) return found;
        row[found++] = index - begin;
      }
    }
  }
  return found;
}

}  // namespace

template <>
void query_cpu<kIsa>(const BallQuery& problem, Call& call) {
  const Slabs slabs(problem, call);
  if (!call.start("slabs")) return;
  for (int side = 0; side < 2; ++side) slabs.find_starts(problem, side);
  parallel_ranges(call.threads(), slabs.tiles(), kTilesPerTask, [&](int begin, int end, int) {
    for (int tile = begin; tile < end; ++tile) build_tile(problem, slabs, tile);
  });
  parallel_ranges(call.threads(), problem.centres.total, kCentresPerTask, [&](int begin, int end, int) {
    for (int centre = begin; centre < end; ++centre) {
      int32_t* row = problem.output + int64_t{centre} * problem.neighbors;
      const int found = search(problem, slabs, centre, row);
      for (int slot = found; slot < problem.neighbors; ++slot) row[slot] = found > 0 ? row[0] : -1;
    }
  });
}

}  // namespace fatops::detail::points
