// Checked calls. Small operands are contiguous and in the accumulator type, and images have their channels last.
#pragma once

#include <cmath>

#include "core/call.h"
#include "fatops/modulated_conv2d.h"

namespace fatops::detail::modulated {

// An optional array of the accumulator type.
struct Reals {
  void* data = nullptr;

  FATOPS_INLINE explicit operator bool() const { return data != nullptr; }

  template <typename Real>
  FATOPS_INLINE Real* as() const {
    return static_cast<Real*>(data);
  }

  template <typename Real>
  FATOPS_INLINE Real at(int64_t index, Real if_absent) const {
    return data != nullptr ? as<Real>()[index] : if_absent;
  }
};

struct WeightProblem {
  static constexpr int kTapsAtOnce = 9;  // The loads of a 3 x 3 kernel are in flight together.

  int64_t batch, outputs, inputs;
  int64_t padded_outputs, padded_inputs;
  int64_t taps;
  bool demodulate, flip;
  double epsilon;
  Reals weight, styles, input_gain, input_scale, output_scale;
  AnyFloats shared;
  int64_t output_stride, input_stride, tap_stride;  // Of `shared`.

  // What an image's styles are divided by, given their largest magnitude.
  template <typename Real>
  FATOPS_INLINE Real style_divisor(Real largest) const {
    return largest > (demodulate ? 0 : 1) && largest < INFINITY ? largest : 1;
  }

  // What an output channel's weights are divided by, given the sum of their squares.
  template <typename Real>
  FATOPS_INLINE Real weight_divisor(Real energy) const {
    return demodulate && energy > 0 && energy < INFINITY ? static_cast<Real>(::sqrt(double{energy})) : 1;
  }

  // `energy` is the sum of the squares of the modulated weights.
  template <typename Real>
  FATOPS_INLINE Real output_scale_of(Real divisors, Real energy) const {
    return demodulate ? divisors / static_cast<Real>(::sqrt(energy + epsilon)) : divisors;
  }

  template <typename Real>
  FATOPS_INLINE Real tap_of(int64_t output, int64_t input, int64_t tap) const {
    return weight.as<Real>()[(output * inputs + input) * taps + tap];
  }

  template <typename Real>
  FATOPS_INLINE Real energy_of(int64_t output, int64_t input) const {
    Real sum = 0;
    for (int64_t first = 0; first < taps; first += kTapsAtOnce) {
      for (int index = 0; index < kTapsAtOnce; ++index) {
        const Real value = first + index < taps ? tap_of<Real>(output, input, first + index) : 0;
        sum += value * value;
      }
    }
    return sum;
  }

  template <typename Real>
  FATOPS_INLINE void write_shared(int64_t output, int64_t input, Real divisor) const {
    const bool inside = output < outputs && input < inputs;
    const Real factor = input_gain.at<Real>(0, 1) / divisor;
    for (int64_t first = 0; first < taps; first += kTapsAtOnce) {
      Real values[kTapsAtOnce] = {};
      for (int index = 0; index < kTapsAtOnce; ++index) {
        if (inside && first + index < taps) values[index] = tap_of<Real>(output, input, first + index) * factor;
      }
      for (int index = 0; index < kTapsAtOnce; ++index) {
        const int64_t tap = flip ? taps - 1 - first - index : first + index;
        if (first + index < taps)
          shared.store(output * output_stride + input * input_stride + tap * tap_stride, values[index]);
      }
    }
  }
};

constexpr int kBlurTaps = 4;

// NaN passes through.
template <typename Real>
FATOPS_INLINE Real clamped(Real value, Real limit) {
  return ::fabs(value) > limit ? static_cast<Real>(::copysign(limit, value)) : value;
}

template <typename Real>
struct Rectifier {
  Real slope;
  Real clamp;

  FATOPS_INLINE Real operator()(Real value) const { return clamped(value < 0 ? value * slope : value, clamp); }
};

struct Problem {
  int64_t batch, channels, colours;
  int input_height, input_width, height, width;
  ModulatedActivationParams params;
  AnyFloats x, y;
  bool x_is_planar;  // Then x is contiguous, and is only multiplied by `scale`.
  Reals blur, scale, noise, noise_strength, bias, next_scale, rgb_weight, rgb_styles, rgb_bias, rgb_base, rgb;
  int64_t noise_stride;  // From image to image.

  FATOPS_INLINE int64_t pixels() const { return int64_t{height} * width; }

  template <typename Real>
  FATOPS_INLINE Rectifier<Real> rectifier() const {
    return {static_cast<Real>(params.slope), static_cast<Real>(params.clamp)};
  }

  // As it is applied.
  template <typename Real>
  FATOPS_INLINE Real tap(int row, int column) const {
    return blur.as<Real>()[kBlurTaps * kBlurTaps - 1 - row * kBlurTaps - column] * static_cast<Real>(params.blur_gain);
  }

  template <typename Real>
  FATOPS_INLINE Real noise_at(int64_t image, int64_t pixel) const {
    return noise ? noise.as<Real>()[image * noise_stride + pixel] * noise_strength.at<Real>(0, 1) : 0;
  }

  template <typename Real>
  FATOPS_INLINE void write_rgb(int64_t image, int64_t colour, int64_t pixel, Real sum) const {
    const int64_t index = (image * colours + colour) * pixels() + pixel;
    rgb.as<Real>()[index] =
        clamped(sum + rgb_bias.at<Real>(colour, 0), static_cast<Real>(params.rgb_clamp)) + rgb_base.at<Real>(index, 0);
  }
};

// What the fast kernels and the backward pass have registers for.
constexpr int kMostColours = 3;

// The rows of the backward pass's sums.
constexpr int kScaleRow = 0, kBiasRow = 1, kNextScaleRow = 2, kFirstColourRow = 3;
constexpr int kMostRows = kFirstColourRow + kMostColours;

struct BackwardProblem {
  Problem forward;  // Its `y` and `rgb` are their gradients.
  AnyFloats grad_x;
  Reals grad_noise, sums;

  FATOPS_INLINE int rows() const { return kFirstColourRow + static_cast<int>(forward.colours); }

  // `partial` is [N, slabs, rows, C], for slabs of pixels.
  template <typename Real>
  FATOPS_INLINE void add_slabs(const Real* partial, int64_t slabs, int64_t index) const {
    const int64_t size = rows() * forward.channels;
    const Real* first = partial + index / size * slabs * size + index % size;
    Real sum = 0;
    for (int64_t slab = 0; slab < slabs; ++slab) sum += first[slab * size];
    sums.as<Real>()[index] = sum;
  }
};

template <Isa>
void backward_cpu(const BackwardProblem& problem, Call& call);
void backward_cuda(const BackwardProblem& problem, Call& call);

template <Isa>
void split_weight_cpu(const WeightProblem& problem, Call& call);
void split_weight_cuda(const WeightProblem& problem, Call& call);

template <Isa>
void activate_cpu(const Problem& problem, Call& call);
void activate_cuda(const Problem& problem, Call& call);

// Both are dense. If it `interleaves`, `x` is contiguous and `y` has its channels last; otherwise the reverse.
void change_layout_cuda(const View& x, const View& y, bool interleaves, Call& call);
void copy_shared_channels(View x, View y, const Call& call);

}  // namespace fatops::detail::modulated
