// The gradient of `value` for few queries, where zeroing it would take as long as summing it.
//
// A block owns a range of one head's pixels. It looks through all the samples of their level, threads the corners that
// fall in its range onto a list per pixel, and writes each pixel once: no zeroing, no global atomics, no wider copy.
// It has a multiprocessor to itself, whose L1 cache then holds that head's `grad_output`.
#include "core/cuda/divisor.cuh"
#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace by_owner;

constexpr int kThreads = threads(FATOPS_ARCH);
constexpr int kChannels = kBackwardLaneChannels;

// A link is an entry, 4 * sample + corner, or the end of a list, which names that list.
constexpr unsigned kEnd = 0x8000;
constexpr unsigned kUnused = 0xffff;

struct alignas(8) Entry {
  float share;
  uint16_t link;
  uint16_t query;
};
static_assert(sizeof(Entry) == kOwnerEntryBytes && kMostOwnerEntries <= kEnd);

struct Params {
  Divisor ranges;  // Of a plane.
  Divisor heads;
  float work_per_range;
  float work_of_a_pixel;
  int entries;
  int group_bits;
  bool ordered;
};

// The pixel at which a range begins. Coarse levels have more corners for each pixel, so shorter ranges.
__device__ int first_pixel(const Problem& problem, const LevelTable& table, const Params& params, int range) {
  if (range == params.ranges.value()) return problem.pixels;
  if (!table.regular) return min(ceil_div(problem.pixels, params.ranges.value()) * range, problem.pixels);
  float work = static_cast<float>(range) * params.work_per_range;
#pragma unroll 1
  for (int index = 0; index < problem.level_count; ++index) {
    const Level level = table.levels[index];
    const int pixels = level.height * level.width;
    const float level_work =
        params.work_of_a_pixel * static_cast<float>(pixels) + static_cast<float>(4 * problem.queries * level.points);
    if (work < level_work)
      return level.start + min(static_cast<int>(work / level_work * static_cast<float>(pixels)), pixels);
    work -= level_work;
  }
  return problem.pixels;
}

// A run of one head's pixels, all of which lie in the same levels.
class Owner {
 public:
  __device__ Owner(const Problem& problem, const Backward& backward, const Params& params, int image, int head,
                   int begin, int size)
      : problem_(problem),
        backward_(backward),
        params_(params),
        heads_(dynamic_shared<uint32_t>()),
        entries_(reinterpret_cast<Entry*>(heads_ + kRangePixels)),
        image_(image),
        head_(head),
        begin_(begin),
        size_(size) {}

  // Ordering a list takes the square of its length, so the pixels of a coarse level share out the spare lists.
  __device__ void split_lists(int samples, int level_pixels) {
    part_bits_ = 0;
    while (size_ << (part_bits_ + 1) <= kRangePixels && level_pixels < samples >> part_bits_) ++part_bits_;
  }

  __device__ void clear() const {
    __syncthreads();
    for (int list = block_thread(); list < lists(); list += kThreads) heads_[list] = kEnd | list;
    __syncthreads();
  }

  template <bool Plain>
  __device__ void link(int index, const Level& level) const {
    const int samples = problem_.queries * level.points;
    // Exact, since both numbers are at most 2^13.
    const float per_point = 1 / static_cast<float>(level.points);
    const auto query_of = [&](int sample) { return static_cast<int>((static_cast<float>(sample) + 0.5F) * per_point); };
    const auto id_of = [&](int sample) {
      const int query = query_of(sample);
      return SampleId{int64_t{image_} * problem_.queries + query, head_,
                      problem_.first_points[index] + sample - query * level.points, index};
    };
    constexpr int kAtOnce = Plain ? kInFlight : 1;
#pragma unroll 1
    for (int first = block_thread(); first < samples; first += kAtOnce * kThreads) {
      Pair<float> locations[kAtOnce];
      float weights[kAtOnce];
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (first + step * kThreads >= samples) break;
        const SampleId id = id_of(first + step * kThreads);
        if constexpr (Plain) {
          locations[step] =
              bit_cast<Pair<float>>(__ldg(static_cast<const float2*>(problem_.locations.data) + problem_.sample(id)));
          weights[step] = __ldg(static_cast<const float*>(problem_.weights.data) + problem_.sample(id));
        } else {
          locations[step] = problem_.stored_location<float>(id);
          weights[step] = problem_.weight(id, backward_.softmax<float>(problem_, id));
        }
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const int sample = first + step * kThreads;
        if (sample >= samples) break;
        const Cell<float> cell = Plain ? Problem::cell_at(level, Problem::position_of(level, locations[step]))
                                       : problem_.cell(id_of(sample), level, locations[step]);
        link_corners(sample, query_of(sample), cell, level.width, weights[step]);
      }
    }
    __syncthreads();
  }

  // Puts every list in the order of its samples. Each entry looks through its own list for the one that follows it.
  __device__ void order_lists(int entries) const {
    auto* next_links = reinterpret_cast<uint16_t*>(entries_ + params_.entries);
    auto* halves = reinterpret_cast<uint16_t (*)[2]>(heads_);  // The old first link, and the new.
#pragma unroll 1
    for (int entry = block_thread(); entry < entries; entry += kThreads) {
      unsigned next = entries_[entry].link;
      if (next == kUnused) continue;
      while (next < kEnd) next = entries_[next].link;
      uint16_t (&head)[2] = halves[next - kEnd];
      bool first = true;
      for (unsigned other = head[0]; other < kEnd; other = entries_[other].link) {
        first = first && other >= static_cast<unsigned>(entry);
        if (other > static_cast<unsigned>(entry)) next = min(next, other);
      }
      next_links[entry] = static_cast<uint16_t>(next);
      if (first) head[1] = static_cast<uint16_t>(entry);
    }
    __syncthreads();
    for (int entry = block_thread(); entry < entries; entry += kThreads) {
      if (entries_[entry].link != kUnused) entries_[entry].link = next_links[entry];
    }
    for (int list = block_thread(); list < lists(); list += kThreads) {
      if (heads_[list] != (kEnd | list)) heads_[list] >>= 16;
    }
    __syncthreads();
  }

  // Levels that overlap take a pass each, whose partial sums wait in fp32 in `backward.sums`.
  template <typename T>
  __device__ void sum_lists(bool first_pass, bool last_pass) const {
    const int lanes = 1 << params_.group_bits;
#pragma unroll 1
    for (int channel = (block_thread() & (lanes - 1)) * kChannels; channel < problem_.channels;
         channel += lanes * kChannels) {
      const T* grads = static_cast<const T*>(backward_.grad_output) +
                       problem_.item({int64_t{image_} * problem_.queries, head_, 0, 0}) * problem_.channels + channel;
      const Pixels results(problem_, static_cast<T*>(backward_.value), image_, head_, channel);
      const Pixels partials(problem_, static_cast<float*>(backward_.sums), image_, head_, channel);
#pragma unroll 1
      for (int pixel = block_thread() >> params_.group_bits; pixel < size_; pixel += kThreads >> params_.group_bits) {
        float accumulators[kChannels] = {};
        if (!first_pass) widen_pack(Pack<float, kChannels>::load(partials.at(begin_ + pixel)), accumulators);
        if (part_bits_ == 0) {
          for (unsigned link = heads_[pixel]; link < kEnd;)
            link = add_entries(link, grads, results.pitch_bytes, accumulators);
        } else {
          // A list's end names it. The pixel's next list follows in the same loop, so that a warp's groups stay
          // together.
          const unsigned last = kEnd | (((pixel + 1) << part_bits_) - 1);
          for (unsigned link = heads_[pixel << part_bits_]; link != last;)
            link = link < kEnd ? add_entries(link, grads, results.pitch_bytes, accumulators) : heads_[link - kEnd + 1];
        }
        last_pass ? store_narrowed(results.at(begin_ + pixel), accumulators)
                  : store_narrowed(partials.at(begin_ + pixel), accumulators);
      }
    }
  }

 private:
  __device__ __forceinline__ int lists() const { return size_ << part_bits_; }

  __device__ __forceinline__ void link_corners(int sample, int query, const Cell<float>& cell, int width,
                                               float weight) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int pixel = cell.pixel(corner, width) - begin_;
      const bool owned = cell.has(corner) && within(pixel, size_);
      const int part = query & ((1 << part_bits_) - 1);
      const unsigned link = owned ? atomicExch(&heads_[pixel << part_bits_ | part], 4 * sample + corner) : kUnused;
      if (owned || params_.ordered) {
        entries_[4 * sample + corner] = {weight * cell.share(corner), static_cast<uint16_t>(link),
                                         static_cast<uint16_t>(query)};
      }
    }
  }

  // Adds the next one or two entries of a list, with their loads in flight together, and returns the link after them.
  template <typename T>
  __device__ __forceinline__ unsigned add_entries(unsigned link, const T* grads, int pitch_bytes,
                                                  float (&accumulators)[kChannels]) const {
    const auto first = bit_cast<Entry>(*reinterpret_cast<const uint2*>(entries_ + link));
    const bool two = first.link < kEnd;
    const auto second = bit_cast<Entry>(*reinterpret_cast<const uint2*>(entries_ + (two ? first.link : link)));
    float rows[2][kChannels];
    load_widened(row_at(grads, first.query, pitch_bytes), rows[0]);
    load_widened(row_at(grads, second.query, pitch_bytes), rows[1]);
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      accumulators[channel] += first.share * rows[0][channel];
      if (two) accumulators[channel] += second.share * rows[1][channel];
    }
    return second.link;
  }

  const Problem& problem_;
  const Backward& backward_;
  const Params& params_;
  uint32_t* heads_;
  Entry* entries_;
  int image_;
  int head_;
  int begin_;
  int size_;
  int part_bits_ = 0;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    by_owner_kernel(const FATOPS_GRID_CONSTANT Problem problem, const FATOPS_GRID_CONSTANT Backward backward,
                    const Params params) {
  __shared__ LevelTable table;
  auto image = static_cast<int>(blockIdx.x);
  const int range = params.ranges.split(image);
  const int head = params.heads.split(image);
  table.load(problem);
  if (table.wrong) return backward.fail();
  const int bound = first_pixel(problem, table, params, range + warp_lane() % 2);
  const int range_end = __shfl_sync(kWholeWarp, bound, 1);

  const Level own_level = table.levels[warp_lane()];
  const int own_end = own_level.start + own_level.height * own_level.width;
  for (int begin = __shfl_sync(kWholeWarp, bound, 0), end = 0; begin < range_end; begin = end) {
    end = min(min(range_end, begin + kRangePixels), own_level.start > begin ? own_level.start
                                                    : own_end > begin       ? own_end
                                                                            : range_end);
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      end = min(end, __shfl_xor_sync(kWholeWarp, end, distance));
    unsigned levels = __ballot_sync(kWholeWarp, own_level.start <= begin && begin < own_end && own_level.points > 0);
    Owner owner(problem, backward, params, image, head, begin, end - begin);
    for (bool first_pass = true; first_pass || levels != 0; first_pass = false) {
      const int index = max(__ffs(static_cast<int>(levels)) - 1, 0);
      const Level level = table.levels[index];
      if (params.ordered && levels != 0) owner.split_lists(problem.queries * level.points, level.height * level.width);
      owner.clear();
      if (levels != 0) {
        problem.has_plain_samples() ? owner.link<true>(index, level) : owner.link<false>(index, level);
        if (params.ordered) owner.order_lists(4 * problem.queries * level.points);
        levels &= levels - 1;
      }
      owner.sum_lists<T>(first_pass, levels == 0);
    }
  }
  pdl_wait();
}

}  // namespace

void value_gradient_by_owner(const Problem& problem, const Backward& backward, const Call& call) {
  const int64_t planes = problem.batch * problem.heads;
  if (planes == 0) return;
  const OwnerPlan owners = plan_owners(problem, call.deterministic(), call.gpu());
  const Params params{Divisor(owners.ranges),
                      Divisor(problem.heads),
                      static_cast<float>(owners.work_per_range),
                      static_cast<float>(work_of_a_pixel(problem.discrete)),
                      static_cast<int>(4 * most_level_samples(problem)),
                      group_bits_for(problem.channels, kChannels),
                      call.deterministic()};
  with_single_precision_type(problem.dtype, [&](auto type) {
    const Grid grid{planes * owners.ranges, threads(call.gpu().image.arch), static_cast<size_t>(owners.shared_bytes)};
    // It needs nothing of the samples' gradients, whose kernel is then the one before it.
    launch(call, by_owner_kernel<typename decltype(type)::Type>, grid.with_pdl(backward.wants_samples()), problem,
           backward, params);
  });
}

}  // namespace fatops::detail::deform_attn
