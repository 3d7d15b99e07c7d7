// Locates samples for the CPU kernels, a vector at a time. A batch is located while the one before it is summed, so
// that its pixels are on their way into the cache.
#pragma once

#include "core/simd_math.h"
#include "deform_attn/problem.h"

namespace fatops::detail::deform_attn {
inline namespace FATOPS_ISA {

constexpr int kBatch = 16;

// A usual head is two cache lines.
template <typename T>
FATOPS_INLINE void prefetch_pixel(const T* pixel, int channels) {
  __builtin_prefetch(pixel, 0, 2);
  __builtin_prefetch(pixel + greater(channels - 1, 0), 0, 2);
}

// One head's pixels.
template <typename T>
struct Plane {
  const T* data;
  int64_t pitch;
  const T* zeros;  // Stands in for a pixel off the map, so that the sums need no branch.
  bool cached;
};

// Consecutive points of one head of one query.
template <typename T>
struct Batch {
  using Real = Accumulator<T>;
  using Index = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

  alignas(64) Real weights[kBatch];
  alignas(64) Real a[kBatch];
  alignas(64) Real b[kBatch];
  alignas(64) Index top_left[kBatch];
  alignas(64) Index corners[kBatch];
  alignas(64) Real shares[4][kBatch];  // With the weight; 0 off the map.
  const T* pixels[4][kBatch];
  const Index* widths;
  SampleId first;
  int count;
  Softmax<Real> softmax;

  FATOPS_INLINE int64_t pixel(int corner, int index) const {
    return top_left[index] + corner / 2 * widths[index] + corner % 2;
  }

  // A corner's row of a plane, or `off_map`. It selects by a mask: on a small map a branch is too hard to predict.
  template <typename Element>
  FATOPS_INLINE Element* row_of(int corner, int index, Element* plane, int64_t pitch, Element* off_map) const {
    const auto row = reinterpret_cast<intptr_t>(plane + pixel(corner, index) * pitch);
    const auto other = reinterpret_cast<intptr_t>(off_map);
    return reinterpret_cast<Element*>(other + ((row - other) & -static_cast<intptr_t>(corners[index] >> corner & 1)));
  }

  FATOPS_INLINE Cell<Real> cell(int index) const {
    return {static_cast<int>(top_left[index]), 0, 0, static_cast<unsigned>(corners[index]), a[index], b[index]};
  }
};

template <typename Real>
class Locator {
  using Index = typename Batch<Real>::Index;
  using Indices = typename VectorOf<Index, kLanes<Real>>::Type;

 public:
  Locator(const Problem& problem, Call& call)
      : problem_(problem),
        padded_(round_up<int64_t>(problem.points, kBatch)),
        tables_(call.scratch<Index>(3 * padded_)),
        zeros_(call.scratch<Real>(problem.channels)) {}

  // After the call has started. Spreads the levels over their points; the padding has empty maps.
  void prepare() const {
    memset(zeros_, 0, problem_.channels * sizeof(Real));
    for (int point = 0; point < padded_; ++point) {
      const Level level = point < problem_.points ? problem_.levels[problem_.level_of(point)] : Level{};
      tables_[point] = level.width;
      tables_[padded_ + point] = level.height;
      tables_[2 * padded_ + point] = level.start;
    }
  }

  const void* zeros() const { return zeros_; }

  // Calls `body(batch)` for one head of the queries in [begin, end), in order, and at least once for each.
  template <typename T, typename Body>
  void for_batches(Plane<T> plane, int head, int64_t begin, int64_t end, const Body& body) const {
    Batch<T> batches[2];
    int64_t located = 0;
    for (int64_t query = begin; query < end; ++query) {
      const Softmax<Real> softmax = softmax_of(problem_.item({query, head, 0, 0}));
      for (int point = 0; point == 0 || point < problem_.points; point += kBatch) {
        Batch<T>& batch = batches[located % 2];
        batch.first = {query, head, point, 0};
        batch.count = lesser(kBatch, problem_.points - point);
        batch.softmax = softmax;
        find_weights(batch);
        find_cells(batch);
        find_pixels(plane, batch);
        if (++located > 1) body(batches[located % 2]);
      }
    }
    if (located > 0) body(batches[(located - 1) % 2]);
  }

 private:
  // Lanes from `count` on get `padding`.
  FATOPS_INLINE Vector<Real> load_weights(int64_t first, int count, Real padding) const {
    const AnyFloats& weights = problem_.weights;
    if (count >= kLanes<Real> && weights.dtype == accumulator_dtype(problem_.dtype))
      return load(static_cast<const Real*>(weights.data) + first);
    Real values[kLanes<Real>];
    for (int lane = 0; lane < kLanes<Real>; ++lane)
      values[lane] = lane < count ? weights.load<Real>(first + lane) : padding;
    return load(values);
  }

  Softmax<Real> softmax_of(int64_t item) const {
    Softmax<Real> softmax;
    if (!problem_.references) return softmax;
    const auto logits = [&](int point) {
      return load_weights(item * problem_.points + point, problem_.points - point, -INFINITY);
    };
    const auto larger = [](auto a, auto b) { return a < b ? b : a; };
    Vector<Real> peaks = splat<Real>(-INFINITY), sums{};
    for (int point = 0; point < problem_.points; point += kLanes<Real>) peaks = larger(peaks, logits(point));
    softmax.peak = fold_lanes(peaks, larger);
    for (int point = 0; point < problem_.points; point += kLanes<Real>)
      sums += VectorMath::exp(logits(point) - softmax.peak);
    softmax.inverse_sum = 1 / sum_lanes(sums);
    return softmax;
  }

  template <typename T>
  void find_weights(Batch<T>& batch) const {
    for (int index = 0; index < batch.count; index += kLanes<Real>) {
      Vector<Real> weights =
          load_weights(problem_.weight_index<true>(batch.first) + index, batch.count - index, batch.softmax.peak);
      if (problem_.references) weights = VectorMath::exp(weights - batch.softmax.peak) * batch.softmax.inverse_sum;
      store(batch.weights + index, weights);
    }
  }

  // Turns the fused form's offsets into locations.
  template <typename T>
  void add_references(const Batch<T>& batch, Real* u, Real* v) const {
    SampleId id = batch.first;
    const int end = id.point + batch.count;
    for (; id.point < end; ++id.level) {
      const int first = id.point - batch.first.point,
                last = lesser(problem_.first_points[id.level + 1], end) - batch.first.point;
      if (last <= first) continue;
      const Level& level = problem_.levels[id.level];
      const Real x = problem_.references.load<Real>(problem_.reference_index(id));
      const Real y = problem_.references.load<Real>(problem_.reference_index(id) + 1);
      const bool boxes = problem_.reference_size == 4;
      const Pair<Real> scale = boxes ? problem_.offset_scale<Real>(id, level) : Pair<Real>{};
      for (int index = first; index < last; ++index) {
        u[index] = x + (boxes ? u[index] * scale.x : u[index] / static_cast<Real>(level.width));
        v[index] = y + (boxes ? v[index] * scale.y : v[index] / static_cast<Real>(level.height));
      }
      id.point += last - first;
    }
  }

  // Turns a window's offsets into positions.
  template <typename T>
  void add_taps(const Batch<T>& batch, Real* u, Real* v) const {
    SampleId id = batch.first;
    for (int index = 0; index < batch.count; ++index, ++id.point) {
      const Pair<Real> position = problem_.window_position<Real>(id, {u[index], v[index]});
      u[index] = position.x;
      v[index] = position.y;
    }
  }

  // Problem::cell, with the same roundings.
  template <typename T>
  void find_cells(Batch<T>& batch) const {
    alignas(64) Real u[kBatch] = {};
    alignas(64) Real v[kBatch] = {};
    with_float_type(problem_.locations.dtype, [&](auto type) {
      const auto* pairs = static_cast<const typename decltype(type)::Type*>(problem_.locations.data) +
                          problem_.location_index<true>(batch.first);
      for (ptrdiff_t index = 0; index < batch.count; ++index) {
        u[index] = static_cast<Real>(widen(pairs[2 * index]));
        v[index] = static_cast<Real>(widen(pairs[2 * index + 1]));
      }
    });
    if (problem_.references) add_references(batch, u, v);
    if (problem_.window) add_taps(batch, u, v);

    for (int index = 0; index < batch.count; index += kLanes<Real>) {
      const Index* table = tables_ + batch.first.point + index;
      const auto width = load_bytes<Indices>(table);
      const auto height = load_bytes<Indices>(table + padded_);
      const Vector<Real> x = load(u + index) * to_real(width), y = load(v + index) * to_real(height);
      const Cells cells = problem_.window     ? cells_at(load(u + index), load(v + index), width, height)
                          : problem_.discrete ? nearest_pixels(x + Real{0.5}, y + Real{0.5}, width, height)
                                              : cells_at(x - Real{0.5}, y - Real{0.5}, width, height);
      const Indices top_left = load_bytes<Indices>(table + 2 * padded_) + cells.row * width + cells.column;
      store(batch.a + index, cells.a);
      store(batch.b + index, cells.b);
      memcpy(batch.corners + index, &cells.corners, sizeof(Indices));
      memcpy(batch.top_left + index, &top_left, sizeof(Indices));
    }
  }

  struct Cells {
    Indices column;
    Indices row;
    Indices corners;
    Vector<Real> a;
    Vector<Real> b;
  };

  static FATOPS_INLINE Cells cells_at(Vector<Real> x, Vector<Real> y, Indices width, Indices height) {
    const auto live = (x > -1) & (x < to_real(width)) & (y > -1) & (y < to_real(height)) & (width > 0);
    x = live ? x : Vector<Real>{};
    y = live ? y : Vector<Real>{};
    const Indices column = x < 0 ? Indices{} - 1 : __builtin_convertvector(x, Indices);
    const Indices row = y < 0 ? Indices{} - 1 : __builtin_convertvector(y, Indices);
    const Indices corners =
        live & (((column >= 0) & 5) | ((column + 1 < width) & 10)) & (((row >= 0) & 3) | ((row + 1 < height) & 12));
    return {column, row, corners, x - to_real(column), y - to_real(row)};
  }

  static FATOPS_INLINE Cells nearest_pixels(Vector<Real> x, Vector<Real> y, Indices width, Indices height) {
    const auto nearest = [](Vector<Real> position, Indices size) {
      position = position > 0 ? position : Vector<Real>{};
      const auto index = __builtin_convertvector(to_real(size) < position ? to_real(size) : position, Indices);
      return index < size ? index : size - 1;
    };
    return {nearest(x, width), nearest(y, height), (width > 0) & 1, Vector<Real>{}, Vector<Real>{}};
  }

  template <typename T>
  void find_pixels(Plane<T> plane, Batch<T>& batch) const {
    batch.widths = tables_ + batch.first.point;
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      for (int index = 0; index < batch.count; index += kLanes<Real>) {
        const Vector<Real> a = load(batch.a + index);
        const Vector<Real> b = load(batch.b + index);
        const Vector<Real> share =
            load(batch.weights + index) * ((corner / 2 == 1 ? b : 1 - b) * (corner % 2 == 1 ? a : 1 - a));
        store(batch.shares[corner] + index,
              (load_bytes<Indices>(batch.corners + index) & 1 << corner) != 0 ? share : Vector<Real>{});
      }
      for (int index = 0; index < batch.count; ++index)
        batch.pixels[corner][index] = batch.row_of(corner, index, plane.data, plane.pitch, plane.zeros);
      for (int index = 0; !plane.cached && index < batch.count; ++index) {
        prefetch_pixel(batch.pixels[corner][index], problem_.channels);
      }
    }
  }

  static FATOPS_INLINE Vector<Real> to_real(Indices values) { return __builtin_convertvector(values, Vector<Real>); }

  const Problem& problem_;
  int64_t padded_;
  Index* tables_;  // Each point's width, then height, then start.
  Real* zeros_;
};

}  // namespace FATOPS_ISA
}  // namespace fatops::detail::deform_attn
