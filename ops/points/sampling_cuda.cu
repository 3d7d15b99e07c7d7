// Furthest point sampling. Each pick depends on the last, so every kernel here is built round the latency of one.
//
//   resident  One block holds a small cloud in registers.
//   sweeps    A launch applies one pick to every point, across the whole GPU.
//   buckets   After a few sweeps, one block visits only the buckets of buckets.h that a pick can change.
#include "core/cuda/sort.cuh"
#include "points/buckets.h"
#include "points/furthest.cuh"
#include "points/plan.h"
#include "points/tuning.h"

namespace fatops::detail::points {
namespace {

constexpr int kThreads = 256;
constexpr int kKeysPerThread = 8;

// A thread's share of a cloud. Beyond the cloud's end, it has copies of the last point.
struct OwnPoints {
  int indices[kPointsPerThread];
  Point points[kPointsPerThread];
  float distances[kPointsPerThread];

  __device__ __forceinline__ OwnPoints(const Sampling& problem, int item, int first) {
#pragma unroll
    for (int own = 0; own < kPointsPerThread; ++own) {
      indices[own] = min(first + own * block_size() + block_thread(), problem.count - 1);
      points[own] = problem.cloud(item)[indices[own]];
      distances[own] = first_distance(points[own]);
    }
  }

  __device__ __forceinline__ Furthest apply(const Point& pick) {
    Furthest furthest{};
#pragma unroll
    for (int own = 0; own < kPointsPerThread; ++own) {
      distances[own] = fminf(distances[own], squared_distance(points[own], pick));
      furthest.consider(points[own], distances[own], tie_break(indices[own]));
    }
    return furthest;
  }
};

__global__ void __launch_bounds__(kMostResidentThreads) resident_kernel(const Sampling problem) {
  __shared__ BlockFurthest block;
  const auto item = static_cast<int>(blockIdx.x);
  OwnPoints own(problem, item, 0);
  Furthest last{tie_break(0), problem.cloud(item)[0]};
  FATOPS_KEEP_LOOP
  for (int pick = 0; pick < problem.picks; ++pick) {
    if (threadIdx.x == 0) problem.picks_of(item)[pick] = index_of(last.key);
    const Furthest furthest = own.apply(last.point);
    last = block.of(furthest, furthest.leads_warp(), pick);
  }
}

struct Sweeps {
  float* distances;  // [batch, count].
  Key* furthest;     // [sweep, batch], zeroed.
  unsigned tiles;    // Of a cloud.
};

// Writes and applies the pick that the sweep before it found.
__global__ void __launch_bounds__(kSweepThreads) sweep_kernel(const Sampling problem, const Sweeps sweeps, int pick) {
  __shared__ BlockFurthest block;
  const auto item = static_cast<int>(blockIdx.x / sweeps.tiles), tile = static_cast<int>(blockIdx.x % sweeps.tiles);
  OwnPoints own(problem, item, tile * kSweepThreads * kPointsPerThread);
  float* distances = sweeps.distances + int64_t{item} * problem.count;
  Key* found = sweeps.furthest + int64_t{pick} * problem.batch + item;
  pdl_launch_dependents();
  pdl_wait();
  int index = 0;
  if (pick > 0) {
    index = index_of(__ldcg(found - problem.batch));
#pragma unroll
    for (int at = 0; at < kPointsPerThread; ++at) own.distances[at] = __ldcg(distances + own.indices[at]);
  }
  const Furthest furthest = own.apply(problem.cloud(item)[index]);
#pragma unroll
  for (int at = 0; at < kPointsPerThread; ++at) distances[own.indices[at]] = own.distances[at];
  const Key top = block.of(furthest, furthest.leads_warp(), 0).key;
  if (threadIdx.x != 0) return;
  atomicMax(found, top);
  if (tile == 0) problem.picks_of(item)[pick] = index;
}

__device__ __forceinline__ Extent warp_extent(Extent extent) {
  FATOPS_KEEP_LOOP
  for (int step = 1; step < kWarpSize; step *= 2) {
    const auto other = [step](const Point& own) {
      return Point{__shfl_xor_sync(kWholeWarp, own.x, step), __shfl_xor_sync(kWholeWarp, own.y, step),
                   __shfl_xor_sync(kWholeWarp, own.z, step)};
    };
    extent.add(Extent{other(extent.low), other(extent.high)});
  }
  return extent;
}

// A key is the cloud's number above the first `curve_bits` of the point's place on the curve.
__global__ void __launch_bounds__(kThreads)
    key_kernel(const Sampling problem, unsigned tiles, int curve_bits, uint32_t* keys, int32_t* indices) {
  const auto item = static_cast<int>(blockIdx.x / tiles);
  const Point* cloud = problem.cloud(item);
  Extent sampled = Extent::empty();
#pragma unroll
  for (int first = 0; first < MortonCurve::kSamples; first += kWarpSize) {
    sampled.add(cloud[MortonCurve::sample_index(first + warp_lane(), problem.count)]);
  }
  const MortonCurve curve(warp_extent(sampled));
  pdl_launch_dependents();
  const int first = static_cast<int>(blockIdx.x % tiles) * kThreads * kKeysPerThread + block_thread();
#pragma unroll 4
  for (int index = first; index < min(first + kThreads * kKeysPerThread, problem.count); index += kThreads) {
    const int at = item * problem.count + index;
    keys[at] = static_cast<uint32_t>(item) << curve_bits | curve.key(cloud[index]) >> (MortonCurve::kBits - curve_bits);
    indices[at] = index;
  }
  pdl_wait();
}

struct Bucket {
  Extent extent;
  Furthest furthest;
};

// Every cloud in its sorted order. The last bucket is filled up with copies of the last point.
struct SortedClouds {
  float4* points;  // With the bits of `tie_break` in w.
  float* distances;
  Bucket* buckets;
  int bucket_count;  // Of a cloud.
  int bucket_size;   // A multiple of 32.
};

// A warp for each bucket.
__global__ void __launch_bounds__(kThreads)
    fill_kernel(const Sampling problem, const float* distances, const int32_t* order, const SortedClouds sorted) {
  pdl_wait();
  pdl_launch_dependents();
  const auto bucket = static_cast<int>(global_thread() / kWarpSize), item = bucket / sorted.bucket_count;
  if (item >= problem.batch) return;
  const int start = item * problem.count, first = bucket % sorted.bucket_count * sorted.bucket_size;
  Extent extent = Extent::empty();
  Furthest furthest{};
#pragma unroll 2
  for (int at = warp_lane(); at < sorted.bucket_size; at += kWarpSize) {
    const int index = __ldcg(order + start + min(first + at, problem.count - 1));
    const Point point = problem.points[start + index];
    const float distance = __ldcg(distances + start + index);
    const int64_t to = int64_t{bucket} * sorted.bucket_size + at;
    sorted.points[to] = {point.x, point.y, point.z, __uint_as_float(tie_break(index))};
    sorted.distances[to] = distance;
    extent.add(point);
    furthest.consider(point, distance, tie_break(index));
  }
  const Bucket whole{warp_extent(extent), furthest.of_warp()};
  if (warp_lane() == 0) sorted.buckets[bucket] = whole;
}

// Applies `pick` to a lane's share of a bucket, which starts at these pointers.
__device__ __forceinline__ Furthest scan_bucket(const float4* points, float* distances, int size, const Point& pick) {
  Furthest furthest{};
  FATOPS_KEEP_LOOP
  for (; size > 0; size -= kBucketLoads * kWarpSize) {
    float4 loaded[kBucketLoads];
    float old[kBucketLoads];
#pragma unroll
    for (int load = 0; load < kBucketLoads; ++load) {
      if (load * kWarpSize < size) loaded[load] = points[load * kWarpSize], old[load] = distances[load * kWarpSize];
    }
#pragma unroll
    for (int load = 0; load < kBucketLoads; ++load) {
      if (load * kWarpSize >= size) return furthest;
      const Point point{loaded[load].x, loaded[load].y, loaded[load].z};
      const float distance = fminf(old[load], squared_distance(point, pick));
      if (distance < old[load]) distances[load * kWarpSize] = distance;
      furthest.consider(point, distance, __float_as_uint(loaded[load].w));
    }
    points += kBucketLoads * kWarpSize, distances += kBucketLoads * kWarpSize;
  }
  return furthest;
}

// A thread keeps one bucket's bounds and furthest point, and its warp scans that bucket when a pick comes near. Buckets
// that follow one another on the curve belong to different warps, since a pick tends to change them together.
__global__ void __launch_bounds__(kBuckets)
    bucket_kernel(const Sampling problem, const SortedClouds sorted, int first_pick) {
  __shared__ BlockFurthest block;
  pdl_wait();
  const auto item = static_cast<int>(blockIdx.x);
  const int warps = block_size() / kWarpSize, first_bucket = item * sorted.bucket_count + block_warp();
  Bucket own{};
  if (warp_lane() * warps + block_warp() < sorted.bucket_count)
    own = sorted.buckets[first_bucket + warp_lane() * warps];
  const int64_t start = int64_t{first_bucket} * sorted.bucket_size + warp_lane();
  const float4* points = sorted.points + start;
  float* distances = sorted.distances + start;
  int32_t* picks = problem.picks_of(item);
  bool leads = own.furthest.leads_warp();
  FATOPS_KEEP_LOOP
  for (int pick = first_pick; pick < problem.picks; ++pick) {
    const Furthest last = block.of(own.furthest, leads, pick);
    if (threadIdx.x == 0) picks[pick] = index_of(last.key);
    unsigned near =
        __ballot_sync(kWholeWarp, own.extent.squared_distance_to(last.point) < distance_of(own.furthest.key));
    if (near == 0) continue;
    do {
      const int owner = kWarpSize - 1 - __clz(static_cast<int>(near)), offset = owner * warps * sorted.bucket_size;
      const Furthest furthest =
          scan_bucket(points + offset, distances + offset, sorted.bucket_size, last.point).of_warp();
      if (warp_lane() == owner) own.furthest = furthest;
      near ^= 1U << owner;
    } while (near != 0);
    leads = own.furthest.leads_warp();
  }
}

// These two reserve workspace, so they belong before `Call::start`.
Sweeps reserve_sweeps(const Sampling& problem, int count, Call& call) {
  return {call.scratch<float>(int64_t{problem.batch} * problem.count),
          call.scratch<Key>(int64_t{problem.batch} * count),
          static_cast<unsigned>(ceil_div(problem.count, kSweepThreads * kPointsPerThread))};
}

SortedClouds reserve_buckets(const Sampling& problem, Call& call) {
  const int size = round_up(ceil_div(problem.count, kBuckets), kWarpSize), count = ceil_div(problem.count, size);
  const int64_t buckets = int64_t{problem.batch} * count;
  return {call.scratch<float4>(buckets * size), call.scratch<float>(buckets * size), call.scratch<Bucket>(buckets),
          count, size};
}

void run_sweeps(const Sampling& problem, const Sweeps& sweeps, int count, const Call& call) {
  fill_bytes(call, sweeps.furthest, 0, int64_t{problem.batch} * count * static_cast<int64_t>(sizeof(Key)));
  PdlChain chain;
  for (int pick = 0; pick < count; ++pick) {
    launch(call, sweep_kernel, chain.next({int64_t{problem.batch} * sweeps.tiles, kSweepThreads}), problem, sweeps,
           pick);
  }
}

void sample_by_buckets(const Sampling& problem, Call& call) {
  const int swept = sweeps_before_buckets(problem), total = problem.batch * problem.count;
  const int item_bits = log2_ceil(problem.batch), curve_bits = lesser(MortonCurve::kBits, 32 - item_bits);
  const Sweeps sweeps = reserve_sweeps(problem, swept, call);
  const PairSort sort(call, total, item_bits + curve_bits);
  auto* order = call.scratch<int32_t>(total);
  const SortedClouds sorted = reserve_buckets(problem, call);
  if (!call.start("buckets")) return;
  run_sweeps(problem, sweeps, swept, call);
  const int tiles = ceil_div(problem.count, kThreads * kKeysPerThread);
  launch(call, key_kernel, Grid{int64_t{problem.batch} * tiles, kThreads}.with_pdl(), problem, tiles, curve_bits,
         sort.keys(), sort.values());
  sort.run(call, total, order);
  launch(call, fill_kernel, grid_for(int64_t{problem.batch} * sorted.bucket_count * kWarpSize, kThreads).with_pdl(),
         problem, sweeps.distances, order, sorted);
  launch(call, bucket_kernel, Grid{problem.batch, round_up(sorted.bucket_count, kWarpSize)}.with_pdl(), problem, sorted,
         swept);
}

}  // namespace

void sample_cuda(const Sampling& problem, Call& call) {
  if (problem.batch == 0) return static_cast<void>(call.start("nothing"));
  const Kernel kernel = choose_kernel(problem, call.refusals());
  if (kernel == Kernel::buckets) return sample_by_buckets(problem, call);
  if (kernel == Kernel::sweeps) {
    const Sweeps sweeps = reserve_sweeps(problem, problem.picks, call);
    if (call.start("sweeps")) run_sweeps(problem, sweeps, problem.picks, call);
  } else if (call.start("resident")) {
    const int threads = round_up(ceil_div(problem.count, kPointsPerThread), kWarpSize);
    launch(call, resident_kernel, {problem.batch, threads}, problem);
  }
}

}  // namespace fatops::detail::points
