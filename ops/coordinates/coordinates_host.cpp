#include <algorithm>
#include <numeric>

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

// One thread, because the order of first occurrence then comes for free: each point is tried as the next row of `rows`.
BuildResult insert_points(const BuildProblem& problem, int32_t* rows) {
  BuildResult result;
  const HashTable& table = problem.table;
  std::fill_n(table.slots, size_t{table.last} + 1, kEmpty);
  for (int64_t position = 0; position < problem.points; ++position) {
    const int64_t point = problem.point_at(position);
    const auto outcome = problem.make_point(point, rows + result.rows * problem.columns);
    if (outcome == BuildProblem::Outcome::out_of_range &&
        (result.first_bad_point < 0 || point < result.first_bad_point))
      result.first_bad_point = point;
    int64_t row = -1;
    if (outcome == BuildProblem::Outcome::kept) {
      row = table.row_of(table.slots[table.insert<PlainExchange>(rows, problem.columns, result.rows)]);
    }
    if (problem.inverse != nullptr) problem.inverse[point] = row;
    if (row != result.rows) continue;
    if (problem.unique_index != nullptr && row < problem.capacity) problem.unique_index[row] = point;
    ++result.rows;
  }
  return result;
}

void search(const SearchProblem& problem, int threads, uint64_t* ranked, int32_t* order) {
  uint32_t bit_of[32] = {};
  for (int bit = 0; bit < 32; ++bit) bit_of[problem.bits.offset_of(bit)] = 1U << bit;
  parallel_ranges(threads, problem.rows.room, kRowsPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const bool is_used = problem.rows.has(row);
      uint32_t mask = 0;
      for (int offset = 0; offset < problem.volume; ++offset) {
        const int neighbor = is_used ? problem.find(row, offset) : -1;
        problem.neighbors[row * problem.volume + offset] = neighbor;
        if (neighbor >= 0) mask |= bit_of[offset % 32];
      }
      ranked[row] = uint64_t{gray_rank(mask)} << 32 | static_cast<uint32_t>(is_used ? row : -1);
    }
  });
  std::sort(ranked, ranked + problem.rows.room);
  std::transform(ranked, ranked + problem.rows.room, order, [](uint64_t entry) { return static_cast<int32_t>(entry); });
}

}  // namespace

BuildResult build_on_host(BuildProblem problem, Call& call) {
  const int64_t source_rows = problem.source_rows.room;
  auto* visits = call.scratch<int32_t>(problem.by_batch ? source_rows : 0);
  const bool may_overflow = problem.capacity < problem.points;
  auto* rows = may_overflow ? call.scratch<int32_t>(problem.points * problem.columns) : problem.coordinates;
  if (!call.start("hash table")) return {};
  if (problem.by_batch) {
    const auto precedes = [&](int32_t a, int32_t b) { return problem.batch_key(a) < problem.batch_key(b); };
    std::iota(visits, visits + source_rows, 0);
    if (!std::is_sorted(visits, visits + source_rows, precedes))
      std::stable_sort(visits, visits + source_rows, precedes);
    problem.visits = visits;
  }
  const BuildResult result = insert_points(problem, rows);
  if (problem.count == nullptr) return result;
  const int64_t kept = std::min(result.rows, problem.capacity);
  if (may_overflow) std::copy_n(rows, kept * problem.columns, problem.coordinates);
  std::fill_n(problem.coordinates + kept * problem.columns, (problem.capacity - kept) * problem.columns, -1);
  if (problem.unique_index != nullptr) std::fill_n(problem.unique_index + kept, problem.capacity - kept, -1);
  problem.count[0] = static_cast<int32_t>(result.rows);
  problem.count[1] = static_cast<int32_t>(result.first_bad_point);
  return {};
}

void search_on_host(const SearchBatch& batch, Call& call) {
  int64_t longest = 0;
  for (const SearchProblem& problem : batch.searches) longest = std::max(longest, problem.rows.room);
  auto* ranked = call.scratch<uint64_t>(longest);
  if (!call.start("hash table")) return;
  int32_t* order = batch.orders;
  for (const SearchProblem& problem : batch.searches) {
    search(problem, call.threads(), ranked, order);
    order += problem.rows.room;
  }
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
