// Ball query through the bitmaps of slabs.h, with a warp for each centre.
#include "core/cuda/marker.cuh"
#include "points/slabs.h"
#include "points/tuning.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::points>();

namespace points {
namespace {

constexpr int kLanePoints = 4 * Slabs::kWordBits;  // In one 16-byte load of a bitmap.

// A block for each tile, and a last one for the starts of the clouds.
__global__ void __launch_bounds__(Slabs::kTilePoints) build_kernel(const BallQuery problem, const Slabs slabs) {
  __shared__ uint32_t words[Slabs::kBitmaps][Slabs::kTileWords + 1];  // The spare word spreads them over the banks.
  pdl_launch_dependents();
  const int tile = static_cast<int>(blockIdx.x), index = tile * Slabs::kTilePoints + block_thread();
  if (tile == slabs.tiles()) {
    if (block_thread() < 2) slabs.find_starts(problem, block_thread());
    return;
  }
  const int word = block_thread() % Slabs::kTileWords, first_bitmap = block_thread() / Slabs::kTileWords;
  for (int bitmap = first_bitmap; bitmap < Slabs::kBitmaps; bitmap += kWarpSize) words[bitmap][word] = 0;
  __syncthreads();
  if (index < problem.points.total) {
    slabs.for_each_bitmap(problem.points.rows[index],
                          [&](int bitmap) { atomicOr(&words[bitmap][block_warp()], 1U << warp_lane()); });
  }
  __syncthreads();
  for (int bitmap = first_bitmap; bitmap < Slabs::kBitmaps; bitmap += kWarpSize) {
    slabs.bitmap(bitmap)[tile * Slabs::kTileWords + word] = words[bitmap][word];
  }
}

// The place of the set bit that has `skipped` set bits below it.
__device__ __forceinline__ int nth_set_bit(uint4 bits, int skipped) {
  int place = 0;
  const auto passes = [&](int count, int width) {
    if (skipped < count) return false;
    skipped -= count;
    place += width;
    return true;
  };
  if (passes(__popc(bits.x) + __popc(bits.y), 2 * Slabs::kWordBits)) bits.x = bits.z, bits.y = bits.w;
  uint32_t word = passes(__popc(bits.x), Slabs::kWordBits) ? bits.y : bits.x;
#pragma unroll
  for (int width = Slabs::kWordBits / 2; width > 0; width /= 2) {
    if (passes(__popc(word & ((1U << width) - 1)), width)) word >>= width;
  }
  return place;
}

// The set bits of a warp, numbered in order. However they cluster, the lanes can then test 32 at a time.
class Candidates {
 public:
  __device__ __forceinline__ explicit Candidates(uint4 bits) : bits_(bits) {
    const int own = __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    int through = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, through, step);
      if (warp_lane() >= step) through += earlier;
    }
    before_ = through - own;
    count_ = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
  }

  __device__ __forceinline__ int count() const { return count_; }

  // For the whole warp: the place of each lane's candidate `number` among the warp's bits.
  __device__ __forceinline__ int place(int number) const {
    int owner = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      if (__shfl_sync(kWholeWarp, before_, owner + step) <= number) owner += step;
    }
    const uint4 bits{__shfl_sync(kWholeWarp, bits_.x, owner), __shfl_sync(kWholeWarp, bits_.y, owner),
                     __shfl_sync(kWholeWarp, bits_.z, owner), __shfl_sync(kWholeWarp, bits_.w, owner)};
    return owner * kLanePoints + nth_set_bit(bits, number - __shfl_sync(kWholeWarp, before_, owner));
  }

 private:
  uint4 bits_;
  int before_;
  int count_;
};

__global__ void __launch_bounds__(kQueryThreads) query_kernel(const BallQuery problem, const Slabs slabs) {
  const auto centre_index = static_cast<int>(global_thread() / kWarpSize);
  const Point centre = problem.centres.rows[min(centre_index, problem.centres.total - 1)];
  const auto* x = reinterpret_cast<const uint4*>(slabs.bitmap_at(0, centre.x));
  const auto* y = reinterpret_cast<const uint4*>(slabs.bitmap_at(1, centre.y));
  const auto* z = reinterpret_cast<const uint4*>(slabs.bitmap_at(2, centre.z));
  pdl_wait();
  if (centre_index >= problem.centres.total) return;
  const Slabs::Range cloud = slabs.cloud_of(problem, centre_index);
  const float limit = problem.radius * problem.radius;
  int32_t* row = problem.output + int64_t{centre_index} * problem.neighbors;

  int found = 0, filler = -1;
  for (int first = cloud.begin / kLanePoints * kLanePoints; first < cloud.end && found < problem.neighbors;
       first += kWarpSize * kLanePoints) {
    const int at = first / kLanePoints + warp_lane();
    uint4 bits{};
    if (at * kLanePoints < cloud.end) {
      const uint4 a = x[at], b = y[at], c = z[at];
      bits = {a.x & b.x & c.x, a.y & b.y & c.y, a.z & b.z & c.z, a.w & b.w & c.w};
    }
    if (__all_sync(kWholeWarp, (bits.x | bits.y | bits.z | bits.w) == 0)) continue;
    const Candidates candidates(bits);
    for (int tested = 0; tested < candidates.count() && found < problem.neighbors; tested += kWarpSize) {
      const int number = tested + warp_lane(), index = first + candidates.place(number);
      const bool is_hit = number < candidates.count() && within(index - cloud.begin, cloud.end - cloud.begin) &&
                          squared_distance(problem.points.rows[index], centre) < limit;
      const unsigned hits = __ballot_sync(kWholeWarp, is_hit);
      const int slot = found + __popc(hits & lanes_before());
      if (is_hit && slot < problem.neighbors) row[slot] = index - cloud.begin;
      if (found == 0 && hits != 0) {
        filler = __shfl_sync(kWholeWarp, index - cloud.begin, __ffs(static_cast<int>(hits)) - 1);
      }
      found += __popc(hits);
    }
  }
  FATOPS_KEEP_LOOP
  for (int slot = found + warp_lane(); slot < problem.neighbors; slot += kWarpSize) row[slot] = filler;
}

}  // namespace

void query_cuda(const BallQuery& problem, Call& call) {
  const Slabs slabs(problem, call);
  if (!call.start("slabs")) return;
  launch(call, build_kernel, {slabs.tiles() + 1, Slabs::kTilePoints}, problem, slabs);
  launch(call, query_kernel, grid_for(int64_t{problem.centres.total} * kWarpSize, kQueryThreads).with_pdl(), problem,
         slabs);
}

}  // namespace points
}  // namespace fatops::detail
