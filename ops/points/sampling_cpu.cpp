// Furthest point sampling over the buckets of buckets.h. A pick takes microseconds, so each cloud has one thread.
#include "core/simd.h"
#include "core/threads.h"
#include "points/buckets.h"

namespace fatops::detail::points {
namespace {

constexpr int kWidth = kLanes<float>;

using Indices = Mask<float>;

// About as long to scan as the list of buckets is, for the few that a late pick changes.
int bucket_size_for(int count) { return round_up(greater(static_cast<int>(sqrtf(count)), 1), kWidth); }

// Samples one cloud at a time, in its own part of the workspace.
class Sampler {
 public:
  Sampler(const Sampling& problem, int workers, Call& call)
      : count_(problem.count),
        bucket_size_(bucket_size_for(count_)),
        buckets_(ceil_div(count_, bucket_size_)),
        padded_(int64_t{buckets_} * bucket_size_),
        columns_(call.scratch<float>(workers * kColumns * padded_)),
        pairs_(call.scratch<uint64_t>(workers * 2 * padded_)),
        extents_(call.scratch<Extent>(workers * buckets_)),
        furthest_(call.scratch<Furthest>(workers * buckets_)),
        gaps_(call.scratch<float>(workers * buckets_)) {}

  Sampler of_worker(int64_t worker) const {
    Sampler own = *this;
    own.columns_ += worker * kColumns * padded_;
    own.pairs_ += worker * 2 * padded_;
    own.extents_ += worker * buckets_;
    own.furthest_ += worker * buckets_;
    own.gaps_ += worker * buckets_;
    return own;
  }

  void sample(const Point* cloud, int picks, int32_t* output) const {
    fill_buckets(cloud, sorted(cloud));
    output[0] = 0;
    for (int pick = 1; pick < picks; ++pick) {
      const Point last = cloud[output[pick - 1]];
      for (int bucket = 0; bucket < buckets_; ++bucket) gaps_[bucket] = extents_[bucket].squared_distance_to(last);
      Furthest best{-1, 0};
      for (int bucket = 0; bucket < buckets_; ++bucket) {
        Furthest& own = furthest_[bucket];
        if (pick == 1 || gaps_[bucket] < own.distance) own = update(bucket, last);
        if (own.distance > best.distance || (own.distance == best.distance && own.index < best.index)) best = own;
      }
      output[pick] = best.index;
    }
  }

 private:
  enum Column : int { kX, kY, kZ, kDistance, kIndex, kColumns };

  struct Furthest {
    float distance;
    int32_t index;
  };

  float* column(Column which) const { return columns_ + which * padded_; }

  // Each key above its index, by a radix sort.
  const uint64_t* sorted(const Point* cloud) const {
    Extent sampled = Extent::empty();
    for (int sample = 0; sample < MortonCurve::kSamples; ++sample) {
      sampled.add(cloud[MortonCurve::sample_index(sample, count_)]);
    }
    const MortonCurve curve(sampled);
    uint64_t *from = pairs_, *to = pairs_ + padded_;
    for (int index = 0; index < count_; ++index) from[index] = uint64_t{curve.key(cloud[index])} << 32 | index;
    constexpr int kDigits = 1 << MortonCurve::kAxisBits;
    for (int shift = 32; shift < 32 + MortonCurve::kBits; shift += MortonCurve::kAxisBits) {
      int starts[kDigits + 1] = {};
      for (int index = 0; index < count_; ++index) ++starts[(from[index] >> shift) % kDigits + 1];
      for (int digit = 0; digit < kDigits; ++digit) starts[digit + 1] += starts[digit];
      for (int index = 0; index < count_; ++index) to[starts[(from[index] >> shift) % kDigits]++] = from[index];
      uint64_t* const emptied = from;
      from = to, to = emptied;
    }
    return from;
  }

  // The last bucket is filled up with copies of its last point.
  void fill_buckets(const Point* cloud, const uint64_t* order) const {
    for (int bucket = 0; bucket < buckets_; ++bucket) {
      Extent extent = Extent::empty();
      for (int at = bucket * bucket_size_; at < (bucket + 1) * bucket_size_; ++at) {
        const auto index = static_cast<uint32_t>(order[lesser(at, count_ - 1)]);
        const Point point = cloud[index];
        column(kX)[at] = point.x, column(kY)[at] = point.y, column(kZ)[at] = point.z;
        column(kDistance)[at] = first_distance(point);
        memcpy(column(kIndex) + at, &index, sizeof(index));
        extent.add(point);
      }
      extents_[bucket] = extent;
    }
  }

  Furthest update(int bucket, const Point& pick) const {
    const int begin = bucket * bucket_size_, end = begin + bucket_size_;
    float* distances = column(kDistance);
    Floats most{};
    for (int at = begin; at < end; at += kWidth) {
      const Floats dx = load(column(kX) + at) - pick.x, dy = load(column(kY) + at) - pick.y;
      const Floats dz = load(column(kZ) + at) - pick.z;
      const Floats fresh = dx * dx + dy * dy + dz * dz, old = load(distances + at), least = fresh < old ? fresh : old;
      store(distances + at, least);
      most = least > most ? least : most;
    }
    const float distance = fold_lanes(most, [](auto a, auto b) { return a > b ? a : b; });
    Indices lowest = Indices{} + INT32_MAX;
    for (int at = begin; at < end; at += kWidth) {
      const Indices indices = load(distances + at) == distance ? load_bytes<Indices>(column(kIndex) + at) : lowest;
      lowest = indices < lowest ? indices : lowest;
    }
    return {distance, fold_lanes(lowest, [](auto a, auto b) { return a < b ? a : b; })};
  }

  int count_;
  int bucket_size_;
  int buckets_;
  int64_t padded_;
  float* columns_;
  uint64_t* pairs_;
  Extent* extents_;
  Furthest* furthest_;
  float* gaps_;
};

}  // namespace

template <>
void sample_cpu<kIsa>(const Sampling& problem, Call& call) {
  const int workers = lesser(call.threads(), problem.batch);
  const Sampler sampler(problem, workers, call);
  if (!call.start("buckets")) return;
  parallel_tasks(workers, problem.batch, [&](int item, int worker) {
    sampler.of_worker(worker).sample(problem.cloud(item), problem.picks, problem.picks_of(item));
  });
}

}  // namespace fatops::detail::points
