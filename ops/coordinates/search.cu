// Finds each row's neighbours in a map's hash table, and sorts the rows by which neighbours they have.
#include <utility>
#include <vector>

#include "coordinates/cell_filter.cuh"
#include "coordinates/host_tables.cuh"
#include "coordinates/problem.h"
#include "core/cuda/sort.cuh"
#include "core/variants.h"
#include "fatops/coordinates.h"

namespace fatops::detail::coordinates {
namespace {

constexpr int kThreads = 256;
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
const Variant kFewLookups{"few_lookups"};  // Those that are too few to be worth a filter.

// The filters of a batch's searches, in one array. A search that is quicker without has none.
class CellFilters {
 public:
  CellFilters(const SearchBatch& batch, Call& call) : batch_(batch), filters_(batch.searches.size()) {
    for (size_t index = 0; index < filters_.size(); ++index) {
      const SearchProblem& problem = batch.searches[index];
      const int64_t lookups = problem.rows.room * problem.volume;
      if (problem.columns != 4 || problem.stride != nullptr || problem.volume <= kWarpSize / 2) continue;
      if (lookups < greater(kMinFilteredLookups, 8 * problem.key_rows) && !kFewLookups.is_skipped()) continue;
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

}  // namespace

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

}  // namespace fatops::detail::coordinates
