// The backward pass for many queries, which atomics would otherwise bound.
//
// A block takes a run of one head's samples on one level and sorts them by cell in shared memory. Each group of lanes
// then walks a stretch of the sorted samples, holding the current cell's four pixels and their gradients in registers.
// It touches global memory only when the cell changes, and hands its right column on when the next cell is adjacent.
#include <cub/block/block_scan.cuh>

#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace by_cell;

constexpr int kSamples = kThreads * kSamplesPerThread;
constexpr int kChannels = kBackwardLaneChannels;
constexpr int kBucketsPerThread = kWindowColumns * kWindowRows / kThreads;

using Scan = CUB_NS_QUALIFIER::BlockScan<uint32_t, kThreads, CUB_NS_QUALIFIER::BLOCK_SCAN_WARP_SCANS>;

struct alignas(16) Record {
  int top_left;
  float a;
  float upper;  // The weight times the share of each row.
  float lower;
};

// A block's run of samples: positions in the order of LevelTable::query_at, times the level's points.
struct Run {
  int64_t image;
  int head;
  int level;
  unsigned first;
  unsigned points;
  unsigned level_samples;

  Run() = default;
  __device__ Run(const Problem& problem, int runs_per_level) {
    unsigned rest = blockIdx.x;
    level = static_cast<int>(rest % problem.level_count);
    rest /= problem.level_count;
    first = rest % runs_per_level * kSamples;
    rest /= runs_per_level;
    head = static_cast<int>(rest % problem.heads);
    image = rest / problem.heads;
    points = problem.levels[level].points;
    level_samples = points * problem.queries;
  }

  __device__ __forceinline__ unsigned sample(int slot) const { return first + slot * kThreads + threadIdx.x; }

  __device__ __forceinline__ SampleId id_of(const Problem& problem, int slot, int query) const {
    const auto point = static_cast<int>(sample(slot) % points);
    return {image * problem.queries + query, head, problem.first_points[level] + point, level};
  }
};

struct Shared {
  // The walk replaces each record with the sample's four dot products.
  Record records[kSamples];
  uint32_t tags[kSamples];  // query << 4 | corners
  // 16-bit counts, two to a word because shared atomics are 32-bit; then the buckets' first positions.
  alignas(8) uint32_t buckets[kWindowColumns * kWindowRows / 2];
  LevelTable table;
  Scan::TempStorage scan;
  Run run;  // For the epilogue. In registers it would spill during the mainloop.
};

// Turns the buckets' counts into first positions, and returns the total.
__device__ int scan_buckets(Shared& shared) {
  static_assert(kBucketsPerThread == 4);
  auto& words = reinterpret_cast<uint2*>(shared.buckets)[threadIdx.x];
  const uint2 counts = words;
  const uint32_t first_pair = (counts.x & 0xffff) + (counts.x >> 16);
  uint32_t before = 0;
  uint32_t total = 0;
  Scan(shared.scan).ExclusiveSum(first_pair + (counts.y & 0xffff) + (counts.y >> 16), before, total);
  // Times 0x10001 puts a number in both halves of a word. The high half's bucket also follows the low half's.
  words = make_uint2(before * 0x10001 + (counts.x << 16), (before + first_pair) * 0x10001 + (counts.y << 16));
  return static_cast<int>(total);
}

// One lane's channels of the cell that its group is in.
template <typename T, bool Windowed>
class CellWalker {
 public:
  // Without vector atomics, a lane adds channels a group apart, so that one instruction still fills whole sectors.
  static constexpr bool kStrided = FATOPS_ARCH < kVectorAtomicsArch;

  __device__ CellWalker(const Problem& problem, const Backward& backward, int64_t image, int head, int width, int lane)
      : stride_(problem.channels / kChannels),
        lane_(min(lane, stride_ - 1)),
        active_(lane < stride_),
        adds_(!Windowed || backward.sums != nullptr),
        width_(width),
        pixels_(problem, static_cast<const T*>(problem.value), image, head, lane_ * kChannels),
        sums_(problem, static_cast<float*>(backward.sums), image, head, kStrided ? lane_ : lane_ * kChannels),
        grads_(static_cast<const T*>(backward.grad_output) +
               (image * problem.queries * problem.heads + head) * problem.channels + lane_ * kChannels) {}

  __device__ __forceinline__ void take(const Record& record, uint32_t tag, float (&dots)[4]) {
    if (!active_) return;
    const T* row = row_at(grads_, static_cast<int>(tag >> 4), pixels_.pitch_bytes);
    const auto packed = Pack<T, kChannels>::load_constant(row);
    if (record.top_left != top_left_ || (tag & 15) != corners_) enter(record.top_left, tag & 15);
    float grad[kChannels];
    widen_pack(packed, grad);
    const float left = 1 - record.a;
    const float shares[4] = {record.upper * left, record.upper * record.a, record.lower * left,
                             record.lower * record.a};
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      const float added = kStrided ? widen(row[channel * stride_ - lane_ * (kChannels - 1)]) : grad[channel];
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        dots[corner] += grad[channel] * values_[corner][channel];
        gradients_[corner][channel] += shares[corner] * added;
      }
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) flush(corner, true);
  }

 private:
  __device__ __forceinline__ void flush(int corner, bool wanted) {
    if (!wanted || !adds_ || (corners_ >> corner & 1) == 0) return;
    float* to = sums_.at(top_left_ + corner / 2 * width_ + corner % 2);
    if constexpr (kStrided) {
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel)
        atomic_add(to + ptrdiff_t{channel} * stride_, gradients_[corner][channel]);
    } else {
      atomic_add(to, gradients_[corner]);
    }
  }

  __device__ __forceinline__ void enter(int top_left, unsigned corners) {
    Pack<T, kChannels> loaded[4];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const T* pixel = pixels_.at(top_left + corner / 2 * width_ + corner % 2);
      loaded[corner] = (corners >> corner & 1) != 0 ? Pack<T, kChannels>::load_constant(pixel) : Pack<T, kChannels>{};
    }
    // The new left column, corners 0 and 2, must be the old right one, corners 1 and 3.
    const bool adjacent = top_left == top_left_ + 1 && (corners & 5) == (corners_ >> 1 & 5);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) flush(corner, corner % 2 == 0 || !adjacent);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      widen_pack(loaded[corner], values_[corner]);
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        gradients_[corner][channel] = corner % 2 == 0 && adjacent ? gradients_[corner | 1][channel] : 0;
      }
    }
    top_left_ = top_left;
    corners_ = corners;
  }

  int stride_;
  int lane_;
  bool active_;
  bool adds_;
  int width_;
  Pixels<const T> pixels_;
  Pixels<float> sums_;
  const T* grads_;
  int top_left_ = 0;
  unsigned corners_ = 0;
  float values_[4][kChannels] = {};
  float gradients_[4][kChannels] = {};
};

struct Located {
  Cell<float> cell;
  float weight;
};

// A window's operands all have one dtype, so their loads can be in flight together.
template <typename T, bool Windowed>
__device__ __forceinline__ Located locate(const Problem& problem, const Backward& backward, const SampleId& id,
                                          const Level& level) {
  if constexpr (Windowed) {
    const T* offset = static_cast<const T*>(problem.locations.data) + problem.location_index<true>(id);
    const Pair<float> position = problem.window_position<float>(id, {widen(offset[0]), widen(offset[1])});
    return {Problem::cell_at(level, position),
            widen(static_cast<const T*>(problem.weights.data)[problem.weight_index<true>(id)])};
  } else {
    const float weight = problem.weight(id, backward.softmax<float>(problem, id));
    return {problem.cell<float>(id, level), weight};
  }
}

// The epilogue: each thread turns the dot products of the samples that it located into their gradients.
template <typename T, bool Windowed>
__device__ __forceinline__ void store_samples(const Problem& problem, const Backward& backward, const Shared& shared) {
  const Run run = shared.run;
  const Level level = shared.table.levels[run.level];
#pragma unroll 1
  for (int slot = 0; slot < kSamplesPerThread && run.sample(slot) < run.level_samples; ++slot) {
    const int position = reinterpret_cast<const int16_t*>(shared.buckets)[slot * kThreads + threadIdx.x];
    const int query = position >= 0
                          ? static_cast<int>(shared.tags[position] >> 4)
                          : shared.table.query_at<4>(problem, static_cast<int>(run.sample(slot) / run.points));
    const SampleId id = run.id_of(problem, slot, query);
    const Softmax<float> softmax = backward.softmax<float>(problem, id);
    const float4 sums = position >= 0 ? reinterpret_cast<const float4&>(shared.records[position]) : float4{};
    const auto [cell, weight] = locate<T, Windowed>(problem, backward, id, level);
    backward.store_sample<Windowed>(problem, id, level, cell, weight, softmax, {sums.x, sums.y, sums.z, sums.w});
  }
}

template <typename T, bool Windowed>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    by_cell_kernel(const FATOPS_GRID_CONSTANT Problem problem, const FATOPS_GRID_CONSTANT Backward backward,
                   int runs_per_level, int group_bits) {
  __shared__ Shared shared;
  const Run run(problem, runs_per_level);
  if (threadIdx.x == 0) shared.run = run;
  reinterpret_cast<uint2*>(shared.buckets)[threadIdx.x] = make_uint2(0, 0);
  shared.table.load(problem);
  if (shared.table.wrong) return backward.fail();
  if (run.first >= run.level_samples) return;
  const Level& level = shared.table.levels[run.level];

  Record records[kSamplesPerThread];
  uint32_t tags[kSamplesPerThread];
  int positions[kSamplesPerThread];
  int buckets[kSamplesPerThread];
#pragma unroll
  for (int slot = 0; slot < kSamplesPerThread; ++slot) {
    tags[slot] = 0;
    if (Windowed && run.first + slot * kThreads >= run.level_samples) continue;  // A small map's run is short.
    const auto position = static_cast<int>(min(run.sample(slot), run.level_samples - 1) / run.points);
    const int query = shared.table.query_at<4>(problem, position);
    const SampleId id = run.id_of(problem, slot, query);
    const auto [cell, weight] = locate<T, Windowed>(problem, backward, id, level);
    records[slot] = {cell.top_left, cell.a, weight * (1 - cell.b), weight * cell.b};
    tags[slot] = query << 4 | (run.sample(slot) < run.level_samples ? cell.corners : 0);
    buckets[slot] = ((cell.row + 1) & (kWindowRows - 1)) * kWindowColumns + ((cell.column + 1) & (kWindowColumns - 1));
    const int shift = buckets[slot] % 2 * 16;
    if ((tags[slot] & 15) != 0)
      positions[slot] = atomicAdd(&shared.buckets[buckets[slot] / 2], 1U << shift) >> shift & 0xffff;
  }
  __syncthreads();
  const int live = scan_buckets(shared);
  __syncthreads();
#pragma unroll
  for (int slot = 0; slot < kSamplesPerThread; ++slot) {
    if ((tags[slot] & 15) == 0) continue;
    positions[slot] += reinterpret_cast<const uint16_t*>(shared.buckets)[buckets[slot]];
    shared.records[positions[slot]] = records[slot];
    shared.tags[positions[slot]] = tags[slot];
  }
  __syncthreads();
  // The buckets' memory now remembers where each sample went, so that no register has to during the walk.
  auto* sorted_positions = reinterpret_cast<int16_t*>(shared.buckets);
#pragma unroll
  for (int slot = 0; slot < kSamplesPerThread; ++slot) {
    sorted_positions[slot * kThreads + threadIdx.x] =
        static_cast<int16_t>((tags[slot] & 15) != 0 ? positions[slot] : -1);
  }

  const int lane = block_thread() & ((1 << group_bits) - 1);
  const int stretch = ceil_div(live, kThreads >> group_bits) | 1;  // Odd, so that a warp's groups read different banks.
  const int begin = (block_thread() >> group_bits) * stretch;
  CellWalker<T, Windowed> walker(problem, backward, run.image, run.head, level.width, lane);
  // The mainloop.
#pragma unroll 1
  for (int position = begin; position < begin + stretch; ++position) {
    float dots[4] = {};
    if (position < live) walker.take(shared.records[position], shared.tags[position], dots);
    const float dot = sum_four_over_group(dots, 1 << group_bits);
    __syncwarp();
    if (position < live && lane < 4) reinterpret_cast<float*>(&shared.records[position])[lane] = dot;
  }
  walker.finish();
  if (!backward.wants_samples()) return;
  __syncthreads();
  store_samples<T, Windowed>(problem, backward, shared);
}

}  // namespace

void backward_by_cell(const Problem& problem, const Backward& backward, const Call& call) {
  const auto runs_per_level = static_cast<int>(ceil_div(most_level_samples(problem), kSamples));
  const int64_t blocks = problem.batch * problem.heads * runs_per_level * problem.level_count;
  with_single_precision_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    launch(call, problem.window ? by_cell_kernel<T, true> : by_cell_kernel<T, false>, {blocks, kThreads}, problem,
           backward, runs_per_level, group_bits_for(problem.channels, kChannels));
  });
}

}  // namespace fatops::detail::deform_attn
