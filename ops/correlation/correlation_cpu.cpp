// Vectors run along the rows. The operands are copied with zeros round each row, so that no inner loop tests a bound.
#include "core/simd.h"
#include "core/threads.h"
#include "correlation/problem.h"

namespace fatops::detail::cost_volume {
namespace {

// The sums that stay in registers: displacements along a row, and channels.
constexpr int kDisplacements = 9;
constexpr int kChannels = 8;

// Calls `body(item, y)` for `rows` rows of every item.
template <typename Body>
void for_each_row(const Problem& problem, int rows, int threads, const Body& body) {
  parallel_tasks(threads, int64_t{problem.shape.batch} * rows,
                 [&](int64_t task, int) { body(static_cast<int>(task / rows), static_cast<int>(task % rows)); });
}

// An operand as [N, H + 1, channels rounded up, zeros + W + zeros]. The last row stands for all outside the frame.
template <typename Real>
class Padded {
 public:
  Padded(const Problem& problem, const Frames& operand, Call& call)
      : problem_(problem),
        operand_(operand),
        pitch_(round_up(problem.shape.width, kWidth) + 2 * kWidth),
        row_size_(pitch_ * round_up(problem.channels, kChannels)),
        data_(operand ? call.scratch<Real>(row_size_ * problem.shape.batch * (problem.shape.height + 1)) : nullptr) {}

  void fill(int threads) const {
    if (!operand_) return;
    const FrameShape& shape = problem_.shape;
    for_each_row(problem_, shape.height + 1, threads, [&](int item, int y) {
      Real* to = row(item, y);
      memset(to - kWidth, 0, row_size_ * sizeof(Real));
      for (int64_t channel = 0; y < shape.height && channel < problem_.channels; ++channel) {
        const Real* from = operand_.of<Real>(item) + channel * shape.area() + y * shape.width;
        memcpy(to + channel * pitch_, from, shape.width * sizeof(Real));
      }
    });
  }

  // Column 0 of channel 0, for any `y`.
  Real* row(int item, int y) const {
    const int height = problem_.shape.height;
    return data_ + (int64_t{item} * (height + 1) + (y < 0 || y > height ? height : y)) * row_size_ + kWidth;
  }

  // Where in a row to load the vector that begins at any `x`.
  int column(int x) const { return lesser(greater(x, -kWidth), problem_.shape.width); }
  int64_t pitch() const { return pitch_; }

 private:
  static constexpr int kWidth = kLanes<Real>;

  const Problem& problem_;
  const Frames& operand_;
  int64_t pitch_;
  int64_t row_size_;
  Real* data_;
};

template <typename Real>
void correlate_row(const Problem& problem, const Padded<Real>& a, const Padded<Real>& b, int item, int y) {
  const int width = problem.shape.width;
  const int side = problem.side();
  const int64_t pitch = a.pitch();
  const int64_t end = problem.channels * pitch;
  const auto scale = static_cast<Real>(problem.scale);
  Real* volume = problem.volume.of<Real>(item) + y * width;
  for (int v = 0; v < side; ++v) {
    for (int first = 0; first < side; first += kDisplacements) {
      for (int x = 0; x < width; x += kLanes<Real>) {
        const Real* own = a.row(item, y) + x;
        const Real* others[kDisplacements];
        for (int u = 0; u < kDisplacements; ++u) {
          others[u] = b.row(item, y + problem.shift(v)) + b.column(x + problem.shift(first + u));
        }
        Vector<Real> sums[kDisplacements] = {};
        for (int64_t offset = 0; offset < end; offset += pitch) {
          const Vector<Real> factor = load(own + offset);
          for (int u = 0; u < kDisplacements; ++u) sums[u] = multiply_add(factor, load(others[u] + offset), sums[u]);
        }
        for (int u = 0; u < kDisplacements; ++u) {
          const int64_t plane = v * side + first + u;
          if (first + u < side) store(volume + plane * problem.shape.area() + x, sums[u] * scale, width - x);
        }
      }
    }
  }
}

// The vector that begins at any `x` of a row, with zeros outside it.
template <typename Real>
Vector<Real> load_clipped(const Real* row, int x, int width) {
  if (x >= 0 && x + kLanes<Real> <= width) return load(row + x);
  Real lanes[kLanes<Real>] = {};
  const int begin = greater(x, 0);
  const int end = lesser(x + kLanes<Real>, width);
  if (begin < end) memcpy(lanes + (begin - x), row + begin, (end - begin) * sizeof(Real));
  return load(lanes);
}

// Where the pooling leaves a pixel out, its gradient of 0 gives NaN with an operand that is not finite.
template <typename Real>
void redo_non_finite(const Problem& problem, const Pooling& pooling, bool mirrored, int item, int y, Real* row) {
  for (int channel = 0; channel < problem.channels; ++channel, row += problem.shape.area()) {
    for (int x = 0; x < problem.shape.width; ++x) {
      if (!__builtin_isfinite(row[x])) row[x] = gradient_at<Real>(problem, pooling, mirrored, item, channel, y, x);
    }
  }
}

// One row of the gradient of `a`, given `b`, or if `mirrored` the other way round. `factors` has a vector per plane.
template <typename Real>
void differentiate_row(const Problem& problem, const Pooling& pooling, const Padded<Real>& other, bool mirrored,
                       int item, int y, Vector<Real>* factors) {
  const FrameShape& shape = problem.shape;
  const int side = problem.side();
  const int64_t area = shape.area();
  const int64_t pitch = other.pitch();
  Real* gradient = (mirrored ? problem.grad_b : problem.grad_a).of<Real>(item) + y * shape.width;
  Vector<Real> total{};
  for (int x = 0; x < shape.width; x += kLanes<Real>) {
    for (int v = 0; v < side; ++v) {
      const int row = mirrored ? y + problem.shift(v) : y;
      for (int u = 0; u < side; ++u) {
        const int plane = mirrored ? problem.planes() - 1 - (v * side + u) : v * side + u;
        factors[v * side + u] = row < 0 || row >= shape.height
                                    ? Vector<Real>{}
                                    : load_clipped(problem.volume.of<Real>(item) + plane * area + row * shape.width,
                                                   mirrored ? x + problem.shift(u) : x, shape.width);
      }
    }
    for (int first = 0; first < problem.channels; first += kChannels) {
      Vector<Real> sums[kChannels] = {};
      for (int v = 0; v < side; ++v) {
        const Real* row = other.row(item, y + problem.shift(v)) + first * pitch;
        for (int u = 0; u < side; ++u) {
          const Real* from = row + other.column(x + problem.shift(u));
          const Vector<Real> factor = factors[v * side + u];
          for (int c = 0; c < kChannels; ++c) sums[c] = multiply_add(factor, load(from + c * pitch), sums[c]);
        }
      }
      for (int c = 0; c < kChannels; ++c) {
        if (first + c >= problem.channels) continue;
        store(gradient + (first + c) * area + x, sums[c] * static_cast<Real>(problem.scale), shape.width - x);
        total += sums[c];
      }
    }
  }
  if (pooling.has_gaps(shape) && !__builtin_isfinite(sum_lanes(total))) {
    redo_non_finite(problem, pooling, mirrored, item, y, gradient);
  }
}

template <typename Real>
void run_pooling(const Problem& problem, const Pooling& pooling, bool adjoint, int threads) {
  if (!pooling.output) return;
  const int64_t per_plane = pooling.elements(problem, adjoint) / problem.planes();
  for_each_row(problem, problem.planes(), threads, [&](int item, int plane) {
    for (int64_t index = plane * per_plane; index < (plane + 1) * per_plane; ++index) {
      adjoint ? pooling.spread<Real>(problem, item, index) : pooling.pool<Real>(problem, item, index);
    }
  });
}

template <typename Real>
void forward(const Problem& problem, const Pooling& pooling, Call& call) {
  const Padded<Real> a(problem, problem.a, call);
  const Padded<Real> b(problem, problem.b, call);
  if (!call.start(pooling.output ? "rows, pooled" : "rows")) return;
  a.fill(call.threads());
  b.fill(call.threads());
  for_each_row(problem, problem.shape.height, call.threads(),
               [&](int item, int y) { correlate_row(problem, a, b, item, y); });
  run_pooling<Real>(problem, pooling, false, call.threads());
}

template <typename Real>
void backward(const Problem& problem, const Pooling& pooling, Call& call) {
  const Padded<Real> a(problem, problem.a, call);
  const Padded<Real> b(problem, problem.b, call);
  auto* factors =
      static_cast<Vector<Real>*>(call.scratch_bytes(int64_t{problem.planes()} * call.threads(), kVectorBytes));
  if (!call.start(pooling.output ? "rows, pooled" : "rows")) return;
  a.fill(call.threads());
  b.fill(call.threads());
  run_pooling<Real>(problem, pooling, true, call.threads());
  const int height = problem.shape.height;
  parallel_tasks(call.threads(), int64_t{problem.shape.batch} * height, [&](int64_t task, int worker) {
    Vector<Real>* own_factors = factors + int64_t{worker} * problem.planes();
    if (problem.grad_a) differentiate_row(problem, pooling, b, false, task / height, task % height, own_factors);
    if (problem.grad_b) differentiate_row(problem, pooling, a, true, task / height, task % height, own_factors);
  });
}

}  // namespace

template <>
void forward_cpu<kIsa>(const Problem& problem, const Pooling& pooling, Call& call) {
  with_accumulator_type(problem.dtype,
                        [&](auto type) { forward<typename decltype(type)::Type>(problem, pooling, call); });
}

template <>
void backward_cpu<kIsa>(const Problem& problem, const Pooling& pooling, Call& call) {
  with_accumulator_type(problem.dtype,
                        [&](auto type) { backward<typename decltype(type)::Type>(problem, pooling, call); });
}

}  // namespace fatops::detail::cost_volume
