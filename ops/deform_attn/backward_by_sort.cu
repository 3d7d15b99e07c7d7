// The repeatable gradient of `value`: a stable sort of the samples by cell turns the scatter into a gather.
//
// A sample's key is its cell's first pixel on the map, so pixel p gathers from the keys p - width - 1, p - width, p - 1
// and p. Each record carries the four shares relative to that key.
#include "core/checks.h"
#include "core/cuda/divisor.cuh"
#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace by_sort;

template <typename Real>
struct Records {
  Real* shares;   // [4][samples]; minus zero where a corner is off the map.
  int2* sources;  // The query and the level.

  __host__ __device__ Records(void* memory, int64_t samples)
      : shares(static_cast<Real*>(memory)), sources(reinterpret_cast<int2*>(shares + 4 * samples)) {}
};

// The planes, each one head of one image, that are sorted together.
struct Pass {
  int64_t first_image;
  int first_head;
  int samples;
  int pixels;
  Divisor patches, heads, queries, points;

  __device__ int64_t image_of(int plane) const { return first_image + heads.quotient(first_head + plane); }

  __device__ SampleId first_of(const Problem& problem, int plane) const {
    int image = first_head + plane;
    const int head = heads.split(image);
    return {(first_image + image) * problem.queries, head, 0, 0};
  }

  __device__ int plane_of(int sample) const { return queries.quotient(points.quotient(sample)); }

  __device__ int query_of(int sample) const {
    int item = points.quotient(sample);
    return queries.split(item);
  }

  __device__ SampleId id_of(const Problem& problem, int sample) const {
    SampleId id = first_of(problem, plane_of(sample));
    id.query += query_of(sample);
    id.point = points.split(sample);
    id.level = problem.level_of(id.point);
    return id;
  }
};

// Which corner of the cell is its first on the map.
__device__ int first_corner(unsigned corners) { return __ffs(static_cast<int>(corners)) - 1; }

template <typename Real>
__global__ void key_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Pass pass, uint32_t* keys,
                           int32_t* samples) {
  __shared__ LevelTable table;
  table.load(problem);
  if (global_thread() >= pass.samples) return;
  const auto sample = static_cast<int>(global_thread());
  const SampleId id = pass.id_of(problem, sample);
  const Level level = table.levels[id.level];
  const Cell<Real> cell = problem.cell<Real, true>(id, level);
  const int plane_start = pass.plane_of(sample) * problem.pixels;
  keys[sample] = cell.corners == 0 ? pass.pixels : plane_start + cell.pixel(first_corner(cell.corners), level.width);
  samples[sample] = sample;
}

template <typename Real>
__global__ void record_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Backward backward, const Pass pass,
                              const uint32_t* keys, const int32_t* samples, Records<Real> records, int32_t* starts) {
  __shared__ LevelTable table;
  table.load(problem);
  const int64_t index = global_thread();
  if (index <= pass.pixels) {
    int low = 0;
    for (int high = pass.samples; low < high;) {
      const int middle = low + (high - low) / 2;
      keys[middle] < index ? low = middle + 1 : high = middle;
    }
    starts[index] = low;
  }
  if (index >= pass.samples || keys[index] == static_cast<uint32_t>(pass.pixels)) return;
  const SampleId id = pass.id_of(problem, samples[index]);
  const Real weight = problem.weight<true>(id, backward.softmax<Real>(problem, id));
  const Cell<Real> cell = problem.cell<Real, true>(id, table.levels[id.level]);
  const int first = first_corner(cell.corners);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const bool present = (step & first) == 0 && cell.has(first + step);
    records.shares[int64_t{step} * pass.samples + index] =
        present ? fma(weight, cell.share(first + step), Real{0}) : -Real{0};
  }
  records.sources[index] = make_int2(pass.query_of(samples[index]), id.level);
}

// The records that reach one pixel through one level: those of the cell to its left and of its own cell, which lie side
// by side, and then the same of the row above.
class PixelLists {
 public:
  __device__ PixelLists(const int32_t* own, const Level& level, int pixel) {
#pragma unroll
    for (int row = 0; row < 2; ++row, own -= level.width, pixel -= level.width) {
      const bool exists = pixel >= level.start;
      begins_[row] = exists ? __ldg(own - (pixel > level.start ? 1 : 0)) : 0;
      middles_[row] = exists ? __ldg(own) : 0;
      ends_[row] = exists ? __ldg(own + 1) : 0;
    }
  }

  __device__ int size() const { return ends_[0] - begins_[0] + ends_[1] - begins_[1]; }

  // Returns the record at `position`, and which of its shares is this pixel's.
  __device__ int at(int position, int& share) const {
    const bool above = position >= ends_[0] - begins_[0];
    const int record = above ? begins_[1] + (position - (ends_[0] - begins_[0])) : begins_[0] + position;
    share = (above ? 2 : 0) + (record < (above ? middles_[1] : middles_[0]) ? 1 : 0);
    return record;
  }

 private:
  int begins_[2], middles_[2], ends_[2];
};

// Adds a warp's worth of records, one from each lane. Each group of lanes takes every so-manyth.
template <typename T, int N>
__device__ __forceinline__ void add_records(const T* grads, int pitch_bytes, int query, Accumulator<T> share, int count,
                                            int group_bits, Accumulator<T> (&accumulators)[N]) {
  const int groups = kWarpSize >> group_bits;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight * groups) {
    Pack<T, N> rows[kInFlight] = {};
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int source = __shfl_sync(kWholeWarp, query, first + step * groups + (warp_lane() >> group_bits));
      if (source >= 0) rows[step] = Pack<T, N>::load_constant(row_at(grads, source, pitch_bytes));
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const auto weight = __shfl_sync(kWholeWarp, share, first + step * groups + (warp_lane() >> group_bits));
      Accumulator<T> grad[N];
      widen_pack(rows[step], grad);
#pragma unroll
      for (int part = 0; part < N; ++part) accumulators[part] += weight * grad[part];
    }
  }
}

// A warp takes a pixel, and its groups' sums are added in a fixed order.
template <typename T, int N>
__global__ void __launch_bounds__(kGatherThreads, kGatherBlocksPerSm)
    gather_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Backward backward, const Pass pass,
                  Records<Accumulator<T>> records, const int32_t* starts, int group_bits) {
  using Real = Accumulator<T>;
  __shared__ LevelTable table;
  table.load(problem);
  if (table.wrong) return backward.fail();
  // Coarse levels come last and have the longest lists, so their pixels start first.
  int plane = static_cast<int>(blockIdx.x);
  const int position = problem.pixels - 1 - pass.patches.split(plane) * (kGatherThreads / kWarpSize) - block_warp();
  if (position < 0) return;
  const int pixel = table.pixel_at<2>(problem, position);
  const SampleId first = pass.first_of(problem, plane);
  const int lanes = 1 << group_bits;
  const Level own_level = table.levels[warp_lane()];
  const unsigned levels =
      __ballot_sync(kWholeWarp, within(pixel - own_level.start, own_level.height * own_level.width));

#pragma unroll 1
  for (int first_channel = 0; first_channel < problem.channels; first_channel += lanes * N) {
    const int channel = first_channel + (warp_lane() & (lanes - 1)) * N;
    const T* grads = static_cast<const T*>(backward.grad_output) + problem.item(first) * problem.channels +
                     min(channel, problem.channels - N);
    Real accumulators[N] = {};
#pragma unroll 1
    for (unsigned rest = levels; rest != 0; rest &= rest - 1) {
      const int level = __ffs(static_cast<int>(rest)) - 1;
      const PixelLists lists(starts + plane * problem.pixels + pixel, table.levels[level], pixel);
#pragma unroll 1
      for (int done = 0; done < lists.size(); done += kWarpSize) {
        int which = 0;
        const int record = lists.at(min(done + warp_lane(), lists.size() - 1), which);
        const int2 source = __ldg(records.sources + record);
        const Real share = __ldg(records.shares + int64_t{which} * pass.samples + record);
        const bool counts = done + warp_lane() < lists.size() && source.y == level && !(share == 0 && signbit(share));
        add_records(grads, problem.pixel_pitch() * int{sizeof(T)}, counts ? source.x : -1, counts ? share : 0,
                    min(lists.size() - done, kWarpSize), group_bits, accumulators);
      }
    }
    sum_over_groups(accumulators, lanes, kWarpSize);
    if (warp_lane() < lanes && channel < problem.channels) {
      store_narrowed(
          Pixels(problem, static_cast<T*>(backward.value), pass.image_of(plane), first.head, channel).at(pixel),
          accumulators);
    }
  }
}

int64_t plane_samples(const Problem& problem) { return int64_t{problem.queries} * problem.points; }

int64_t planes_per_pass(const Problem& problem) {
  expect_in_range("in deterministic mode, queries times points", plane_samples(problem), 0, int64_t{1} << 30);
  const int64_t planes = problem.batch * problem.heads;
  const int64_t most = greater<int64_t>(kItemsPerPass / greater<int64_t>(plane_samples(problem), problem.pixels), 1);
  return ceil_div(planes, ceil_div(planes, most));
}

}  // namespace

ValueGradientBySort::ValueGradientBySort(const Problem& problem, Call& call)
    : planes_per_pass_(planes_per_pass(problem)),
      sort_(call, planes_per_pass_ * plane_samples(problem), log2_ceil(planes_per_pass_ * problem.pixels + 1)),
      sorted_samples_(call.scratch<int32_t>(planes_per_pass_ * plane_samples(problem))),
      cell_starts_(call.scratch<int32_t>(planes_per_pass_ * problem.pixels + 1)),
      records_(call.scratch_bytes(planes_per_pass_ * plane_samples(problem),
                                  4 * size_of(accumulator_dtype(problem.dtype)) + int64_t{sizeof(int2)})) {}

void ValueGradientBySort::run(const Problem& problem, const Backward& backward, const Call& call) const {
  with_lane_width<kBackwardLaneChannels, false>(problem, [&](auto type, auto width) {
    using T = typename decltype(type)::Type;
    using Real = Accumulator<T>;
    for (int64_t first = 0; first < problem.batch * problem.heads; first += planes_per_pass_) {
      const int64_t planes = lesser(planes_per_pass_, problem.batch * problem.heads - first);
      const int patches = ceil_div(problem.pixels, kGatherThreads / kWarpSize);
      const Pass pass{first / problem.heads,
                      static_cast<int>(first % problem.heads),
                      static_cast<int>(planes * plane_samples(problem)),
                      static_cast<int>(planes * problem.pixels),
                      Divisor(greater(patches, 1)),
                      Divisor(problem.heads),
                      Divisor(problem.queries),
                      Divisor(problem.points)};
      const Records<Real> records(records_, pass.samples);
      launch(call, key_kernel<Real>, grid_for(pass.samples, kThreads), problem, pass, sort_.keys(), sort_.values());
      sort_.run(call, pass.samples, sorted_samples_);
      launch(call, record_kernel<Real>, grid_for(greater(pass.samples, pass.pixels + 1), kThreads), problem, backward,
             pass, sort_.sorted_keys(), sorted_samples_, records, cell_starts_);
      launch(call, gather_kernel<T, width>, {planes * patches, kGatherThreads}, problem, backward, pass, records,
             cell_starts_, group_bits_for(problem.channels, width));
    }
  });
}

}  // namespace fatops::detail::deform_attn
