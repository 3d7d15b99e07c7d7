// Finds each row's neighbours in a map's hash table, and sorts the rows by which neighbours they have.
#include <optional>
#include <vector>

#include "coordinates/brick_search.cuh"
#include "coordinates/host_tables.cuh"
#include "coordinates/problem.h"
#include "coordinates/sort_input.cuh"
#include "core/cuda/sort.cuh"
#include "fatops/coordinates.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int kThreads = 256;
constexpr int kSearchRounds = 4;  // They share the cost of unpacking.

// A group of lanes takes a row and a lane an offset, so the row's entries are one coalesced store and its mask one
// vote. `Columns` is 0 where it is not known at compile time, or there is a stride. The searches of a batch do not
// depend on each other, so they run side by side and wait only at their ends.
template <int Columns>
__global__ void search_kernel(SearchProblem problem, const FATOPS_GRID_CONSTANT Parcel parcel, int lane_bits,
                              const SortInput sort) {
  pdl_launch_dependents();
  if constexpr (Columns > 0) problem.columns = Columns;
  problem.displacements = unpack(parcel);
  const bool has_stride = Columns == 0 && problem.stride != nullptr;
  problem.stride = has_stride ? problem.displacements + int64_t{problem.volume} * (problem.columns - 1) : nullptr;
  const int lanes = 1 << lane_bits;
  const int lane = warp_lane() & (lanes - 1), first_offset = problem.bits.offset_of(lane);
#pragma unroll 1
  for (int round = 0; round < kSearchRounds; ++round) {
    const int64_t row = ((int64_t{blockIdx.x} * kSearchRounds + round) * kThreads + block_thread()) >> lane_bits;
    const bool exists = row < problem.rows.room, is_used = problem.rows.has(row);
    bool found = false;
    for (int offset = first_offset; exists && offset < problem.volume; offset += lanes) {
      const int neighbor = is_used ? problem.find(row, offset) : -1;
      problem.neighbors[row * problem.volume + offset] = neighbor;
      found = found || neighbor >= 0;
    }
    const uint32_t mask = __ballot_sync(kWholeWarp, found) >> (warp_lane() - lane) & kWholeWarp >> (kWarpSize - lanes);
    if (exists && lane == 0) sort.put(row, is_used, mask);
  }
  pdl_wait();
}

}  // namespace

void search_cuda(const SearchBatch& batch, Call& call) {
  const size_t count = batch.searches.size();
  std::vector<HostTables> tables(count);
  std::vector<std::optional<BrickSearch>> by_bricks(count);
  int widest = 1;
  for (size_t index = 0; index < count; ++index) {
    const SearchProblem& problem = batch.searches[index];
    by_bricks[index] = BrickSearch::plan(problem, call);
    if (const auto& bricks = by_bricks[index]) {
      tables[index].add(bricks->places.data(), problem.volume);
    } else {
      tables[index].add(problem.displacements, int64_t{problem.volume} * (problem.columns - 1));
      tables[index].add(problem.stride, problem.columns - 1);
    }
    tables[index].reserve(call);
    widest = greater(widest, problem.volume);
  }
  const int prefix_bits = log2_ceil(static_cast<int64_t>(count)), rank_bits = lesser(widest, kWarpSize - prefix_bits);
  const PairSort by_mask(call, batch.rows, prefix_bits + rank_bits);
  if (!call.start("hash table")) return;
  for (const auto& bricks : by_bricks) {
    if (bricks) bricks->builder.clear(call);
  }
  PdlChain building;
  for (const auto& bricks : by_bricks) {
    if (bricks) bricks->builder.build(building, call);
  }
  PdlChain chain;
  SortInput sort{by_mask.keys(), batch.sorts ? by_mask.values() : batch.orders, 0, 0};
  for (size_t index = 0; index < count; ++index) {
    const SearchProblem& problem = batch.searches[index];
    const int lane_bits = lesser(log2_ceil(problem.volume), 5);
    sort.prefix = static_cast<uint32_t>(uint64_t{index} << rank_bits);
    sort.dropped_bits = greater(lesser(problem.volume, kWarpSize) - rank_bits, 0);
    const Parcel parcel = tables[index].send(call);
    if (parcel.uploaded != nullptr) chain = {};  // The search reads what the upload writes.
    if (const auto& bricks = by_bricks[index]) {
      bricks->run(problem, parcel, sort, chain, call);
    } else {
      launch(call, problem.columns == 4 && problem.stride == nullptr ? search_kernel<4> : search_kernel<0>,
             chain.next(grid_for(ceil_div(problem.rows.room << lane_bits, kSearchRounds), kThreads)), problem, parcel,
             lane_bits, sort);
    }
    sort.keys += problem.rows.room;
    sort.rows += problem.rows.room;
  }
  if (batch.sorts) by_mask.run(call, batch.rows, batch.orders);
}

}  // namespace fatops::detail::coordinates
