// The pass between two convolutions. A thread keeps a few adjacent channels, so their factors stay in registers.
#include "core/cuda/divisor.cuh"
#include "core/cuda/marker.cuh"
#include "core/cuda/packs.cuh"
#include "core/cuda/transpose.cuh"
#include "modulated_conv2d/plan.h"
#include "modulated_conv2d/tuning.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::modulated_conv2d>();

namespace modulated {
namespace {

template <int N>
__device__ __forceinline__ void load_or(const Reals& array, int64_t index, float if_absent, float (&values)[N]) {
  if (array) return load_widened(array.as<float>() + index, values);
#pragma unroll
  for (float& value : values) value = if_absent;
}

// What follows the blur, for `N` channels of one image. The gain is above 0, so it can come before the rectifier.
template <int N>
class Activation {
 public:
  __device__ __forceinline__ Activation(const Problem& problem, int image, int channel)
      : rectifier_(problem.rectifier<float>()) {
    load_or(problem.scale, image * problem.channels + channel, 1, scale_);
    load_or(problem.next_scale, image * problem.channels + channel, 1, next_scale_);
    load_or(problem.bias, channel, 0, bias_);
#pragma unroll
    for (int index = 0; index < N; ++index) {
      scale_[index] *= static_cast<float>(problem.params.gain);
      bias_[index] *= static_cast<float>(problem.params.gain);
    }
  }

  static __device__ __forceinline__ float noise_gain(const Problem& problem) {
    return problem.noise ? problem.noise_strength.at<float>(0, 1) * static_cast<float>(problem.params.gain) : 0;
  }

  // `noise` includes `noise_gain`.
  __device__ __forceinline__ void apply(float (&values)[N], float noise) const {
#pragma unroll
    for (int index = 0; index < N; ++index)
      values[index] = rectifier_(values[index] * scale_[index] + bias_[index] + noise);
  }

  template <typename T>
  __device__ __forceinline__ void store(T* to, const float (&values)[N]) const {
    float scaled[N];
#pragma unroll
    for (int index = 0; index < N; ++index) scaled[index] = values[index] * next_scale_[index];
    store_narrowed(to, scaled);
  }

 private:
  Rectifier<float> rectifier_;
  float scale_[N], bias_[N], next_scale_[N];
};

using Colours = float[pixels::kPerThread][kMostColours];

// Sums over each group of `lanes`. Lane i of a group is left with pixel i % 4 in `sums[0]`, so the first two exchanges
// each halve what there is to send.
__device__ __forceinline__ void sum_colours(Colours& sums, int lanes) {
#pragma unroll
  for (int colour = 0; colour < kMostColours; ++colour) {
    const auto exchange = [&](float even, float odd, int distance) {
      const bool is_odd = (warp_lane() & distance) != 0;
      return (is_odd ? odd : even) + __shfl_xor_sync(kWholeWarp, is_odd ? even : odd, distance);
    };
    const float first = exchange(sums[0][colour], sums[1][colour], 1);
    sums[0][colour] = exchange(first, exchange(sums[2][colour], sums[3][colour], 1), 2);
  }
#pragma unroll 1
  for (int distance = pixels::kPerThread; distance < lanes; distance *= 2) {
#pragma unroll
    for (float& sum : sums[0]) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
}

// Without a blur. 2^`lane_bits` lanes share each of four pixels, and a warp's pixels are adjacent.
template <typename T, bool HasRgb>
__global__ void __launch_bounds__(pixels::kThreads, 2)
    pixels_kernel(const Problem problem, Divisor blocks, int lane_bits, int blocks_ahead) {
  using namespace pixels;
  constexpr int kVector = kPerVector<T>;
  auto image = static_cast<int>(blockIdx.x);
  const int block = blocks.split(image), warp = block * (kThreads / kWarpSize) + block_warp();
  const int lanes = 1 << lane_bits, lane = warp_lane() & (lanes - 1), step = kWarpSize >> lane_bits;
  const int first = warp * step * kPerThread + (warp_lane() >> lane_bits);
  const int area = problem.height * problem.width, channels = static_cast<int>(problem.channels);

  const int own_pixel = first + lane * step;
  const int64_t own_rgb = image * problem.colours * area + own_pixel;
  const int own_colours = HasRgb && lane < kPerThread && own_pixel < area ? static_cast<int>(problem.colours) : 0;
  float base[kMostColours] = {}, noise[kPerThread] = {};
#pragma unroll
  for (int colour = 0; colour < kMostColours; ++colour) {
    if (colour < own_colours) base[colour] = problem.rgb_base.at<float>(own_rgb + int64_t{colour} * area, 0);
  }
#pragma unroll
  for (int index = 0; index < kPerThread; ++index) {
    if (first + index * step < area)
      noise[index] = problem.noise.at<float>(image * problem.noise_stride + first + index * step, 0);
  }
  const float noise_gain = Activation<kVector>::noise_gain(problem);

  // A block loads once and then only computes, so it asks the L2 cache for a later block's pixels.
  constexpr int kPerLine = 128 / sizeof(T);
  const int64_t per_block = int64_t{kThreads >> lane_bits} * kPerThread * channels,
                in_block = int64_t{block_thread()} * kPerLine;
  const int64_t later = int64_t{image} * area * channels + (block + blocks_ahead) * per_block + in_block;
  if (in_block < per_block && later < problem.batch * area * channels)
    ptx::prefetch_to_l2(static_cast<const T*>(problem.x.data) + later);

  Colours sums = {};
#pragma unroll 1
  for (int channel = lane * kVector; channel < channels; channel += lanes * kVector) {
    const int64_t start = (int64_t{image} * area + first) * channels + channel, stride = int64_t{step} * channels;
    Pack<T, kVector> packs[kPerThread] = {};
#pragma unroll
    for (int index = 0; index < kPerThread; ++index) {
      if (first + index * step < area)
        packs[index] = Pack<T, kVector>::load_constant(static_cast<const T*>(problem.x.data) + start + index * stride);
    }
    const Activation<kVector> activation(problem, image, channel);
    float values[kPerThread][kVector];
#pragma unroll
    for (int index = 0; index < kPerThread; ++index) {
      widen_pack(packs[index], values[index]);
      activation.apply(values[index], noise[index] * noise_gain);
      if (problem.y && first + index * step < area)
        activation.store(static_cast<T*>(problem.y.data) + start + index * stride, values[index]);
    }
    if constexpr (HasRgb) {
      float styles[kVector], weights[kVector];
      load_or(problem.rgb_styles, int64_t{image} * channels + channel, 1, styles);
#pragma unroll
      for (int colour = 0; colour < kMostColours; ++colour) {
        const int64_t row = lesser<int64_t>(colour, problem.colours - 1);
        load_widened(problem.rgb_weight.as<float>() + row * channels + channel, weights);
#pragma unroll
        for (int index = 0; index < kPerThread * kVector; ++index) {
          const int own = index % kVector;
          sums[index / kVector][colour] += values[index / kVector][own] * (weights[own] * styles[own]);
        }
      }
    }
  }
  if constexpr (HasRgb) {
    sum_colours(sums, lanes);
#pragma unroll
    for (int colour = 0; colour < kMostColours; ++colour) {
      if (colour >= own_colours) break;
      const float sum = sums[0][colour] + problem.rgb_bias.at<float>(colour, 0);
      problem.rgb.as<float>()[own_rgb + int64_t{colour} * area] =
          clamped(sum, static_cast<float>(problem.params.rgb_clamp)) + base[colour];
    }
  }
}

// The usual blur is an outer product, which takes half the multiplications.
struct Taps {
  float of[kBlurTaps][kBlurTaps];
  float ratios[kBlurTaps];  // Of each row to the first.
  bool is_separable = true;

  __device__ __forceinline__ explicit Taps(const Problem& problem) {
#pragma unroll
    for (int index = 0; index < kBlurTaps * kBlurTaps; ++index) {
      const int row = index / kBlurTaps, column = index % kBlurTaps;
      of[row][column] = problem.tap<float>(row, column);
      if (column == 0) ratios[row] = __fdividef(of[row][0], of[0][0]);
      is_separable &= fabsf(ratios[row] * of[0][column] - of[row][column]) <= 0x1p-21F * fabsf(of[row][column]);
    }
  }
};

struct BlurParams {
  Divisor vectors;  // Of a pixel.
  Divisor blocks;   // Of a segment.
  Divisor segments;
  int segment_rows;
};

// A thread walks down a few columns. Each row of inputs is added to the four rows of results that it reaches.
template <typename T>
__global__ void __launch_bounds__(blur::kThreads, blur::kBlocksPerSm<FATOPS_ARCH>)
    blur_kernel(const Problem problem, const BlurParams params) {
  constexpr int kVector = kPerVector<T>, kColumns = blur::kElements / kVector;
  constexpr int kInputs = kColumns + kBlurTaps - 1;
  auto image = static_cast<int>(blockIdx.x);
  int left = params.blocks.split(image) * blur::kThreads + block_thread();
  const int top = params.segments.split(image) * params.segment_rows;
  const int channel = params.vectors.split(left) * kVector, channels = static_cast<int>(problem.channels);
  left *= kColumns;
  if (left >= problem.width) return;
  const int bottom = lesser(top + params.segment_rows, problem.height);

  int input_row = top - problem.params.pad_top;
  const int input_end = lesser(bottom - problem.params.pad_top + kBlurTaps - 1, problem.input_height);
  const int64_t input_pitch = problem.input_width * channels;
  const T* input = static_cast<const T*>(problem.x.data) +
                   (int64_t{image} * problem.input_height + input_row) * input_pitch +
                   (int64_t{left - problem.params.pad_left} * channels + channel);
  Pack<T, kVector> fetched[kInputs];
  const auto fetch = [&] {
    const int readable = input_row >= 0 && input_row < input_end ? problem.input_width : 0;
#pragma unroll
    for (int index = 0; index < kInputs; ++index) {
      const bool inside = within(left - problem.params.pad_left + index, readable);
      fetched[index] = inside ? Pack<T, kVector>::load_constant(input + int64_t{index} * channels) : Pack<T, kVector>{};
      if (inside && index >= 1 && index <= kColumns && input_row + blur::kPrefetchRows < input_end)
        ptx::prefetch_to_l2(input + int64_t{index} * channels + blur::kPrefetchRows * input_pitch);
    }
    ++input_row;
    input += input_pitch;
  };
  fetch();
  const Taps taps(problem);
  const Activation<kVector> activation(problem, image, channel);
  const float noise_gain = Activation<kVector>::noise_gain(problem);

  float pending[kBlurTaps - 1][kColumns][kVector] = {};
  // The first three rows only begin results.
#pragma unroll 1
  for (int row = top - (kBlurTaps - 1); row < bottom; ++row) {
    float inputs[kInputs][kVector], results[kColumns][kVector], noise[kColumns] = {};
#pragma unroll
    for (int index = 0; index < kInputs; ++index) widen_pack(fetched[index], inputs[index]);
    const int pixel = row * problem.width + left, columns = row >= top ? problem.width - left : 0;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (column < columns) noise[column] = problem.noise.at<float>(image * problem.noise_stride + pixel + column, 0);
    }
    fetch();
    const auto add_rows = [&](const auto& add_row) {
#pragma unroll
      for (int index = 0; index < kColumns * kVector; ++index) {
        const int column = index / kVector, own = index % kVector;
        const auto along_row = [&](int tap_row, float sum) {
#pragma unroll
          for (int tap = 0; tap < kBlurTaps; ++tap) sum += inputs[column + tap][own] * taps.of[tap_row][tap];
          return sum;
        };
        const float first = along_row(0, 0);
        results[column][own] = add_row(along_row, first, 3, pending[2][column][own]);
        pending[2][column][own] = add_row(along_row, first, 2, pending[1][column][own]);
        pending[1][column][own] = add_row(along_row, first, 1, pending[0][column][own]);
        pending[0][column][own] = first;
      }
    };
    if (taps.is_separable) {
      add_rows([&](const auto&, float first, int tap_row, float sum) { return sum + first * taps.ratios[tap_row]; });
    } else {
      add_rows([&](const auto& along_row, float, int tap_row, float sum) { return along_row(tap_row, sum); });
    }
    T* output = static_cast<T*>(problem.y.data) + (image * problem.pixels() + pixel) * channels + channel;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      activation.apply(results[column], noise[column] * noise_gain);
      if (column < columns) activation.store(output + column * channels, results[column]);
    }
  }
}

template <typename Real>
__device__ Real activated(const Problem& problem, int64_t image, int64_t pixel, int64_t channel) {
  const int64_t top = pixel / problem.width - problem.params.pad_top,
                left = pixel % problem.width - problem.params.pad_left;
  Real sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < (problem.blur ? kBlurTaps * kBlurTaps : 1); ++tap) {
    const int64_t row = top + tap / kBlurTaps, column = left + tap % kBlurTaps;
    if (row < 0 || row >= problem.input_height || column < 0 || column >= problem.input_width) continue;
    const int64_t index =
        ((image * problem.input_height + row) * problem.input_width + column) * problem.channels + channel;
    sum += problem.x.load<Real>(index) * (problem.blur ? problem.tap<Real>(tap / kBlurTaps, tap % kBlurTaps) : 1);
  }
  sum = sum * problem.scale.at<Real>(image * problem.channels + channel, 1) + problem.noise_at<Real>(image, pixel) +
        problem.bias.at<Real>(channel, 0);
  return problem.rectifier<Real>()(sum * static_cast<Real>(problem.params.gain));
}

// Any channels and dtype. A thread has an element of y or, after those, of rgb.
template <typename Real>
__global__ void general_kernel(const Problem problem, int64_t per_pixel) {
  const int64_t index = global_thread() / per_pixel, image = index / problem.pixels(), pixel = index % problem.pixels();
  if (image >= problem.batch) return;
  const int64_t own = global_thread() % per_pixel, colour = own - (per_pixel - problem.colours);
  const Reals& factors = colour < 0 ? problem.next_scale : problem.rgb_styles;
  Real sum = 0;
#pragma unroll 1
  for (int64_t channel = colour < 0 ? own : 0; channel < (colour < 0 ? own + 1 : problem.channels); ++channel) {
    sum += activated<Real>(problem, image, pixel, channel) * factors.at<Real>(image * problem.channels + channel, 1) *
           (colour < 0 ? 1 : problem.rgb_weight.as<Real>()[colour * problem.channels + channel]);
  }
  if (colour < 0) return problem.y.store(index * problem.channels + own, sum);
  problem.write_rgb(image, colour, pixel, sum);
}

template <typename T>
void run_pixels(const Problem& problem, const Call& call) {
  using namespace pixels;
  const int lane_bits = lesser(greater(log2_ceil(problem.channels / kPerVector<T>), log2_ceil(kPerThread)), 5);
  const int64_t blocks = ceil_div(problem.pixels(), (kThreads >> lane_bits) * kPerThread);
  launch(call, problem.rgb ? pixels_kernel<T, true> : pixels_kernel<T, false>, {problem.batch * blocks, kThreads},
         problem, Divisor(blocks), lane_bits, kBlocksAheadPerSm * call.gpu().multiprocessors);
}

template <typename T>
void run_blur(const Problem& problem, const Call& call) {
  const int64_t vectors = problem.channels / kPerVector<T>;
  const int64_t blocks = ceil_div(vectors * ceil_div(problem.width, blur::kElements / kPerVector<T>), blur::kThreads);
  const int rows = rows_per_segment(problem.height, problem.batch * blocks * blur::kThreads, call.gpu());
  const int segments = ceil_div(problem.height, rows);
  launch(call, blur_kernel<T>, {problem.batch * segments * blocks, blur::kThreads}, problem,
         {Divisor(vectors), Divisor(blocks), Divisor(segments), rows});
}

}  // namespace

void activate_cuda(const Problem& problem, Call& call) {
  if (problem.x_is_planar) {
    if (!call.start("transposition")) return;
    const Layouts layouts{problem.x, problem.y, problem.batch, problem.channels, problem.channels, problem.pixels()};
    return to_channels_last(layouts, problem.scale.as<float>(), call);
  }
  const Kernel kernel = choose_kernel(problem, call.refusals());
  if (!call.start(kernel == Kernel::pixels ? "pixels" : kernel == Kernel::blur ? "blur" : "general")) return;
  if (!problem.y && !problem.rgb) return;
  if (kernel == Kernel::general) {
    const int64_t per_pixel = (problem.y ? problem.channels : 0) + problem.colours;
    return launch(call, problem.x.dtype == DType::f64 ? general_kernel<double> : general_kernel<float>,
                  grid_for(problem.batch * problem.pixels() * per_pixel, pixels::kThreads), problem, per_pixel);
  }
  with_single_precision_type(problem.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    kernel == Kernel::pixels ? run_pixels<T>(problem, call) : run_blur<T>(problem, call);
  });
}

void change_layout_cuda(const View& x, const View& y, bool interleaves, Call& call) {
  const bool transposes = x.dtype != DType::f64 && x.count() > 0;
  if (!call.start(transposes ? "transposition" : "copy")) return;
  if (!transposes) {
    fill_bytes(call, y.data, 0, y.count() * size_of(y.dtype));
    return copy_shared_channels(x, y, call);
  }
  const View &planes = interleaves ? x : y, &pixels = interleaves ? y : x;
  const Layouts layouts{any_floats(planes), any_floats(pixels), x.sizes[0],
                        planes.sizes[1],    pixels.sizes[1],    x.sizes[2] * x.sizes[3]};
  (interleaves ? to_channels_last : to_planes)(layouts, nullptr, call);
}

}  // namespace modulated
}  // namespace fatops::detail
