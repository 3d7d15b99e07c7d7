// A scan's maps take less time than their launches do, so there are few, and each overlaps the one before it.
#include <optional>

#include "coordinates/cell_filter.cuh"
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

struct AtomicExchange {
  static __host__ __device__ uint32_t compare_and_swap([[maybe_unused]] uint32_t* slot, uint32_t expected,
                                                       [[maybe_unused]] uint32_t entry) {
#ifdef __CUDA_ARCH__
    // Looking first spares duplicates from queueing on one address.
    const uint32_t found = *static_cast<volatile uint32_t*>(slot);
    return found == expected ? atomicCAS(slot, expected, entry) : found;
#else
    return expected;
#endif
  }
  static __host__ __device__ void keep_lower([[maybe_unused]] uint32_t* slot, [[maybe_unused]] uint32_t entry) {
#ifdef __CUDA_ARCH__
    atomicMin(slot, entry);
#endif
  }
};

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

constexpr int kSearchRounds = 4;  // They share the cost of unpacking.

// Where a search leaves its rows for the sort. A key is the search's number, and then the high bits of the row's rank.
struct SortInput {
  uint32_t* keys;
  int32_t* rows;
  uint32_t prefix;
  int dropped_bits;

  __device__ __forceinline__ void put(int64_t row, bool is_used, uint32_t mask) const {
    keys[row] = prefix | gray_rank(mask) >> dropped_bits;
    rows[row] = is_used ? static_cast<int32_t>(row) : -1;
  }
};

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

// The filters of a batch are filled side by side too.
__global__ void fill_filter_kernel(const CellFilter filter, const int32_t* keys, int64_t rows) {
  pdl_launch_dependents();
  if (global_thread() < rows) {
    const auto* key = reinterpret_cast<const uint32_t*>(keys) + 4 * global_thread();
    filter.add(make_uint4(key[0], key[1], key[2], key[3]));
  }
  pdl_wait();
}

constexpr int kFilteredRows = 8;  // Of a warp.

// The same search for 4 columns and no stride. A warp asks the filter about its rows, a lane for each offset, and lists
// the few cells that pass. Then all its lanes look those up.
__global__ void __launch_bounds__(kThreads)
    filtered_search_kernel(SearchProblem problem, const FATOPS_GRID_CONSTANT Parcel parcel, const CellFilter filter,
                           const SortInput sort) {
  struct Candidates {
    uint32_t masks[kFilteredRows];
    uint8_t list[kFilteredRows * kWarpSize];  // Each is a row and the lane that asked.
  };
  __shared__ Candidates of_warps[kThreads / kWarpSize];
  pdl_launch_dependents();
  problem.columns = 4;
  problem.stride = nullptr;
  problem.displacements = unpack(parcel);
  Candidates& own = of_warps[block_warp()];
  const int lane = warp_lane(), lane_offset = problem.bits.offset_of(lane);
  const int64_t first_row = global_thread() / kWarpSize * kFilteredRows;
  const int rows = __popc(__ballot_sync(kWholeWarp, lane < kFilteredRows && first_row + lane < problem.rows.room));
  const int used = __popc(__ballot_sync(kWholeWarp, lane < rows && problem.rows.has(first_row + lane)));
  const uint4* queries = reinterpret_cast<const uint4*>(problem.queries) + first_row;
  int32_t* neighbors = problem.neighbors + first_row * problem.volume;
  if (lane < kFilteredRows) own.masks[lane] = 0;
#pragma unroll 1
  for (int first = 0; first < problem.volume; first += kWarpSize) {
    const int offset = first + lane_offset;
    const bool exists = offset < problem.volume;
    const int64_t* shift = problem.displacements + (exists ? 3 * offset : 0);
    const auto x = static_cast<uint32_t>(shift[0]), y = static_cast<uint32_t>(shift[1]),
               z = static_cast<uint32_t>(shift[2]);
    bool passes[kFilteredRows];
#pragma unroll
    for (int row = 0; row < kFilteredRows; ++row) {
      const uint4 query = row < used ? __ldg(queries + row) : uint4{};
      passes[row] = filter.may_have(make_uint4(query.x, query.y + x, query.z + y, query.w + z));
    }
    int listed = 0;
#pragma unroll
    for (int row = 0; row < kFilteredRows; ++row) {
      const bool is_listed = exists && row < used && passes[row];
      const unsigned lanes = __ballot_sync(kWholeWarp, is_listed);
      if (is_listed) own.list[listed + __popc(lanes & lanes_before())] = static_cast<uint8_t>(row * kWarpSize + lane);
      if (!is_listed && exists && row < rows) neighbors[row * problem.volume + offset] = -1;
      listed += __popc(lanes);
    }
    __syncwarp();
#pragma unroll 1
    for (int index = lane; index < listed; index += kWarpSize) {
      const int row = own.list[index] / kWarpSize, bit = own.list[index] % kWarpSize;
      const int wanted = first + problem.bits.offset_of(bit), neighbor = problem.find(first_row + row, wanted);
      neighbors[row * problem.volume + wanted] = neighbor;
      if (neighbor >= 0) atomicOr(&own.masks[row], 1U << bit);
    }
    __syncwarp();
  }
  if (lane < rows) sort.put(first_row + lane, lane < used, own.masks[lane]);
  pdl_wait();
}

// On an H200, in us without / with a filter, which takes 2 to 7 more to fill: 57 / 43 for 41,000 rows and 125 offsets,
// 137 / 91 for 332,000 rows and 27 offsets, and 59 / 53 for 142,000.
constexpr int64_t kMinFilteredLookups = int64_t{1} << 21;

// The filters of a batch's searches, in one array. A search that is quicker without has none.
class CellFilters {
 public:
  CellFilters(const SearchBatch& batch, Call& call) : batch_(batch), filters_(batch.searches.size()) {
    for (size_t index = 0; index < filters_.size(); ++index) {
      const SearchProblem& problem = batch.searches[index];
      const int64_t lookups = problem.rows.room * problem.volume;
      if (problem.columns != 4 || problem.stride != nullptr || problem.volume <= kWarpSize / 2 ||
          lookups < greater(kMinFilteredLookups, 8 * problem.key_rows))
        continue;
      uint32_t steps = 1U << 31;
      for (int at = 0; at < 3 * problem.volume; ++at) steps |= static_cast<uint32_t>(problem.displacements[at]);
      filters_[index] = {nullptr, log2_ceil(coordinate_table_size(greater<int64_t>(problem.key_rows, 1))),
                         __builtin_ctz(steps)};
      word_count_ += int64_t{1} << filters_[index].word_bits;
    }
    uint32_t* next = words_ = call.scratch<uint32_t>(word_count_);
    for (CellFilter& filter : filters_) {
      if (filter.word_bits > 0) filter.words = std::exchange(next, next + (int64_t{1} << filter.word_bits));
    }
  }

  void fill(const Call& call) const {
    fill_bytes(call, words_, 0, word_count_ * int64_t{sizeof(uint32_t)});
    PdlChain chain;
    for (size_t index = 0; index < filters_.size(); ++index) {
      const SearchProblem& problem = batch_.searches[index];
      if (filters_[index].words == nullptr) continue;
      launch(call, fill_filter_kernel, chain.next(grid_for(problem.key_rows, kThreads)), filters_[index], problem.keys,
             problem.key_rows);
    }
  }

  const CellFilter& operator[](size_t index) const { return filters_[index]; }

 private:
  const SearchBatch& batch_;
  std::vector<CellFilter> filters_;
  uint32_t* words_ = nullptr;
  int64_t word_count_ = 0;
};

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

void search_cuda(const SearchBatch& batch, Call& call) {
  const size_t count = batch.searches.size();
  std::vector<HostTables> tables(count);
  int widest = 1;
  for (size_t index = 0; index < count; ++index) {
    const SearchProblem& problem = batch.searches[index];
    tables[index].add(problem.displacements, int64_t{problem.volume} * (problem.columns - 1));
    tables[index].add(problem.stride, problem.columns - 1);
    tables[index].reserve(call);
    widest = greater(widest, problem.volume);
  }
  const int prefix_bits = log2_ceil(static_cast<int64_t>(count)), rank_bits = lesser(widest, kWarpSize - prefix_bits);
  const PairSort by_mask(call, batch.rows, prefix_bits + rank_bits);
  const CellFilters filters(batch, call);
  if (!call.start("hash table")) return;
  filters.fill(call);
  PdlChain chain;
  SortInput sort{by_mask.keys(), batch.sorts ? by_mask.values() : batch.orders, 0, 0};
  for (size_t index = 0; index < count; ++index) {
    const SearchProblem& problem = batch.searches[index];
    const int lane_bits = lesser(log2_ceil(problem.volume), 5);
    sort.prefix = static_cast<uint32_t>(uint64_t{index} << rank_bits);
    sort.dropped_bits = greater(lesser(problem.volume, kWarpSize) - rank_bits, 0);
    const Parcel parcel = tables[index].send(call);
    if (parcel.uploaded != nullptr) chain = {};  // The search reads what the upload writes.
    if (filters[index].words != nullptr) {
      launch(call, filtered_search_kernel,
             chain.next(grid_for(ceil_div(problem.rows.room, kFilteredRows) * kWarpSize, kThreads)), problem, parcel,
             filters[index], sort);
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
