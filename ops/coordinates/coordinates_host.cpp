#include <algorithm>

#include "coordinates/problem.h"
#include "core/threads.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int64_t kRowsPerTask = 2048;

struct PlainExchange {
  static uint32_t compare_and_swap(uint32_t* slot, uint32_t expected, uint32_t entry) {
    const uint32_t found = *slot;
    if (found == expected) *slot = entry;
    return found;
  }
  static void keep_lower(uint32_t* slot, uint32_t entry) { *slot = std::min(*slot, entry); }
};

}  // namespace

// One thread, because the order of first occurrence then comes for free: each point is tried as the next row.
BuildResult build_on_host(const BuildProblem& problem, Call& call) {
  BuildResult result;
  if (!call.start("hash table")) return result;
  const HashTable& table = problem.table;
  std::fill_n(table.slots, size_t{table.last} + 1, kEmpty);
  for (int64_t point = 0; point < problem.points; ++point) {
    const auto outcome = problem.make_point(point, problem.coordinates + result.rows * problem.columns);
    if (outcome == BuildProblem::Outcome::out_of_range) return {0, point};
    int64_t row = -1;
    if (outcome == BuildProblem::Outcome::kept) {
      row = table.row_of(table.slots[table.insert<PlainExchange>(problem.coordinates, problem.columns, result.rows)]);
    }
    if (problem.inverse != nullptr) problem.inverse[point] = row;
    if (row != result.rows) continue;
    if (problem.unique_index != nullptr) problem.unique_index[row] = point;
    ++result.rows;
  }
  return result;
}

void search_on_host(const SearchProblem& problem, Call& call) {
  auto* ranked = call.scratch<uint64_t>(problem.rows);
  if (!call.start("hash table")) return;
  uint32_t bit_of[32] = {};
  for (int bit = 0; bit < 32; ++bit) bit_of[problem.bits.offset_of(bit)] = 1U << bit;
  parallel_ranges(call.threads(), problem.rows, kRowsPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      uint32_t mask = 0;
      for (int offset = 0; offset < problem.volume; ++offset) {
        const int neighbor = problem.find(row, offset);
        problem.neighbors[row * problem.volume + offset] = neighbor;
        if (neighbor >= 0) mask |= bit_of[offset % 32];
      }
      ranked[row] = uint64_t{gray_rank(mask)} << 32 | static_cast<uint64_t>(row);
    }
  });
  std::sort(ranked, ranked + problem.rows);
  std::transform(ranked, ranked + problem.rows, problem.order,
                 [](uint64_t entry) { return static_cast<int32_t>(entry); });
}

void locate_on_host(const LocateProblem& problem, Call& call) {
  if (!call.start("hash table")) return;
  parallel_ranges(call.threads(), problem.corners, 8 * kRowsPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) problem.locate(index);
  });
}

void list_pairs_on_host(const PairProblem& problem, Call& call) {
  if (!call.start("lists")) return;
  const int64_t offsets_per_task = ceil_div(problem.volume, problem.rows > kRowsPerTask ? call.threads() : 1);
  parallel_ranges(call.threads(), problem.volume, offsets_per_task, [&](int64_t begin, int64_t end, int) {
    for (auto offset = static_cast<int>(begin); offset < end; ++offset) {
      int64_t count = 0;
      for (int64_t row = 0; row < problem.rows; ++row) {
        const int32_t neighbor = problem.neighbors[row * problem.volume + offset];
        if (neighbor >= 0) problem.put(offset, count++, neighbor, row);
      }
      problem.counts[offset] = static_cast<int32_t>(std::min(count, problem.capacity));
    }
  });
}

}  // namespace fatops::detail::coordinates
