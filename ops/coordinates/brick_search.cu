#include "coordinates/brick_search.cuh"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/variants.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int kThreads = 256;

// On an H200, in us for the search and the sort, without / with bricks. Under 27 offsets: 66 / 67 for 41,000 rows of a
// scan, 112 / 89 for 115,000, and 2,745 / 1,046 for 3 million of a shuffled solid. Under 125: 117 / 90 for 28,000.
constexpr int64_t kMinLookups = int64_t{1} << 21;
constexpr int64_t kMinLookupsPerKey = 8;   // Not varied: indexing a key takes several random accesses.
const Variant kFewLookups{"few_lookups"};  // Those that are too few to be worth an index.

// A narrow window lies within two bricks along each axis, and a warp takes several rows. Otherwise it takes one.
constexpr int kNarrowSide = 2;
constexpr int kNarrowBricks = kNarrowSide * kNarrowSide * kNarrowSide;
FATOPS_INLINE constexpr int rows_per_warp(bool is_narrow) { return is_narrow ? 8 : 1; }
constexpr int kMostBricks = 343;  // Those of 25 cells a side. A block's records then fit in 48 KB.

bool is_narrow(const BrickWindow& window) { return *std::max_element(window.sides, window.sides + 3) <= kNarrowSide; }

// On an H100, in us for the search and the sort, without / with bricks: 2,630 / 1,330 for 15 x 15 x 15 on 41,000 rows
// of a scan, and on eight such scans 1,375 / 1,087 for 15 x 15 x 1, but 297 / 414 for 31 x 1 x 1.
bool is_worth_a_warp_for_each_row(const BrickWindow& window, int volume) {
  return volume > kWarpSize && window.bricks() <= lesser(volume, kMostBricks);
}

// A warp first looks up the bricks of its rows, a lane for each, and then takes a lane for each offset. Like every
// search of a batch, it waits only at its end.
template <bool IsNarrow>
__global__ void __launch_bounds__(kThreads)
    brick_search_kernel(const SearchProblem problem, const FATOPS_GRID_CONSTANT Parcel parcel, const BrickIndex index,
                        const BrickWindow window, const SortInput sort) {
  constexpr int kRows = rows_per_warp(IsNarrow);
  struct Surroundings {
    int64_t origins[kRows][4];  // Of a row's first brick.
    Places places[kRows];       // Of the window's lowest cell in that brick.
  };
  __shared__ Surroundings of_warps[kThreads / kWarpSize];
  pdl_launch_dependents();
  const int64_t* offsets = unpack(parcel);
  const int warp_bricks = IsNarrow ? kRows * kNarrowBricks : window.bricks();
  BrickRecord* const bricks = dynamic_shared<BrickRecord>() + int64_t{block_warp()} * warp_bricks;
  Surroundings& own = of_warps[block_warp()];
  const int lane = warp_lane();
  const int64_t first_row = global_thread() / kWarpSize * kRows;
  const int rows = __popc(__ballot_sync(kWholeWarp, lane < kRows && first_row + lane < problem.rows.room));
  const int used = __popc(__ballot_sync(kWholeWarp, lane < rows && problem.rows.has(first_row + lane)));

  if (const int row = lane / 4, column = lane % 4; row < kRows) {
    const int32_t value = row < used ? __ldg(problem.queries + first_row * 4 + lane) : 0;
    const auto of_axis = [&](const int32_t (&values)[3]) {
      return column == 1 ? values[0] : column == 2 ? values[1] : values[2];
    };
    const int32_t step = of_axis(window.spacing.steps), lowest = column == 0 ? 0 : of_axis(window.lowest);
    const int place = column == 0 ? 0 : (place_in_brick(value, step) + place_in_brick(lowest, step)) % kBrickSide;
    own.origins[row][column] = int64_t{value} + lowest - int64_t{place} * step;
    reinterpret_cast<uint8_t*>(own.places + row)[(column + 3) % 4] = static_cast<uint8_t>(place);
  }
  __syncwarp();
  for (int first = 0; first < warp_bricks; first += kWarpSize) {
    if (!IsNarrow && first + lane >= warp_bricks) break;
    const int row = IsNarrow ? (first + lane) / kNarrowBricks : 0;
    BrickPoint brick{{own.origins[row][0]}, window.spacing};
    bool is_reached = row < used;
    unsigned rest = first + lane;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const unsigned side = IsNarrow ? kNarrowSide : window.sides[axis];
      const auto skipped = static_cast<int>(rest % side) * kBrickSide;
      rest /= side;
      is_reached = is_reached && skipped < own.places[row].along(axis) + window.widths[axis];
      brick.origin[axis + 1] = own.origins[row][axis + 1] + int64_t{skipped} * window.spacing.steps[axis];
    }
    bricks[first + lane] = is_reached ? index.find(brick) : BrickRecord::empty();
  }
  __syncwarp();

  int32_t* neighbors = problem.neighbors + first_row * problem.volume;
  uint32_t own_mask = 0;  // Of row `lane`.
#pragma unroll 1
  for (int first = 0; first < problem.volume; first += kWarpSize) {
    const int offset = first + problem.bits.offset_of(lane);
    const bool exists = offset < problem.volume;
    const auto shift = static_cast<uint32_t>(offsets[exists ? offset : 0]);
    int found[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Places places{own.places[row].bytes + shift}, at = places.brick();
      const BrickRecord brick =
          bricks[IsNarrow ? row * kNarrowBricks + at.flat(kNarrowSide)
                          : at.along(0) + window.sides[0] * (at.along(1) + window.sides[1] * at.along(2))];
      const bool is_present = exists && brick.has(places.cell());
      found[row] = is_present ? __ldg(index.lists + brick.position_of(places.cell())) : -1;
      const uint32_t mask = __ballot_sync(kWholeWarp, is_present);
      if (lane == row) own_mask |= mask;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (exists && row < rows) neighbors[row * problem.volume + offset] = found[row];
    }
  }
  if (lane < rows) sort.put(first_row + lane, lane < used, own_mask);
  pdl_wait();
}

}  // namespace

std::optional<BrickSearch> BrickSearch::plan(const SearchProblem& problem, Call& call) {
  if (problem.columns != 4 || problem.stride != nullptr || problem.volume <= kWarpSize / 2) return {};
  const int64_t lookups = problem.rows.room * problem.volume;
  if (lookups < greater(kMinLookups, kMinLookupsPerKey * problem.key_rows) && !kFewLookups.is_skipped()) return {};
  BrickWindow window{};
  std::vector<int64_t> places(problem.volume);
  for (int axis = 0; axis < 3; ++axis) {
    const auto along_axis = [&](int offset) { return problem.displacements[3 * offset + axis]; };
    int64_t step = 0, lowest = INT32_MAX;
    for (int offset = 0; offset < problem.volume; ++offset) {
      if (std::abs(along_axis(offset)) > INT32_MAX) return {};
      step = std::gcd(step, along_axis(offset));
      lowest = lesser(lowest, along_axis(offset));
    }
    step = greater<int64_t>(step, 1);
    for (int offset = 0; offset < problem.volume; ++offset) {
      // The lowest cell may be the last of its brick.
      const int64_t place = (along_axis(offset) - lowest) / step;
      if (place + kBrickSide - 1 > UINT8_MAX) return {};
      places[offset] |= place << 8 * axis;
      window.widths[axis] = greater(window.widths[axis], static_cast<int32_t>(place) + 1);
    }
    window.spacing.steps[axis] = static_cast<int32_t>(step);
    window.lowest[axis] = static_cast<int32_t>(lowest);
    window.sides[axis] = ceil_div(window.widths[axis] + kBrickSide - 1, kBrickSide);
  }
  if (!is_narrow(window) && !is_worth_a_warp_for_each_row(window, problem.volume)) return {};
  return BrickSearch{window, std::move(places), {problem, window.spacing, call}};
}

void BrickSearch::run(const SearchProblem& problem, const Parcel& parcel, const SortInput& sort, PdlChain& chain,
                      const Call& call) const {
  const bool narrow = is_narrow(window);
  const int rows = rows_per_warp(narrow), warp_bricks = narrow ? rows * kNarrowBricks : window.bricks();
  Grid grid = grid_for(ceil_div(problem.rows.room, rows) * kWarpSize, kThreads);
  grid.shared_bytes = sizeof(BrickRecord) * warp_bricks * (kThreads / kWarpSize);
  launch(call, narrow ? brick_search_kernel<true> : brick_search_kernel<false>, chain.next(grid), problem, parcel,
         builder.index(), window, sort);
}

}  // namespace fatops::detail::coordinates
