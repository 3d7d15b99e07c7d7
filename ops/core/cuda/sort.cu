// Long arrays go to CUB. Short ones are bound by its dozen launches, so they have a radix sort with one launch for each
// digit: a pass counts the next pass's digits as it scatters, and a block adds up the counts of all blocks itself.
#include "core/cuda/sort.cuh"

#include <cub/device/device_radix_sort.cuh>

#include "core/checks.h"
#include "core/cuda/block_sum.cuh"

namespace fatops::detail {
namespace {

namespace cub = CUB_NS_QUALIFIER;

// The tuned values. They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. There a
// room's kernel map for training went from 350 to 185 us, with this sort and with programmatic dependent launch
// together. No measurement of the sort alone, or of other values, was recorded.
constexpr int kDigitBits = 9;    // Three passes sort the 27 bits of a 3 x 3 x 3 kernel's mask.
constexpr int kPerThread = 8;    // Items.
constexpr int kMostTiles = 128;  // Every block reads the tallies of all, so the work grows with their square.

constexpr int kDigits = 1 << kDigitBits;  // Also a block's threads.
constexpr int kWarps = kDigits / kWarpSize;
constexpr int kTile = kDigits * kPerThread;
constexpr int64_t kLongestShort = int64_t{kMostTiles} * kTile;

int passes_for(int key_bits) { return greater(ceil_div(key_bits, kDigitBits), 1); }

struct Pairs {
  uint32_t* keys;
  int32_t* values;
};

struct Pass {
  int count;
  int key_bits;
  int shift;
  uint32_t* tallies;  // [tiles, kDigits] for this pass, and then the same for each later one.

  __device__ __forceinline__ int digit(uint32_t key, int passes_on = 0) const {
    const int first = shift + passes_on * kDigitBits;
    return static_cast<int>(key >> first & ((1U << min(key_bits - first, kDigitBits)) - 1));
  }
  __device__ __forceinline__ bool is_last() const { return shift + kDigitBits >= key_bits; }
};

// Where a thread's item lies. A warp's are consecutive, so that its rounds keep their order.
__device__ __forceinline__ int item_of(int round) {
  return static_cast<int>(blockIdx.x) * kTile + (block_warp() * kPerThread + round) * kWarpSize + warp_lane();
}

// Counts the first pass's digits, and clears the tallies of the others.
__global__ void __launch_bounds__(kDigits) tally_kernel(const Pass pass, const uint32_t* keys, int passes) {
  __shared__ uint32_t tally[kDigits];
  tally[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
#pragma unroll
  for (int round = 0; round < kPerThread; ++round) {
    if (item_of(round) < pass.count) atomicAdd(&tally[pass.digit(__ldcg(keys + item_of(round)))], 1);
  }
  __syncthreads();
  for (int index = 0; index < passes; ++index)
    pass.tallies[(index * gridDim.x + blockIdx.x) * kDigits + threadIdx.x] = index == 0 ? tally[threadIdx.x] : 0;
}

// What __match_any_sync gives from sm_70, among the lanes whose item exists.
__device__ __forceinline__ unsigned lanes_with_same(int digit, bool exists) {
  unsigned lanes = __ballot_sync(kWholeWarp, exists);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool is_set = (digit >> bit & 1) != 0;
    const unsigned set = __ballot_sync(kWholeWarp, is_set);
    lanes &= is_set ? set : ~set;
  }
  return lanes;
}

__global__ void __launch_bounds__(kDigits) scatter_kernel(const Pass pass, const Pairs from, const Pairs to) {
  __shared__ uint16_t of_warp[kWarps][kDigits];  // Its items with each digit, and then those of the warps before it.
  __shared__ uint32_t starts[kDigits];
  __shared__ BlockSum<kDigits> block_sum;
#pragma unroll
  for (auto& counts : of_warp) counts[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  uint32_t keys[kPerThread];
  int32_t values[kPerThread];
#pragma unroll
  for (int round = 0; round < kPerThread; ++round) {
    keys[round] = __ldcg(from.keys + min(item_of(round), pass.count - 1));
    values[round] = __ldcg(from.values + min(item_of(round), pass.count - 1));
  }
  uint32_t in_all_tiles = 0, in_earlier_tiles = 0;
#pragma unroll 16
  for (unsigned tile = 0; tile < gridDim.x; ++tile) {
    const uint32_t tally = __ldcg(pass.tallies + (tile * kDigits + threadIdx.x));
    in_all_tiles += tally;
    in_earlier_tiles += tile < blockIdx.x ? tally : 0;
  }

  unsigned peers[kPerThread];
  int ranks[kPerThread];
#pragma unroll
  for (int round = 0; round < kPerThread; ++round) {
    uint16_t& counted = of_warp[block_warp()][pass.digit(keys[round])];
    peers[round] = lanes_with_same(pass.digit(keys[round]), item_of(round) < pass.count);
    ranks[round] = counted + __popc(peers[round] & lanes_before());
    __syncwarp();
    // The last of the peers leaves their count for the next round.
    if (peers[round] >> warp_lane() == 1) counted = static_cast<uint16_t>(ranks[round] + 1);
    __syncwarp();
  }
  starts[threadIdx.x] = block_sum.of(in_all_tiles).before + in_earlier_tiles;
  __syncthreads();
  int before = 0;
#pragma unroll
  for (auto& counts : of_warp) {
    const int own = counts[threadIdx.x];
    counts[threadIdx.x] = static_cast<uint16_t>(before);
    before += own;
  }
  __syncthreads();

#pragma unroll
  for (int round = 0; round < kPerThread; ++round) {
    const bool exists = item_of(round) < pass.count;
    const int digit = pass.digit(keys[round]);
    const uint32_t position = starts[digit] + of_warp[block_warp()][digit] + ranks[round];
    if (exists) {
      to.keys[position] = keys[round];
      to.values[position] = values[round];
    }
    if (pass.is_last()) continue;
    // Many keys may be equal, so the first of a digit's lanes adds for all those that count in the same place.
    const uint32_t tally = (gridDim.x + position / kTile) * kDigits + pass.digit(keys[round], 1);
    const int first = __ffs(static_cast<int>(peers[round])) - 1;
    const bool follows = __shfl_sync(kWholeWarp, tally, first) == tally;
    const unsigned followers = __ballot_sync(kWholeWarp, follows) & peers[round];
    if (exists && (!follows || warp_lane() == first)) atomicAdd(pass.tallies + tally, follows ? __popc(followers) : 1);
  }
}

int checked_count(int64_t count) {
  expect_in_range("the number of items to sort", count, 0, INT32_MAX);
  return static_cast<int>(count);
}

}  // namespace

PairSort::PairSort(Call& call, int64_t count, int key_bits)
    : key_bits_(key_bits),
      is_short_(count <= kLongestShort),
      keys_(call.scratch<uint32_t>(count)),
      sorted_keys_(call.scratch<uint32_t>(count)),
      values_(call.scratch<int32_t>(count)) {
  if (is_short_) {
    storage_bytes_ = (passes_for(key_bits) * ceil_div(count, kTile) * kDigits + 2 * count) * sizeof(uint32_t);
  } else {
    check_cuda(cub::DeviceRadixSort::SortPairs(nullptr, storage_bytes_, keys_, sorted_keys_, values_, values_,
                                               checked_count(count), 0, key_bits_),
               "sizing a sort");
  }
  storage_ = call.scratch<char>(static_cast<int64_t>(storage_bytes_));
}

void PairSort::run(const Call& call, int64_t count, int32_t* sorted_values) const {
  if (is_short_) return run_in_few_launches(call, static_cast<int>(count), sorted_values);
  size_t bytes = storage_bytes_;
  check_cuda(cub::DeviceRadixSort::SortPairs(storage_, bytes, keys_, sorted_keys_, values_, sorted_values,
                                             checked_count(count), 0, key_bits_, stream_of(call)),
             "sorting");
}

void PairSort::run_in_few_launches(const Call& call, int count, int32_t* sorted_values) const {
  const int passes = passes_for(key_bits_);
  const Grid grid = Grid{ceil_div(count, kTile), kDigits}.with_pdl();
  auto* words = static_cast<uint32_t*>(storage_);
  Pairs from{keys_, values_}, spare{words, static_cast<int32_t*>(storage_) + count};
  Pass pass{count, key_bits_, 0, words + ptrdiff_t{2} * count};
  launch(call, tally_kernel, grid, pass, keys_, passes);
  for (int index = 0; index < passes; ++index) {
    launch(call, scatter_kernel, grid, pass, from, index + 1 < passes ? spare : Pairs{sorted_keys_, sorted_values});
    std::swap(from, spare);
    pass.shift += kDigitBits;
    pass.tallies += grid.blocks * kDigits;
  }
}

}  // namespace fatops::detail
