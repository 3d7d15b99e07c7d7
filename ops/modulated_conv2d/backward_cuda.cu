// The gradient of the pass between two convolutions. A block has a slab of an image's pixels and a chunk of at most a
// warp's width of its channels. Its sums over either go to the workspace, and a second kernel adds them in order.
#include "core/cuda/divisor.cuh"
#include "core/cuda/packs.cuh"
#include "modulated_conv2d/problem.h"
#include "modulated_conv2d/tuning.h"

namespace fatops::detail::modulated {
namespace {

using backward::kPixelsAtOnce;
using backward::kThreads;
constexpr int kWarps = kThreads / kWarpSize;

struct Params {
  Divisor chunks, slabs;
  int64_t slab_pixels;
  int lane_bits;  // A pixel's chunk has 2^lane_bits lanes.
  Reals sums;     // [N, slabs, rows, C]
  Reals noise;    // [chunks, N, pixels], or absent.
};

// `N` adjacent elements of T. A single one may have any dtype that is summed in T.
template <typename T, int N>
struct Elements {
  using Real = Accumulator<T>;
  std::conditional_t<N == 1, Real, Pack<T, N>> held{};

  __device__ __forceinline__ void load(const AnyFloats& array, int64_t index) {
    if constexpr (N == 1) {
      held = array.load<Real>(index);
    } else {
      held = Pack<T, N>::load_constant(static_cast<const T*>(array.data) + index);
    }
  }

  __device__ __forceinline__ void widen_to(Real (&values)[N]) const { widen_pack(bit_cast<Pack<T, N>>(held), values); }

  static __device__ __forceinline__ void store(const AnyFloats& array, int64_t index, const Real (&values)[N]) {
    if constexpr (N == 1) {
      array.store(index, values[0]);
    } else {
      store_narrowed(static_cast<T*>(array.data) + index, values);
    }
  }
};

// One channel of one image: its factors, and its sums so far.
template <typename Real>
struct Channel {
  Real scale, bias, next_scale, colours[kMostColours];
  Real sums[kMostRows];

  __device__ __forceinline__ void begin(const Problem& problem, int64_t image, int64_t channel) {
    const int64_t own = image * problem.channels + channel;
    *this = {
        problem.scale.at<Real>(own, 1), problem.bias.at<Real>(channel, 0), problem.next_scale.at<Real>(own, 1), {}, {}};
#pragma unroll
    for (int colour = 0; colour < kMostColours; ++colour) {
      if (colour < problem.colours)
        colours[colour] =
            problem.rgb_weight.as<Real>()[colour * problem.channels + channel] * problem.rgb_styles.at<Real>(own, 1);
    }
  }

  // Returns the gradient of the sum that goes into the rectifier.
  __device__ __forceinline__ Real add(Real x, Real noise, Real grad_y, const Real (&grad_rgb)[kMostColours],
                                      Rectifier<Real> rectifier, Real gain) {
    const Real sum = (x * scale + bias + noise) * gain, slope = sum > 0 ? 1 : rectifier.slope;
    const Real sloped = sum * slope, value = clamped(sloped, rectifier.clamp);
    Real grad = grad_y * next_scale;
#pragma unroll
    for (int colour = 0; colour < kMostColours; ++colour) {
      grad += grad_rgb[colour] * colours[colour];
      sums[kFirstColourRow + colour] += grad_rgb[colour] * value;
    }
    grad = fabs(sloped) > rectifier.clamp ? 0 : grad * slope * gain;
    sums[kScaleRow] += grad * x;
    sums[kBiasRow] += grad;
    sums[kNextScaleRow] += grad_y * value;
    return grad;
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(const BackwardProblem whole, const Params params) {
  using Real = Accumulator<T>;
  constexpr int kPixels = N == 1 ? 1 : kPixelsAtOnce;
  __shared__ Real of_warp[kWarps][kMostRows][kWarpSize * N];
  const Problem& problem = whole.forward;
  auto image = static_cast<int>(blockIdx.x);
  const int chunk = params.chunks.split(image), slab = params.slabs.split(image);
  const int lanes = 1 << params.lane_bits, lane = block_thread() & (lanes - 1), step = kThreads >> params.lane_bits;
  const int64_t first_channel = int64_t{chunk} * lanes * N, channel = first_channel + lane * N, area = problem.pixels();
  const bool has_channels = channel < problem.channels;
  Channel<Real> channels[N];
#pragma unroll
  for (int own = 0; own < N; ++own) channels[own].begin(problem, image, has_channels ? channel + own : own);
  const Rectifier<Real> rectifier = problem.rectifier<Real>();
  const auto gain = static_cast<Real>(problem.params.gain),
             strength = problem.noise ? problem.noise_strength.at<Real>(0, 1) : 0;

  const int64_t end = lesser((slab + 1) * params.slab_pixels, area);
#pragma unroll 1
  for (int64_t first = slab * params.slab_pixels; first < end; first += step * kPixels) {
    Elements<T, N> xs[kPixels], grad_ys[kPixels];
    Real noises[kPixels] = {}, grad_rgbs[kPixels][kMostColours] = {};
    const auto pixel_of = [&](int index) { return first + index * step + (block_thread() >> params.lane_bits); };
    const auto offset_of = [&](int index) { return (image * area + pixel_of(index)) * problem.channels + channel; };
#pragma unroll
    for (int index = 0; index < kPixels; ++index) {
      if (!has_channels || pixel_of(index) >= end) continue;
      xs[index].load(problem.x, offset_of(index));
      if (problem.y) grad_ys[index].load(problem.y, offset_of(index));
      noises[index] = problem.noise.at<Real>(image * problem.noise_stride + pixel_of(index), 0);
#pragma unroll
      for (int colour = 0; colour < kMostColours; ++colour) {
        if (colour < problem.colours)
          grad_rgbs[index][colour] =
              problem.rgb.as<Real>()[(image * problem.colours + colour) * area + pixel_of(index)];
      }
    }
#pragma unroll
    for (int index = 0; index < kPixels; ++index) {
      Real of_noise = 0;
      if (has_channels && pixel_of(index) < end) {
        Real x[N], grads[N];
        xs[index].widen_to(x);
        grad_ys[index].widen_to(grads);
#pragma unroll
        for (int own = 0; own < N; ++own) {
          const Real grad =
              channels[own].add(x[own], noises[index] * strength, grads[own], grad_rgbs[index], rectifier, gain);
          of_noise += grad;
          grads[own] = grad * channels[own].scale;
        }
        Elements<T, N>::store(whole.grad_x, offset_of(index), grads);
      }
      if (!params.noise) continue;
      of_noise = sum_over_lanes(of_noise, lanes);
      if (lane == 0 && pixel_of(index) < end)
        params.noise.as<Real>()[(chunk * problem.batch + image) * area + pixel_of(index)] = of_noise;
    }
  }

#pragma unroll
  for (int index = 0; index < kMostRows * N; ++index)
    of_warp[block_warp()][index / N][warp_lane() * N + index % N] = channels[index % N].sums[index / N];
  __syncthreads();
  for (int index = block_thread(); index < whole.rows() * lanes * N; index += kThreads) {
    const int row = index / (lanes * N), own = index % (lanes * N);
    if (first_channel + own >= problem.channels) continue;
    Real sum = 0;
#pragma unroll 1
    for (int place = own; place < kWarpSize * N; place += lanes * N) {
#pragma unroll
      for (const auto& sums : of_warp) sum += sums[row][place];
    }
    const int64_t part = int64_t{image} * params.slabs.value() + slab;
    params.sums.as<Real>()[(part * whole.rows() + row) * problem.channels + first_channel + own] = sum;
  }
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const BackwardProblem problem, const Params params, int64_t sums, int64_t noises) {
  if (global_thread() < sums) return problem.add_slabs(params.sums.as<Real>(), params.slabs.value(), global_thread());
  const int64_t index = global_thread() - sums;
  if (index >= noises) return;
  Real sum = 0;
  for (int chunk = 0; chunk < params.chunks.value(); ++chunk) sum += params.noise.as<Real>()[chunk * noises + index];
  problem.grad_noise.as<Real>()[index] = sum;
}

template <typename T, int N>
void run(const BackwardProblem& problem, Call& call) {
  using Real = Accumulator<T>;
  const Problem& forward = problem.forward;
  const int64_t sums = forward.batch * problem.rows() * forward.channels;
  const int64_t noises = problem.grad_noise ? forward.batch * forward.pixels() : 0;
  if (sums == 0 || forward.pixels() == 0) {
    if (!call.start("empty")) return;
    fill_bytes(call, problem.sums.data, 0, sums * int64_t{sizeof(Real)});
    return fill_bytes(call, problem.grad_noise.data, 0, noises * int64_t{sizeof(Real)});
  }
  Params params{};
  params.lane_bits = lesser(log2_ceil(forward.channels / N), log2_ceil(kWarpSize));
  const int64_t chunks = ceil_div(forward.channels / N, 1 << params.lane_bits), columns = forward.batch * chunks;
  const int64_t wanted =
      greater<int64_t>(int64_t{backward::kWantedBlocksPerSm} * call.gpu().multiprocessors / columns, 1);
  params.slab_pixels = round_up(ceil_div(forward.pixels(), wanted), (kThreads >> params.lane_bits) * kPixelsAtOnce);
  const int64_t slabs = ceil_div(forward.pixels(), params.slab_pixels);
  if (columns * slabs > INT32_MAX)
    reject("the operands must fit a grid of 2^31 blocks, got ", columns * slabs, " blocks");
  params.chunks = Divisor(chunks);
  params.slabs = Divisor(slabs);
  params.sums = {call.scratch<Real>(slabs * sums)};
  const bool has_parts = noises > 0 && chunks > 1;
  params.noise = has_parts ? Reals{call.scratch<Real>(chunks * noises)} : problem.grad_noise;
  if (!call.start(N == 1 ? "single channels" : "vectors")) return;
  launch(call, backward_kernel<T, N>, {columns * slabs, kThreads}, problem, params);
  launch(call, add_parts_kernel<Real>, grid_for(sums + (has_parts ? noises : 0), kThreads), problem, params, sums,
         has_parts ? noises : 0);
}

}  // namespace

void backward_cuda(const BackwardProblem& problem, Call& call) {
  const DType dtype = problem.forward.x.dtype;
  if (dtype == DType::f64) return run<double, 1>(problem, call);
  if (problem.forward.channels % backward::kChannels != 0) return run<float, 1>(problem, call);
  with_single_precision_type(
      dtype, [&](auto type) { run<typename decltype(type)::Type, backward::kChannels>(problem, call); });
}

}  // namespace fatops::detail::modulated
