// Builds an index of bricks in three passes over a map's rows. Its layout differs from run to run, but no answer does.
#include "coordinates/brick_index.cuh"

#include "coordinates/atomic_exchange.cuh"
#include "core/cuda/block_sum.cuh"
#include "fatops/coordinates.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int kThreads = 256;

// Other rows write to the owner's record at once, so it must not change.
struct FirstStays : AtomicExchange {
  static FATOPS_INLINE void keep_lower(uint32_t* /*slot*/, uint32_t /*entry*/) {}
};

struct PlaceOfRow {
  BrickPoint brick;
  int cell;
};

__device__ __forceinline__ PlaceOfRow place_of_row(const BrickIndex& index, int64_t row) {
  const int32_t* key = index.keys + 4 * row;
  PlaceOfRow place{{{key[0]}, index.spacing}, 0};
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const int along_axis = place_in_brick(key[axis + 1], index.spacing.steps[axis]);
    place.brick.origin[axis + 1] = key[axis + 1] - int64_t{along_axis} * index.spacing.steps[axis];
    place.cell = place.cell * kBrickSide + along_axis;
  }
  return place;
}

__global__ void enter_bricks_kernel(const BrickIndex index, const HashTable of_map) {
  pdl_launch_dependents();
  const int64_t row = global_thread();
  if (row == 0) *index.listed = 0;
  // Padding looks like any other key, but the map's table does not lead to it.
  if (row < index.key_rows && of_map.find(Point{index.keys + 4 * row, 4}, index.keys, index.key_rows) == row) {
    const PlaceOfRow place = place_of_row(index, row);
    const uint32_t slot = index.owners.insert<FirstStays>(place.brick, index.keys, static_cast<uint32_t>(row));
    const uint32_t owner = index.owners.row_of(*static_cast<volatile uint32_t*>(index.owners.slots + slot));
    index.records[row].owner = static_cast<int32_t>(owner);
    atomicAnd(&index.records[owner].absent, ~(1ULL << place.cell));
  }
  pdl_wait();
}

__global__ void __launch_bounds__(kThreads) allot_lists_kernel(const BrickIndex index) {
  __shared__ BlockSum<kThreads> block_sum;
  __shared__ uint32_t block_start;
  pdl_wait();
  pdl_launch_dependents();
  const int64_t row = global_thread();
  const uint32_t cells = row < index.key_rows ? __popcll(~index.records[row].absent) : 0;
  const auto sums = block_sum.of(cells);
  if (block_thread() == 0) block_start = atomicAdd(index.listed, sums.total);
  __syncthreads();
  if (cells > 0) index.records[row].start = static_cast<int32_t>(block_start + sums.before);
}

__global__ void fill_lists_kernel(const BrickIndex index) {
  pdl_launch_dependents();
  const int64_t row = global_thread();
  const int cell = row < index.key_rows ? place_of_row(index, row).cell : 0;
  pdl_wait();
  const int owner = row < index.key_rows ? index.records[row].owner : -1;
  if (owner >= 0) index.lists[index.records[owner].position_of(cell)] = static_cast<int32_t>(row);
}

}  // namespace

BrickIndexBuilder::BrickIndexBuilder(const SearchProblem& search, CellSpacing spacing, Call& call)
    : index_{search.keys, search.key_rows, spacing, {}, nullptr, nullptr, nullptr}, of_map_(search.table) {
  const int64_t slots = coordinate_table_size(search.key_rows);
  filled_bytes_ = search.key_rows * int64_t{sizeof(BrickRecord)} + slots * int64_t{sizeof(uint32_t)};
  index_.records = static_cast<BrickRecord*>(call.scratch_bytes(filled_bytes_, 1));
  index_.owners = {reinterpret_cast<uint32_t*>(index_.records + search.key_rows), static_cast<uint32_t>(slots - 1)};
  index_.lists = call.scratch<int32_t>(search.key_rows);
  index_.listed = call.scratch<uint32_t>(1);
}

void BrickIndexBuilder::clear(const Call& call) const { fill_bytes(call, index_.records, 0xff, filled_bytes_); }

void BrickIndexBuilder::build(PdlChain& chain, const Call& call) const {
  const Grid grid = grid_for(index_.key_rows, kThreads);
  launch(call, enter_bricks_kernel, chain.next(grid), index_, of_map_);
  launch(call, allot_lists_kernel, chain.next(grid), index_);
  launch(call, fill_lists_kernel, chain.next(grid), index_);
}

}  // namespace fatops::detail::coordinates
