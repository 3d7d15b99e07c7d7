// A scan's maps take less time than their launches do, so there are few, and each overlaps the one before it.
#include <optional>

#include "coordinates/atomic_exchange.cuh"
#include "coordinates/host_tables.cuh"
#include "coordinates/problem.h"
#include "core/cuda/block_sum.cuh"
#include "core/cuda/sort.cuh"
#include "fatops/coordinates.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int kThreads = 256;
constexpr int kScanThreads = 1024;

// Replaces each row of `values` [blocks, length] with its exclusive prefix sums, and writes its total, up to `most`.
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(uint32_t* values, int64_t length, uint32_t* totals, uint32_t most) {
  __shared__ BlockSum<kScanThreads> block_sum;
  pdl_wait();
  pdl_launch_dependents();
  uint32_t* row = values + blockIdx.x * length;
  uint32_t carried = 0;
  for (int64_t first = 0; first < length; first += kScanThreads) {
    const int64_t index = first + block_thread();
    const auto sums = block_sum.of(index < length ? row[index] : 0);
    if (index < length) row[index] = carried + sums.before;
    carried += sums.total;
    __syncthreads();
  }
  if (block_thread() == 0) totals[blockIdx.x] = min(carried, most);
}

// Laid out as `CoordinateMap::count`.
struct Totals {
  uint32_t rows;
  uint32_t first_bad_point;
};

constexpr uint32_t kOutOfRange = kEmpty - 1;

struct BuildScratch {
  int32_t* points;
  uint32_t* slots;         // Each point's slot; kEmpty for a dropped point.
  uint32_t* firsts;        // Each point's first equal.
  uint8_t* ranks;          // The points before it in its block that are the first of their equals.
  uint32_t* block_starts;  // Each block's number of those, and after the scan its first row.
  Totals* totals;
};

struct BuildTables {
  int64_t cell, displacements, voxel_size, multiplier, bounds;
};

__device__ __forceinline__ void unpack_tables(BuildProblem& problem, const Parcel& parcel, const BuildTables& at) {
  const int64_t* tables = unpack(parcel);
  const auto table = [&](int64_t first) { return first < 0 ? nullptr : tables + first; };
  problem.cell = table(at.cell);
  problem.displacements = table(at.displacements);
  problem.voxel_size = reinterpret_cast<const double*>(table(at.voxel_size));
  problem.multiplier = table(at.multiplier);
  problem.bounds = table(at.bounds);
}

__global__ void batch_keys_kernel(BuildProblem problem, const FATOPS_GRID_CONSTANT Parcel parcel, const BuildTables at,
                                  uint32_t* keys, int32_t* rows) {
  unpack_tables(problem, parcel, at);
  const int64_t row = global_thread();
  if (row >= problem.source_rows.room) return;
  keys[row] = problem.batch_key(row);
  rows[row] = static_cast<int32_t>(row);
}

// Also empties the hash table.
__global__ void make_points_kernel(BuildProblem problem, const BuildScratch scratch,
                                   const FATOPS_GRID_CONSTANT Parcel parcel, const BuildTables at) {
  pdl_launch_dependents();
  unpack_tables(problem, parcel, at);
  const int64_t point = global_thread();
  for (int64_t slot = point; slot <= problem.table.last; slot += int64_t{gridDim.x} * kThreads)
    problem.table.slots[slot] = kEmpty;
  if (point == 0) scratch.totals->first_bad_point = kEmpty;
  if (point >= problem.points) return;
  const auto outcome = problem.make_point(problem.point_at(point), scratch.points + point * problem.columns);
  scratch.slots[point] = outcome == BuildProblem::Outcome::kept      ? 0
                         : outcome == BuildProblem::Outcome::dropped ? kEmpty
                                                                     : kOutOfRange;
}

__global__ void insert_kernel(const BuildProblem problem, const BuildScratch scratch) {
  pdl_wait();
  pdl_launch_dependents();
  const int64_t point = global_thread();
  if (point >= problem.points) return;
  const uint32_t state = scratch.slots[point];
  if (state == kOutOfRange) atomicMin(&scratch.totals->first_bad_point, problem.point_at(point));
  scratch.slots[point] =
      state == 0 ? problem.table.insert<AtomicExchange>(scratch.points, problem.columns, point) : kEmpty;
}

__global__ void __launch_bounds__(kThreads) mark_firsts_kernel(const BuildProblem problem, const BuildScratch scratch) {
  __shared__ BlockSum<kThreads> block_sum;
  pdl_wait();
  pdl_launch_dependents();
  const int64_t point = global_thread();
  const uint32_t slot = point < problem.points ? scratch.slots[point] : kEmpty;
  const uint32_t first = slot == kEmpty ? kEmpty : problem.table.row_of(problem.table.slots[slot]);
  const auto sums = block_sum.of(first == point ? 1 : 0);
  if (block_thread() == 0) scratch.block_starts[blockIdx.x] = sums.total;
  if (point >= problem.points) return;
  scratch.firsts[point] = first;
  scratch.ranks[point] = static_cast<uint8_t>(sums.before);
}

// Writes the rows and their padding, and turns the table's point numbers into row numbers.
__global__ void compact_kernel(const BuildProblem problem, const BuildScratch scratch) {
  pdl_wait();
  const int64_t point = global_thread();
  if (point >= problem.points) return;
  if (problem.count != nullptr && point >= scratch.totals->rows && point < problem.capacity) {
    for (int column = 0; column < problem.columns; ++column) problem.coordinates[point * problem.columns + column] = -1;
    if (problem.unique_index != nullptr) problem.unique_index[point] = -1;
  }
  const uint32_t first = scratch.firsts[point];
  const int64_t row = first == kEmpty ? -1 : int64_t{scratch.block_starts[first / kThreads]} + scratch.ranks[first];
  if (problem.inverse != nullptr) problem.inverse[problem.point_at(point)] = row;
  if (first != point) return;
  if (row != point) problem.table.slots[scratch.slots[point]] ^= first ^ static_cast<uint32_t>(row);
  if (row >= problem.capacity) return;
  if (problem.unique_index != nullptr) problem.unique_index[row] = problem.point_at(point);
  for (int column = 0; column < problem.columns; ++column) {
    problem.coordinates[row * problem.columns + column] = scratch.points[point * problem.columns + column];
  }
}

__global__ void locate_kernel(LocateProblem problem, const FATOPS_GRID_CONSTANT Parcel parcel) {
  problem.cell = unpack(parcel);
  if (global_thread() < problem.corners) problem.locate(global_thread());
}

constexpr int kChunkRows = 128;

// A block takes a chunk of rows under up to 32 offsets, and a warp an offset at a time. It counts their pairs into
// `positions` [offsets, chunks] and, run again after a prefix sum, writes them.
template <bool Write>
__global__ void __launch_bounds__(kThreads)
    pairs_kernel(const PairProblem problem, unsigned chunks, uint32_t* positions) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ int32_t neighbors[kChunkRows][kWarpSize + 1];
  const unsigned chunk = blockIdx.x % chunks;
  const auto first_offset = static_cast<int>(blockIdx.x / chunks * kWarpSize);
  const int64_t first_row = int64_t{chunk} * kChunkRows;
  if (!Write) pdl_launch_dependents();
#pragma unroll
  for (int round = 0; round < kChunkRows / kWarps; ++round) {
    const int row = round * kWarps + block_warp(), offset = first_offset + warp_lane();
    const bool exists = first_row + row < problem.rows && offset < problem.volume;
    neighbors[row][warp_lane()] = exists ? __ldg(problem.neighbors + (first_row + row) * problem.volume + offset) : -1;
  }
  __syncthreads();
  if (Write) pdl_wait();
  for (int column = block_warp(); column < min(problem.volume - first_offset, kWarpSize); column += kWarps) {
    uint32_t& start = positions[int64_t{first_offset + column} * chunks + chunk];
    uint32_t position = Write ? start : 0;
#pragma unroll
    for (int first = 0; first < kChunkRows; first += kWarpSize) {
      const int32_t neighbor = neighbors[first + warp_lane()][column];
      const unsigned lanes = __ballot_sync(kWholeWarp, neighbor >= 0);
      if (Write && neighbor >= 0) {
        problem.put(first_offset + column, position + __popc(lanes & lanes_before()), neighbor,
                    first_row + first + warp_lane());
      }
      position += __popc(lanes);
    }
    if (!Write && warp_lane() == 0) start = position;
  }
}

}  // namespace

BuildResult build_cuda(BuildProblem problem, Call& call) {
  const int axes = problem.columns - 1;
  HostTables tables;
  const BuildTables at{tables.add(problem.cell, axes),
                       tables.add(problem.displacements, int64_t{problem.copies} * axes),
                       tables.add(problem.voxel_size, axes), tables.add(problem.multiplier, axes),
                       tables.add(problem.bounds, problem.columns)};
  tables.reserve(call);
  const int64_t source_rows = problem.source_rows.room;
  std::optional<PairSort> by_batch;
  if (problem.by_batch) by_batch.emplace(call, source_rows, 32);
  auto* visits = problem.by_batch ? call.scratch<int32_t>(source_rows) : nullptr;
  const Grid grid = grid_for(greater<int64_t>(problem.points, 1), kThreads);
  const BuildScratch scratch{
      call.scratch<int32_t>(problem.points * problem.columns),
      call.scratch<uint32_t>(problem.points),
      call.scratch<uint32_t>(problem.points),
      call.scratch<uint8_t>(problem.points),
      call.scratch<uint32_t>(grid.blocks),
      problem.count != nullptr ? reinterpret_cast<Totals*>(problem.count) : call.scratch<Totals>(1)};
  if (!call.start("hash table")) return {};
  const Parcel parcel = tables.send(call);
  if (by_batch) {
    launch(call, batch_keys_kernel, grid_for(source_rows, kThreads), problem, parcel, at, by_batch->keys(),
           by_batch->values());
    by_batch->run(call, source_rows, visits);
    problem.visits = visits;
  }
  launch(call, make_points_kernel, grid, problem, scratch, parcel, at);
  launch(call, insert_kernel, grid.with_pdl(), problem, scratch);
  launch(call, mark_firsts_kernel, grid.with_pdl(), problem, scratch);
  launch(call, scan_kernel, Grid{1, kScanThreads}.with_pdl(), scratch.block_starts, grid.blocks, &scratch.totals->rows,
         kEmpty);
  launch(call, compact_kernel, grid.with_pdl(), problem, scratch);
  if (problem.count != nullptr) return {};
  Totals totals{};
  gpu_copy(&totals, scratch.totals, sizeof(totals), call.stream());
  return {totals.rows, totals.first_bad_point == kEmpty ? -1 : int64_t{totals.first_bad_point}};
}

void locate_cuda(const LocateProblem& problem, Call& call) {
  HostTables tables;
  tables.add(problem.cell, problem.columns - 1);
  tables.reserve(call);
  if (!call.start("hash table")) return;
  launch(call, locate_kernel, grid_for(problem.corners, kThreads), problem, tables.send(call));
}

void list_pairs_cuda(const PairProblem& problem, Call& call) {
  const auto chunks = static_cast<unsigned>(greater<int64_t>(ceil_div(problem.rows, kChunkRows), 1));
  auto* positions = call.scratch<uint32_t>(int64_t{problem.volume} * chunks);
  if (!call.start("lists")) return;
  const Grid grid{int64_t{chunks} * ceil_div(problem.volume, kWarpSize), kThreads};
  launch(call, pairs_kernel<false>, grid, problem, chunks, positions);
  launch(call, scan_kernel, Grid{problem.volume, kScanThreads}.with_pdl(), positions, chunks,
         reinterpret_cast<uint32_t*>(problem.counts), lesser(problem.capacity, kMaxPoints));
  launch(call, pairs_kernel<true>, grid.with_pdl(), problem, chunks, positions);
}

}  // namespace fatops::detail::coordinates
