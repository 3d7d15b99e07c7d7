// The weights of a run of pixels are worked out once and then serve every channel. A row of a 4 x 4 filter is one
// vector. Other sizes, and pixels whose taps are clamped, go tap by tap.
#include "core/simd.h"
#include "core/threads.h"
#include "filter_interpolation/problem.h"

namespace fatops::detail::interpolation {
namespace {

// Their weights take half of a 32 KB cache in fp32.
constexpr int kRunLength = 256;

// In place of the pixel under the first tap, where the taps are not four whole vectors.
constexpr int kTapByTap = -1;
constexpr int kCopy = -2;

template <typename Real>
using Quad = typename VectorOf<Real, kFastSize>::Type;

// Up to kRunLength pixels of one row.
template <typename Real>
class Run {
 public:
  Run(const Problem& problem, int item, int y, int left)
      : problem_(problem),
        item_(item),
        y_(y),
        left_(left),
        first_(y * problem.shape.width + left),
        length_(lesser(kRunLength, problem.shape.width - left)),
        area_(problem.shape.area()),
        width_(problem.shape.width),
        filter_(problem.filter.of<Real>(item) + first_) {
    for (int index = 0; index < length_; ++index) {
      const Footprint<Real> taps = footprint(index);
      const bool whole = taps.valid && problem.size == kFastSize && taps.left >= 0 && taps.top >= 0 &&
                         taps.left + kFastSize <= width_ && taps.top + kFastSize <= problem.shape.height;
      corners_[index] = whole ? taps.top * width_ + taps.left : taps.valid ? kTapByTap : kCopy;
      if (!whole) continue;
      const Quad<Real> shares{taps.column_share(0), taps.column_share(1), taps.column_share(2), taps.column_share(3)};
      for (int j = 0; j < kFastSize; ++j) {
        const Real* row = filter_ + j * kFastSize * area_ + index;
        weights_[index][j] =
            taps.row_share(j) * shares * Quad<Real>{row[0], row[area_], row[2 * area_], row[3 * area_]};
      }
    }
  }

  void interpolate(int channel) const {
    const Real* image = problem_.image.of<Real>(item_) + channel * area_;
    Real* output = problem_.output.of<Real>(item_) + channel * area_ + first_;
    if (channel + 1 < problem_.channels) prefetch(image + area_, output + area_);
    for (int index = 0; index < length_; ++index) {
      if (corners_[index] >= 0) {
        const auto term = [&](int j) { return weights_[index][j] * row_of(image, index, j); };
        output[index] = sum_lanes((term(0) + term(1)) + (term(2) + term(3)));
      } else {
        Real sum = 0;
        for_each_tap(index, [&](int pixel, Real weight) { sum += weight * image[pixel]; });
        output[index] = sum;
      }
    }
  }

  void add_to_image_gradient(int channel) const {
    const Real* grad = problem_.grad_output.of<Real>(item_) + channel * area_ + first_;
    Real* sums = problem_.grad_image.of<Real>(item_) + channel * area_;
    if (channel + 1 < problem_.channels) prefetch(sums + area_, grad + area_);
    // Neighbours overlap in part, and a load would have to wait for such a store to reach the cache.
    constexpr int kApart = 2 * kFastSize;
    for (int phase = 0; phase < kApart; ++phase) {
      for (int index = phase; index < length_; index += kApart) {
        const Real factor = grad[index];
        if (corners_[index] < 0) {
          for_each_tap(index, [&](int pixel, Real weight) { sums[pixel] += weight * factor; });
          continue;
        }
        Real* corner = sums + corners_[index];
        for (int j = 0; j < kFastSize; ++j) {
          const Quad<Real> row = load_bytes<Quad<Real>>(corner + j * width_) + factor * weights_[index][j];
          memcpy(corner + j * width_, &row, sizeof(row));
        }
      }
    }
  }

  void differentiate_taps() const {
    const Real* image = problem_.image.of<Real>(item_);
    const Real* grad = problem_.grad_output.of<Real>(item_) + first_;
    Quad<Real> products[kRunLength][kFastSize] = {};
    for (int channel = 0; channel < problem_.channels; ++channel) {
      for (int index = 0; index < length_; ++index) {
        if (corners_[index] < 0) continue;
        for (int j = 0; j < kFastSize; ++j) {
          products[index][j] += grad[channel * area_ + index] * row_of(image + channel * area_, index, j);
        }
      }
    }
    for (int index = 0; index < length_; ++index) {
      const Footprint<Real> taps = footprint(index);
      TapGradients<Real> gradients(problem_, item_, first_ + index);
      for (int j = 0; j < problem_.size; ++j) {
        for (int i = 0; i < problem_.size; ++i) {
          Real product = corners_[index] >= 0 ? products[index][j][i] : 0;
          for (int channel = 0; corners_[index] == kTapByTap && channel < problem_.channels; ++channel) {
            product += grad[channel * area_ + index] * image[channel * area_ + taps.pixel(problem_.shape, j, i)];
          }
          gradients.add(taps, j, i, gradients.coefficient(j, i), product);
        }
      }
      gradients.finish();
    }
  }

 private:
  Footprint<Real> footprint(int index) const { return {problem_, problem_.size, item_, left_ + index, y_}; }

  // A run is too short for the processor to notice that it is a stream.
  void prefetch(const Real* plane, const Real* run) const {
    for (int index = 0; index < length_; index += 64 / sizeof(Real)) {
      __builtin_prefetch(run + index);
      for (int j = 0; corners_[index] >= 0 && j < kFastSize; ++j)
        __builtin_prefetch(plane + corners_[index] + j * width_);
    }
  }

  Quad<Real> row_of(const Real* plane, int index, int j) const {
    return load_bytes<Quad<Real>>(plane + corners_[index] + j * width_);
  }

  // Calls `body(pixel, weight)`. A pixel that copies has one tap.
  template <typename Body>
  void for_each_tap(int index, const Body& body) const {
    if (corners_[index] == kCopy) return body(first_ + index, 1);
    const Footprint<Real> taps = footprint(index);
    for (int j = 0; j < problem_.size; ++j) {
      for (int i = 0; i < problem_.size; ++i) {
        body(taps.pixel(problem_.shape, j, i), taps.share(j, i) * filter_[(j * problem_.size + i) * area_ + index]);
      }
    }
  }

  const Problem& problem_;
  int item_;
  int y_;
  int left_;
  int first_;
  int length_;
  int64_t area_;
  int64_t width_;
  const Real* filter_;
  int corners_[kRunLength];  // The pixel under the first tap.
  Quad<Real> weights_[kRunLength][kFastSize];
};

template <typename Real, typename Body>
void for_each_run(const Problem& problem, int item, int y, const Body& body) {
  for (int left = 0; left < problem.shape.width; left += kRunLength) body(Run<Real>(problem, item, y, left));
}

template <typename Real, typename Body>
void for_each_run_in_parallel(const Problem& problem, int threads, const Body& body) {
  constexpr int64_t kRowsPerTask = 8;
  const int height = problem.shape.height;
  parallel_ranges(threads, int64_t{problem.shape.batch} * height, kRowsPerTask, [&](int64_t begin, int64_t end, int) {
    for (auto row = static_cast<int>(begin); row < end; ++row) {
      for_each_run<Real>(problem, row / height, row % height, body);
    }
  });
}

// A task owns whole planes, so no sum depends on the number of threads.
template <typename Real>
void differentiate_image(const Problem& problem, int threads) {
  constexpr int kMostChannels = 32;
  const FrameShape& shape = problem.shape;
  const int parts = round_up(ceil_div(problem.channels, kMostChannels), ceil_div(threads, shape.batch));
  parallel_tasks(threads, int64_t{shape.batch} * parts, [&](int64_t task, int) {
    const auto item = static_cast<int>(task / parts);
    const int64_t begin = task % parts * problem.channels / parts;
    const int64_t end = (task % parts + 1) * problem.channels / parts;
    if (begin == end) return;
    memset(problem.grad_image.of<Real>(item) + begin * shape.area(), 0, (end - begin) * shape.area() * sizeof(Real));
    for (int y = 0; y < shape.height; ++y) {
      for_each_run<Real>(problem, item, y, [&](const Run<Real>& run) {
        for (int64_t channel = begin; channel < end; ++channel) run.add_to_image_gradient(channel);
      });
    }
  });
}

}  // namespace

template <>
void forward_cpu<kIsa>(const Problem& problem, Call& call) {
  if (!call.start("runs")) return;
  with_accumulator_type(problem.dtype, [&](auto type) {
    for_each_run_in_parallel<typename decltype(type)::Type>(problem, call.threads(), [&](const auto& run) {
      for (int channel = 0; channel < problem.channels; ++channel) run.interpolate(channel);
    });
  });
}

template <>
void backward_cpu<kIsa>(const Problem& problem, Call& call) {
  if (!call.start("runs") || problem.shape.pixels() == 0) return;
  with_accumulator_type(problem.dtype, [&](auto type) {
    using Real = typename decltype(type)::Type;
    if (problem.grad_image) differentiate_image<Real>(problem, call.threads());
    if (!problem.grad_flow && !problem.grad_filter) return;
    for_each_run_in_parallel<Real>(problem, call.threads(), [](const Run<Real>& run) { run.differentiate_taps(); });
  });
}

}  // namespace fatops::detail::interpolation
