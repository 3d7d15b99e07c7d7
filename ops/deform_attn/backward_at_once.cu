// The whole backward pass in one launch, for calls so small that a second launch would take the host longer than all
// their work takes the GPU.
//
// The first blocks each own every so-manyth pixel of a plane. They zero those, locate all the plane's samples, and add
// the corners that they own. So no block waits for another. The other blocks find the samples' gradients.
#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace at_once;

constexpr int kChannels = kBackwardLaneChannels;

struct Params {
  int owner_bits;  // log2 of the blocks that share out a plane's pixels.
  int owners;      // Over all planes.
  int group_bits;
};

struct Corner {
  int pixel;
  int query;
  float share;
};

// What is stored of a sample. A thread reads its first before the level table, so that it waits for memory once.
struct Stored {
  SampleId id;
  Pair<float> location;
  float weight;

  __device__ __forceinline__ Stored(const Problem& problem, unsigned query, unsigned head, unsigned point)
      : id{query, static_cast<int>(head), static_cast<int>(point), problem.level_of(static_cast<int>(point))},
        location(problem.stored_location<float>(id)),
        weight(problem.weights.load<float>(problem.sample(id))) {}
};

template <typename T>
class Owner {
 public:
  __device__ Owner(const Problem& problem, const Backward& backward, const Params& params)
      : problem_(problem),
        backward_(backward),
        group_bits_(params.group_bits),
        stride_(1 << params.owner_bits),
        residue_(static_cast<int>(blockIdx.x) & (stride_ - 1)),
        image_(static_cast<int>((blockIdx.x >> params.owner_bits) / problem.heads)),
        head_(static_cast<int>((blockIdx.x >> params.owner_bits) % problem.heads)),
        channel_((block_thread() & ((1 << group_bits_) - 1)) * kChannels),
        sums_(problem, static_cast<float*>(backward.sums), image_, head_, channel_) {}

  __device__ void run(LevelTable& table, Corner* corners) const {
    const int samples = problem_.queries * problem_.points;
    const auto read = [&](int first) {
      const unsigned sample = min(first + block_thread(), samples - 1);
      return Stored(problem_, image_ * problem_.queries + sample / problem_.points, head_, sample % problem_.points);
    };
    Stored next = read(0);
    table.load(problem_);
    if (table.wrong) return;
    for_each_pixel([&](int pixel) { Pack<float, kChannels>{}.store(sums_.at(pixel)); });
#pragma unroll 1
    for (int first = 0; first < samples; first += kThreads) {
      const Stored stored = next;
      if (first + kThreads < samples) next = read(first + kThreads);
      const auto query = static_cast<int>(stored.id.query);
      const Level level = table.levels[stored.id.level];
      const float weight = problem_.weight(stored.weight, backward_.softmax<float>(problem_, stored.id));
      const Cell<float> cell = problem_.cell(stored.id, level, stored.location);
      unsigned owned = 0;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner)
        owned |= (cell.pixel(corner, level.width) & (stride_ - 1)) == residue_ ? 1U << corner : 0;
      owned &= first + block_thread() < samples ? cell.corners : 0;
      if (first == 0) __syncthreads();
      for (unsigned lanes = 0; (lanes = __ballot_sync(kWholeWarp, owned != 0)) != 0; owned &= owned - 1) {
        const int corner = __ffs(static_cast<int>(owned)) - 1;
        if (owned != 0)
          corners[__popc(lanes & lanes_before())] = {cell.pixel(corner, level.width), query,
                                                     weight * cell.share(corner)};
        __syncwarp();
        add(corners, __popc(lanes));
        __syncwarp();
      }
    }
    if constexpr (sizeof(T) == 2) {
      __threadfence();
      __syncthreads();
      const Pixels results(problem_, static_cast<T*>(backward_.value), image_, head_, channel_);
      for_each_pixel([&](int pixel) {
        const float4 sums = __ldcg(reinterpret_cast<const float4*>(sums_.at(pixel)));
        store_narrowed(results.at(pixel), {sums.x, sums.y, sums.z, sums.w});
      });
    }
  }

 private:
  template <typename Body>
  __device__ __forceinline__ void for_each_pixel(const Body& body) const {
    if (channel_ >= problem_.channels) return;
    for (int pixel = residue_ + (block_thread() >> group_bits_) * stride_; pixel < problem_.pixels;
         pixel += (kThreads >> group_bits_) * stride_) {
      body(pixel);
    }
  }

  // Each group of the warp takes two corners at a time, whose loads are in flight together.
  __device__ __forceinline__ void add(const Corner* corners, int count) const {
    if (channel_ >= problem_.channels) return;
    const Pixels grads(problem_, static_cast<const T*>(backward_.grad_output), 0, head_, channel_);
    const int groups = kWarpSize >> group_bits_;
#pragma unroll 1
    for (int index = warp_lane() >> group_bits_; index < count; index += 2 * groups) {
      const Corner taken[] = {corners[index], corners[min(index + groups, count - 1)]};
      float parts[2][kChannels];
#pragma unroll
      for (int step = 0; step < 2; ++step) load_widened(grads.at(taken[step].query), parts[step]);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (float& part : parts[step]) part *= taken[step].share;
        if (index + step * groups < count) atomic_add(sums_.at(taken[step].pixel), parts[step]);
      }
    }
  }

  const Problem& problem_;
  const Backward& backward_;
  int group_bits_;
  int stride_;
  int residue_;
  int image_;
  int head_;
  int channel_;
  Pixels<float> sums_;
};

// A group of lanes takes one sample, and each of them locates it.
template <typename T>
__device__ void differentiate_sample(const Problem& problem, const Backward& backward, const Params& params,
                                     LevelTable& table) {
  const auto samples = static_cast<unsigned>(problem.items() * problem.points);
  const unsigned wanted = ((blockIdx.x - params.owners) * kThreads + threadIdx.x) / kSampleLanes;
  const unsigned sample = min(wanted, samples - 1), item = sample / problem.points, query = item / problem.heads;
  const Stored stored(problem, query, item % problem.heads, sample % problem.points);
  table.load(problem);
  if (table.wrong) return;
  const SampleId& id = stored.id;
  const Level level = table.levels[id.level];
  const Softmax<float> softmax = backward.softmax<float>(problem, id);
  const float weight = problem.weight(stored.weight, softmax);
  const Cell<float> cell = problem.cell(id, level, stored.location);
  const int lane = block_thread() % kSampleLanes;
  float dots[4] = {};
#pragma unroll 2
  for (int channel = lane * kChannels; channel < problem.channels; channel += kSampleLanes * kChannels) {
    const Pixels pixels(problem, static_cast<const T*>(problem.value), query / problem.queries, id.head, channel);
    Pack<T, kChannels> corners[4] = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (cell.has(corner))
        corners[corner] = Pack<T, kChannels>::load_constant(pixels.at(cell.pixel(corner, level.width)));
    }
    float grad[kChannels], parts[4];
    load_widened(static_cast<const T*>(backward.grad_output) + int64_t{item} * problem.channels + channel, grad);
    dot_corners(grad, corners, parts);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) dots[corner] += parts[corner];
  }
#pragma unroll
  for (float& dot : dots) dot = sum_over_lanes(dot, kSampleLanes);
  if (lane == 0 && wanted < samples) backward.store_sample(problem, id, level, cell, weight, softmax, dots);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    at_once_kernel(const FATOPS_GRID_CONSTANT Problem problem, const FATOPS_GRID_CONSTANT Backward backward,
                   const Params params) {
  if constexpr (FATOPS_ARCH >= kVectorAtomicsArch) {
    __shared__ LevelTable table;
    __shared__ Corner corners[kThreads];
    if (static_cast<int>(blockIdx.x) < params.owners) {
      Owner<T>(problem, backward, params).run(table, corners + block_warp() * kWarpSize);
    } else {
      differentiate_sample<T>(problem, backward, params, table);
    }
    if (table.wrong) backward.fail();
  }
}

}  // namespace

void backward_at_once(const Problem& problem, const Backward& backward, const Call& call) {
  const int64_t planes = problem.batch * problem.heads;
  Params params{0, 0, group_bits_for(problem.channels, kChannels)};
  while (planes << (params.owner_bits + 1) <= call.gpu().multiprocessors * kOwnersPerSm) ++params.owner_bits;
  params.owners = static_cast<int>(planes << params.owner_bits);
  const int64_t lanes = backward.wants_samples() ? problem.items() * problem.points * kSampleLanes : 0;
  with_single_precision_type(problem.dtype, [&](auto type) {
    launch(call, at_once_kernel<typename decltype(type)::Type>, {params.owners + ceil_div(lanes, kThreads), kThreads},
           problem, backward, params);
  });
}

}  // namespace fatops::detail::deform_attn
