// Vectors run along the channels.
#include "core/simd.h"
#include "core/threads.h"
#include "modulated_conv2d/problem.h"

namespace fatops::detail::modulated {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

template <typename Real>
void split_weight(const WeightProblem& problem, Call& call) {
  const int64_t inputs = problem.inputs;
  Real* style_divisors = call.scratch<Real>(problem.batch);
  Real* weight_divisors = call.scratch<Real>(problem.outputs);
  Real* energies = call.scratch<Real>(call.threads() * inputs);
  if (!call.start("output channels")) return;
  for (int64_t image = 0; image < problem.batch; ++image) {
    const Real* styles = problem.styles.as<Real>() + image * inputs;
    Real largest = 0;
    for (int64_t input = 0; input < inputs; ++input) largest = greater<Real>(largest, ::fabs(styles[input]));
    style_divisors[image] = problem.style_divisor(largest);
    for (int64_t input = 0; input < inputs; ++input)
      problem.input_scale.as<Real>()[image * inputs + input] = styles[input] / style_divisors[image];
  }
  const auto measure = [&](int64_t output, Real* energy) {
    Real total = 0;
    for (int64_t input = 0; input < inputs; ++input) total += energy[input] = problem.energy_of<Real>(output, input);
    weight_divisors[output] = problem.weight_divisor(total);
    for (int64_t image = 0; image < problem.batch; ++image) {
      Vector<Real> sums{};
      for (int64_t input = 0; input < inputs; input += kLanes<Real>) {
        const Vector<Real> styles = load(problem.styles.as<Real>() + image * inputs + input, inputs - input);
        sums = multiply_add(styles * styles, load(energy + input, inputs - input), sums);
      }
      problem.output_scale.as<Real>()[image * problem.outputs + output] =
          problem.output_scale_of<Real>(weight_divisors[output] * style_divisors[image], sum_lanes(sums));
    }
  };
  // Runs of output channels, since those of a transposed weight share cache lines.
  constexpr int64_t kRun = 32;
  parallel_ranges(call.threads(), problem.padded_outputs, kRun, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t output = begin; output < lesser(end, problem.outputs); ++output)
      measure(output, energies + worker * inputs);
    for (int64_t input = 0; input < problem.padded_inputs; ++input) {
      for (int64_t output = begin; output < end; ++output)
        problem.write_shared<Real>(output, input, output < problem.outputs ? weight_divisors[output] : 1);
    }
  });
}

template <typename Real>
FATOPS_INLINE Vector<Real> load_or(const Reals& array, int64_t index, int64_t available, Real if_absent) {
  return array ? load(array.as<Real>() + index, available) : splat(if_absent);
}

template <typename V>
FATOPS_INLINE V clamped_lanes(V value, V limit) {
  const V capped = value > limit ? limit : value;
  return capped < -limit ? -limit : capped;
}

template <typename T>
class Pixel {
  using Real = Accumulator<T>;
  using V = Vector<Real>;

 public:
  Pixel(const Problem& problem, int64_t index)
      : problem_(problem), index_(index), image_(index / problem.pixels()), pixel_(index % problem.pixels()) {}

  // `styled` has room for the channels.
  void run(const Real (&taps)[kBlurTaps][kBlurTaps], Real* styled) const {
    const int64_t channels = problem_.channels;
    const V slope = splat(static_cast<Real>(problem_.params.slope)),
            clamp = splat(static_cast<Real>(problem_.params.clamp));
    const auto noise = problem_.noise_at<Real>(image_, pixel_), gain = static_cast<Real>(problem_.params.gain);
    for (int64_t channel = 0; channel < channels; channel += kLanes<Real>) {
      const int64_t left = channels - channel, own = image_ * channels + channel;
      const auto read = [&](const Reals& array, int64_t at, Real usual) { return load_or(array, at, left, usual); };
      V value = problem_.blur ? blurred(taps, channel) : load(x() + index_ * channels + channel, left);
      value = multiply_add(value, read(problem_.scale, own, 1), read(problem_.bias, channel, 0) + noise) * gain;
      value = clamped_lanes(value < 0 ? value * slope : value, clamp);
      if (problem_.y) {
        store(static_cast<T*>(problem_.y.data) + index_ * channels + channel, value * read(problem_.next_scale, own, 1),
              left);
      }
      if (problem_.rgb) store(styled + channel, value * read(problem_.rgb_styles, own, 1), left);
    }
    for (int64_t colour = 0; colour < problem_.colours; ++colour) {
      const Real* weight = problem_.rgb_weight.as<Real>() + colour * channels;
      V sums{};
      for (int64_t channel = 0; channel < channels; channel += kLanes<Real>)
        sums =
            multiply_add(load(styled + channel, channels - channel), load(weight + channel, channels - channel), sums);
      problem_.write_rgb<Real>(image_, colour, pixel_, sum_lanes(sums));
    }
  }

 private:
  const T* x() const { return static_cast<const T*>(problem_.x.data); }

  V blurred(const Real (&taps)[kBlurTaps][kBlurTaps], int64_t channel) const {
    const int64_t top = pixel_ / problem_.width - problem_.params.pad_top,
                  left = pixel_ % problem_.width - problem_.params.pad_left;
    const int64_t bottom = lesser<int64_t>(top + kBlurTaps, problem_.input_height);
    const int64_t right = lesser<int64_t>(left + kBlurTaps, problem_.input_width);
    V sum{};
    for (int64_t row = greater<int64_t>(top, 0); row < bottom; ++row) {
      const T* from = x() + (image_ * problem_.input_height + row) * problem_.input_width * problem_.channels + channel;
      V of_row{};
      for (int64_t column = greater<int64_t>(left, 0); column < right; ++column) {
        of_row = multiply_add(load(from + column * problem_.channels, problem_.channels - channel),
                              splat(taps[row - top][column - left]), of_row);
      }
      sum += of_row;
    }
    return sum;
  }

  const Problem& problem_;
  int64_t index_, image_, pixel_;
};

template <typename T>
void activate(const Problem& problem, Call& call) {
  using Real = Accumulator<T>;
  const int64_t pitch = round_up(problem.channels, 64);
  Real* styled = problem.rgb ? call.scratch<Real>(call.threads() * pitch) : nullptr;
  if (!call.start("channels in lanes")) return;
  Real taps[kBlurTaps][kBlurTaps] = {};
  for (int index = 0; problem.blur && index < kBlurTaps * kBlurTaps; ++index)
    taps[index / kBlurTaps][index % kBlurTaps] = problem.tap<Real>(index / kBlurTaps, index % kBlurTaps);
  const int64_t grain = ceil_div(kElementsPerTask, greater<int64_t>(problem.channels, 1));
  parallel_ranges(call.threads(), problem.batch * problem.pixels(), grain, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t index = begin; index < end; ++index)
      Pixel<T>(problem, index).run(taps, problem.rgb ? styled + worker * pitch : nullptr);
  });
}

// Adds to `sums` [rows, C].
template <typename T, typename Real>
void backward_of_pixel(const BackwardProblem& whole, int64_t image, int64_t pixel, Real* sums) {
  using V = Vector<Real>;
  const Problem& problem = whole.forward;
  const int64_t channels = problem.channels, start = (image * problem.pixels() + pixel) * channels;
  const V slope = splat(static_cast<Real>(problem.params.slope)),
          clamp = splat(static_cast<Real>(problem.params.clamp));
  const auto noise = problem.noise_at<Real>(image, pixel), gain = static_cast<Real>(problem.params.gain);
  Real of_noise = 0;
  for (int64_t channel = 0; channel < channels; channel += kLanes<Real>) {
    const int64_t left = channels - channel, own = image * channels + channel;
    const auto add = [&](int64_t row, V term) {
      store(sums + row * channels + channel, load(sums + row * channels + channel, left) + term, left);
    };
    const V x = load(static_cast<const T*>(problem.x.data) + start + channel, left);
    const V scale = load_or<Real>(problem.scale, own, left, 1);
    const V sum = multiply_add(x, scale, load_or<Real>(problem.bias, channel, left, 0) + noise) * gain;
    const V sloped = sum < 0 ? sum * slope : sum, value = clamped_lanes(sloped, clamp);
    V grad{};
    if (problem.y) {
      const V grad_y = load(static_cast<const T*>(problem.y.data) + start + channel, left);
      grad = grad_y * load_or<Real>(problem.next_scale, own, left, 1);
      add(kNextScaleRow, grad_y * value);
    }
    for (int64_t colour = 0; colour < problem.colours; ++colour) {
      const Real grad_rgb = problem.rgb.as<Real>()[(image * problem.colours + colour) * problem.pixels() + pixel];
      grad += grad_rgb * load(problem.rgb_weight.as<Real>() + colour * channels + channel, left) *
              load_or<Real>(problem.rgb_styles, own, left, 1);
      add(kFirstColourRow + colour, grad_rgb * value);
    }
    grad = magnitude(sloped) > clamp ? V{} : (sum > 0 ? grad : grad * slope) * gain;
    store(static_cast<T*>(whole.grad_x.data) + start + channel, grad * scale, left);
    add(kScaleRow, grad * x);
    add(kBiasRow, grad);
    for (int64_t lane = left; lane < kLanes<Real>; ++lane) grad[lane] = 0;
    if (whole.grad_noise) of_noise += sum_lanes(grad);
  }
  if (whole.grad_noise) whole.grad_noise.as<Real>()[image * problem.pixels() + pixel] = of_noise;
}

// The slabs do not depend on the threads, so neither do the sums.
template <typename T>
void backward(const BackwardProblem& problem, Call& call) {
  using Real = Accumulator<T>;
  constexpr int64_t kSlabPixels = 1024;
  const int64_t batch = problem.forward.batch, pixels = problem.forward.pixels();
  const int64_t slabs = ceil_div(pixels, kSlabPixels), size = problem.rows() * problem.forward.channels;
  Real* partial = call.scratch<Real>(batch * slabs * size);
  if (!call.start("channels in lanes")) return;
  parallel_tasks(call.threads(), batch * slabs, [&](int64_t task, int) {
    memset(partial + task * size, 0, size * sizeof(Real));
    const int64_t first = task % slabs * kSlabPixels;
    for (int64_t pixel = first; pixel < lesser(first + kSlabPixels, pixels); ++pixel)
      backward_of_pixel<T>(problem, task / slabs, pixel, partial + task * size);
  });
  for (int64_t index = 0; index < batch * size; ++index) problem.add_slabs(partial, slabs, index);
}

}  // namespace

template <>
void backward_cpu<kIsa>(const BackwardProblem& problem, Call& call) {
  with_float_type(problem.forward.x.dtype, [&](auto type) { backward<typename decltype(type)::Type>(problem, call); });
}

template <>
void split_weight_cpu<kIsa>(const WeightProblem& problem, Call& call) {
  with_accumulator_type(problem.shared.dtype,
                        [&](auto type) { split_weight<typename decltype(type)::Type>(problem, call); });
}

template <>
void activate_cpu<kIsa>(const Problem& problem, Call& call) {
  with_float_type(problem.x.dtype, [&](auto type) { activate<typename decltype(type)::Type>(problem, call); });
}

}  // namespace fatops::detail::modulated
