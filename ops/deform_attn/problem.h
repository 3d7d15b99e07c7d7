// A checked deformable-attention call with contiguous operands, and the per-sample maths that every kernel shares.
// Sharing it is what makes the CPU and the GPU put a sample that lies on a pixel border into the same cell.
#pragma once

#include <cmath>

#include "core/call.h"
#include "deform_attn/window.h"
#include "fatops/deform_attn.h"

namespace fatops::detail::deform_attn {

// Kernels count pixels, queries, points and a pixel's bytes in 32 bits. Products of these are 64-bit.
constexpr int64_t kMaxPixels = int64_t{1} << 30;
constexpr int64_t kMaxQueries = int64_t{1} << 27;
constexpr int64_t kMaxPointsPerHead = int64_t{1} << 24;
constexpr int64_t kMaxPixelChannels = int64_t{1} << 27;

// A level that cannot be sampled has height and width 0.
struct alignas(16) Level {
  int height;
  int width;
  int start;
  int points;
};

// An int32 or int64 table in device memory.
struct DeviceTable {
  const void* data = nullptr;
  bool is_int64 = false;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  FATOPS_INLINE int64_t at(int row, int column = 0) const {
    const int64_t index = row * row_stride + column * column_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

FATOPS_INLINE bool level_fits(int64_t height, int64_t width, int64_t start, int64_t pixels) {
  return height >= 0 && width >= 0 && start >= 0 && height <= pixels && width <= pixels && start <= pixels &&
         height * width <= pixels - start;
}

template <typename Real>
struct Pair {
  Real x;
  Real y;
};

// The four pixels round a sample. Corner 2r + s is `r` rows below and `s` columns right of `top_left`.
template <typename Real>
struct Cell {
  int top_left = 0;
  int row = 0;  // Of `top_left`, from -1.
  int column = 0;
  unsigned corners = 0;  // A bit for each corner that is on the map; none for a dead sample.
  Real a = 0;            // The sample's position in the cell, rightward and downward.
  Real b = 0;

  FATOPS_INLINE bool has(int corner) const { return (corners >> corner & 1) != 0; }
  FATOPS_INLINE int pixel(int corner, int width) const { return top_left + corner / 2 * width + corner % 2; }
  FATOPS_INLINE Real share(int corner) const { return (corner / 2 == 1 ? b : 1 - b) * (corner % 2 == 1 ? a : 1 - a); }
};

// The fused form's softmax over one head's logits, and sum(weight * d weight), which equals dot(grad_output, output).
template <typename Real>
struct Softmax {
  Real peak = 0;
  Real inverse_sum = 0;
  Real mean_gradient = 0;
};

// Names one sample. `query` counts over the batch too.
struct SampleId {
  int64_t query;
  int head;
  int point;
  int level;
};

struct Problem {
  int64_t batch;
  int pixels;
  int heads;
  int channels;
  int queries;
  int points;  // Per head, over all levels.
  int level_count;
  DType dtype;
  bool discrete;

  const void* value;
  AnyFloats locations;
  AnyFloats weights;

  AnyFloats references;  // Present in the fused form.
  int reference_levels;
  int reference_size;
  double box_scale;

  Window window;  // Present for DCNv3 and DCNv4, whose queries over the whole batch fit 31 bits.

  // A table that is present here replaces its fields of `levels`.
  DeviceTable device_shapes;
  DeviceTable device_starts;
  bool running_starts;
  bool must_cover;  // The levels' pixels must add up to `pixels`.
  Level levels[kMaxLevels];
  int first_points[kMaxLevels + 1];
  // Where all levels have the same few points, this divides by their number. Otherwise 0.
  int level_multiplier;
  static constexpr int kLevelShift = 20;

  FATOPS_INLINE bool has_plain_samples() const {
    return !references && !discrete && !window && locations.dtype == DType::f32 && weights.dtype == DType::f32;
  }
  FATOPS_INLINE int pixel_pitch() const { return heads * channels; }
  FATOPS_INLINE int64_t item(const SampleId& id) const { return id.query * heads + id.head; }
  FATOPS_INLINE int64_t sample(const SampleId& id) const { return item(id) * points + id.point; }
  // Methods serve windows only if `Windows` is set: as a mere branch, windows cost attention's kernels up to 13%.
  template <bool Windows>
  FATOPS_INLINE int64_t location_index(const SampleId& id) const {
    return Windows && window ? window.offsets.first(id.query, id.head) + 2 * int64_t{id.point} : 2 * sample(id);
  }
  template <bool Windows>
  FATOPS_INLINE int64_t weight_index(const SampleId& id) const {
    return Windows && window ? window.weights.first(id.query, id.head) + id.point : sample(id);
  }
  FATOPS_INLINE int64_t items() const { return batch * queries * heads; }
  // The offset in `value` of one head's channels at pixel 0.
  FATOPS_INLINE int64_t plane(int64_t image, int head) const { return (image * pixels * heads + head) * channels; }

  FATOPS_INLINE int level_of(int point) const {
    if (level_multiplier != 0) return point * level_multiplier >> kLevelShift;
    int level = 0;
    FATOPS_KEEP_LOOP
    for (int next = 1; next < level_count; ++next) level += point >= first_points[next] ? 1 : 0;
    return level;
  }

  FATOPS_INLINE int64_t reference_index(const SampleId& id) const {
    return (id.query * reference_levels + (reference_levels > 1 ? id.level : 0)) * reference_size;
  }

  template <typename Real, bool Windows = false>
  FATOPS_INLINE Pair<Real> stored_location(const SampleId& id) const {
    const int64_t index = location_index<Windows>(id);
    // A packed window's pairs are not aligned.
    return Windows && window ? Pair<Real>{locations.load<Real>(index), locations.load<Real>(index + 1)}
                             : load_pair<Real>(locations, index);
  }

  // In pixels.
  template <typename Real>
  FATOPS_INLINE Pair<Real> window_position(const SampleId& id, Pair<Real> offset) const {
    const auto query = static_cast<unsigned>(id.query), tap = static_cast<unsigned>(window.tap_of(id.point));
    const unsigned row = query / window.columns.outputs, tap_column = tap / window.rows.kernel_size;
    const auto scale = static_cast<Real>(window.scale);
    return {window.columns.position(static_cast<int>(query - row * window.columns.outputs),
                                    static_cast<int>(tap_column), offset.x, scale),
            window.rows.position(static_cast<int>(row % window.rows.outputs),
                                 static_cast<int>(tap - tap_column * window.rows.kernel_size), offset.y, scale)};
  }

  // In the fused form, d location / d offset.
  template <typename Real>
  FATOPS_INLINE Pair<Real> offset_scale(const SampleId& id, const Level& level) const {
    if (reference_size == 2) return {1 / static_cast<Real>(level.width), 1 / static_cast<Real>(level.height)};
    const Pair<Real> size = load_pair<Real>(references, reference_index(id) + 2);
    const Real scale = static_cast<Real>(box_scale) / static_cast<Real>(level.points);
    return {size.x * scale, size.y * scale};
  }

  template <typename Real, bool Windows = false>
  FATOPS_INLINE Cell<Real> cell(const SampleId& id, const Level& level, Pair<Real> stored) const {
    if (references) {
      const Pair<Real> centre = load_pair<Real>(references, reference_index(id));
      if (reference_size == 2) {
        stored = {centre.x + stored.x / static_cast<Real>(level.width),
                  centre.y + stored.y / static_cast<Real>(level.height)};
      } else {
        const Pair<Real> scale = offset_scale<Real>(id, level);
        stored = {centre.x + unfused_product(stored.x, scale.x), centre.y + unfused_product(stored.y, scale.y)};
      }
    }
    return cell_at(level, Windows && window ? window_position(id, stored) : position_of(level, stored, discrete),
                   discrete);
  }

  // In pixels.
  template <typename Real>
  static FATOPS_INLINE Pair<Real> position_of(const Level& level, Pair<Real> location, bool discrete = false) {
    const Real half = discrete ? Real{-0.5} : Real{0.5};
    return {unfused_product(location.x, static_cast<Real>(level.width)) - half,
            unfused_product(location.y, static_cast<Real>(level.height)) - half};
  }

  template <typename Real>
  static FATOPS_INLINE Cell<Real> cell_at(const Level& level, Pair<Real> position, bool discrete = false) {
    const auto width = static_cast<Real>(level.width);
    const auto height = static_cast<Real>(level.height);
    const auto [x, y] = position;
    Cell<Real> cell;
    if (level.width == 0) return cell;
    if (discrete) {
      cell.column = x > 0 ? lesser(static_cast<int>(lesser(x, width)), level.width - 1) : 0;
      cell.row = y > 0 ? lesser(static_cast<int>(lesser(y, height)), level.height - 1) : 0;
      cell.corners = 1;
    } else if (x > -1 && x < width && y > -1 && y < height) {
      cell.column = floor_to_int(x);
      cell.row = floor_to_int(y);
      cell.a = x - static_cast<Real>(cell.column);
      cell.b = y - static_cast<Real>(cell.row);
      const unsigned columns = (cell.column >= 0 ? 5U : 0U) | (cell.column + 1 < level.width ? 10U : 0U);
      cell.corners = columns & ((cell.row >= 0 ? 3U : 0U) | (cell.row + 1 < level.height ? 12U : 0U));
    }
    cell.top_left = level.start + cell.row * level.width + cell.column;
    return cell;
  }

  template <typename Real, bool Windows = false>
  FATOPS_INLINE Cell<Real> cell(const SampleId& id, const Level& level) const {
    return cell<Real, Windows>(id, level, stored_location<Real, Windows>(id));
  }

  template <typename Real>
  FATOPS_INLINE Real weight(Real stored, const Softmax<Real>& softmax) const {
    return references ? exponential(stored - softmax.peak) * softmax.inverse_sum : stored;
  }

  template <bool Windows = false, typename Real>
  FATOPS_INLINE Real weight(const SampleId& id, const Softmax<Real>& softmax) const {
    return weight(weights.load<Real>(weight_index<Windows>(id)), softmax);
  }

  static FATOPS_INLINE float exponential(float x) { return ::expf(x); }
  static FATOPS_INLINE double exponential(double x) { return ::exp(x); }

 private:
  template <typename Real>
  static FATOPS_INLINE int floor_to_int(Real x) {
#ifdef __CUDA_ARCH__
    return static_cast<int>(::floor(x));
#else
    return x < 0 ? -1 : static_cast<int>(x);  // x > -1, and baseline x86-64 has no floor instruction.
#endif
  }

  template <typename Real>
  static FATOPS_INLINE Pair<Real> load_pair(const AnyFloats& array, int64_t index) {
#ifdef __CUDA_ARCH__
    if (array.dtype == DType::f32) {
      const float2 pair = __ldg(static_cast<const float2*>(array.data) + (index >> 1));
      return {pair.x, pair.y};
    }
#endif
    return {array.load<Real>(index), array.load<Real>(index + 1)};
  }
};

// The backward pass's own operands. Absent results are null.
struct Gradients {
  const void* grad_output;
  const void* output;
  void* value;
  AnyFloats locations;
  AnyFloats weights;
  AnyFloats references;
  void* raw_locations;  // Scratch for d location, in the accumulator type, from which `references` is summed.

  FATOPS_INLINE bool wants_samples() const { return locations || weights || references; }

  // `products` holds dot(grad_output, pixel) for each corner of the sample, and anything for those off the map.
  template <bool Windows = false, typename Real>
  FATOPS_INLINE void store_sample(const Problem& problem, const SampleId& id, const Level& level,
                                  const Cell<Real>& cell, Real weight, const Softmax<Real>& softmax,
                                  const Real (&products)[4]) const {
    const Real dots[] = {cell.has(0) ? products[0] : 0, cell.has(1) ? products[1] : 0, cell.has(2) ? products[2] : 0,
                         cell.has(3) ? products[3] : 0};
    const bool is_window = Windows && problem.window;
    const int64_t sample = problem.weight_index<Windows>(id);
    const Real top = (1 - cell.a) * dots[0] + cell.a * dots[1];
    const Real bottom = (1 - cell.a) * dots[2] + cell.a * dots[3];
    const Real of_weight = cell.corners != 0 ? (1 - cell.b) * top + cell.b * bottom : 0;
    if (weights) weights.store(sample, problem.references ? weight * (of_weight - softmax.mean_gradient) : of_weight);

    Pair<Real> raw{0, 0};
    Pair<Real> stored{0, 0};
    if (cell.corners != 0 && !problem.discrete) {
      const Real slope = (1 - cell.b) * (dots[1] - dots[0]) + cell.b * (dots[3] - dots[2]);
      Pair<Real> pixels{static_cast<Real>(level.width), static_cast<Real>(level.height)};  // For each unit.
      if (is_window) pixels.x = pixels.y = static_cast<Real>(problem.window.scale);
      raw = {weight * pixels.x * slope, weight * pixels.y * (bottom - top)};
      stored = raw;
      if (problem.references) {
        const Pair<Real> scale = problem.offset_scale<Real>(id, level);
        stored = {raw.x * scale.x, raw.y * scale.y};
      }
    }
    if (references) static_cast<Pair<Real>*>(raw_locations)[sample] = raw;
    if (!locations) return;
#ifdef __CUDA_ARCH__
    if (locations.dtype == DType::f32 && !is_window) {
      static_cast<float2*>(locations.data)[sample] = make_float2(stored.x, stored.y);
      return;
    }
#endif
    const int64_t index = problem.location_index<Windows>(id);
    locations.store(index, stored.x);
    locations.store(index + 1, stored.y);
    const bool is_last = is_window && id.point + 1 == problem.points && id.head + 1 == problem.heads;
    const int padding = is_last ? problem.window.padding : 0;
    FATOPS_KEEP_LOOP
    for (int after = 1; after <= padding; ++after) weights.store(sample + after, Real{0});
  }

  // Writes element `index` of `references`, once `raw_locations` is complete.
  template <typename Real>
  FATOPS_INLINE void store_reference(const Problem& problem, int64_t index) const {
    const auto field = static_cast<int>(index % problem.reference_size);
    const int64_t row = index / problem.reference_size;
    const int first = static_cast<int>(row % problem.reference_levels);
    const int last = problem.reference_levels > 1 ? first + 1 : problem.level_count;
    Real sum = 0;
    for (int head = 0; head < problem.heads; ++head) {
      for (int level = first; level < last; ++level) {
        FATOPS_KEEP_LOOP
        for (int point = problem.first_points[level]; point < problem.first_points[level + 1]; ++point) {
          const int64_t at = 2 * problem.sample({row / problem.reference_levels, head, point, level}) + field % 2;
          const Real raw = static_cast<const Real*>(raw_locations)[at];
          const Real scale = static_cast<Real>(problem.box_scale) / static_cast<Real>(problem.levels[level].points);
          // A dead sample's offset may be infinite, and must still add nothing.
          sum += field < 2 || raw == 0 ? raw : raw * problem.locations.load<Real>(at) * scale;
        }
      }
    }
    references.store(index, sum);
  }
};

template <Isa>
void forward_cpu(const Problem& problem, void* output, Call& call);
template <Isa>
void backward_cpu(const Problem& problem, const Gradients& gradients, Call& call);

void forward_cuda(const Problem& problem, void* output, Call& call);
void backward_cuda(const Problem& problem, const Gradients& gradients, Call& call);

// For the fronts. The first two end the call.
Status run_forward(const Problem& problem, void* output, Call& call);
Status run_backward(const Problem& problem, const Gradients& gradients, Call& call);
void check_gradient(const char* name, const View& gradient, const View& operand);

}  // namespace fatops::detail::deform_attn
