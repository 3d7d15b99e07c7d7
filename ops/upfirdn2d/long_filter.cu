// A long separable filter, such as the blur of StyleGAN3's discriminator, is bound by arithmetic. So a thread slides a
// window of registers along a row, and each element that it reads feeds a whole run of outputs.
//
// The lanes of a warp take 32 different rows, so their results lie side by side only in the transposed plane. That is
// where they go: a second launch of the same kernel then filters the other axis, and transposes the plane back.
#include "core/cuda/divisor.cuh"
#include "core/cuda/packs.cuh"
#include "upfirdn2d/kernels.cuh"

namespace fatops::detail::resample {
namespace {

using namespace long_filter;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileOutputs = kWarps * kRun;  // Of each of its 32 rows.
constexpr int kRowsPerWarp = kWarpSize / kWarps;

// Odd, so that the lanes' rows lie in different banks.
FATOPS_INLINE constexpr int pitch_for(int taps) { return (kTileOutputs + taps - 1) | 1; }

// The taps, and then the tile.
constexpr size_t shared_bytes_for(int taps) {
  return (round_up(taps, kRun) + kWarpSize * pitch_for(taps)) * sizeof(float);
}
static_assert(shared_bytes_for(kMostLongTaps) <= size_t{48} * 1024);

// Output (i, row) is result i along `axis` of that row of the input. Both arrays have contiguous rows.
struct Pass {
  Planes input;
  Planes output;
  Axis axis;
  int rows;
  float gain;
  Divisor along, across, channels;
};

// Fills the first `columns` of a tile, from `first_column` of the input on, with zeros for the padding.
template <typename T>
__device__ __forceinline__ void load_tile(const Pass& pass, const T* plane, int first_row, int first_column,
                                          int columns, float* tile) {
  const T* rows[kRowsPerWarp];
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row)
    rows[row] = plane + lesser(first_row + block_warp() * kRowsPerWarp + row, pass.rows - 1) * pass.input.row_stride;
  const int pitch = pitch_for(pass.axis.taps);
  tile += block_warp() * kRowsPerWarp * pitch;
#pragma unroll 1
  for (int start = warp_lane(); start < columns; start += kLoadsPerRow * kWarpSize) {
    Pack<T, 1> loaded[kLoadsPerRow][kRowsPerWarp] = {};
#pragma unroll
    for (int load = 0; load < kLoadsPerRow; ++load) {
      if (start + load * kWarpSize >= columns || !within(first_column + start + load * kWarpSize, pass.axis.in))
        continue;
#pragma unroll
      for (int row = 0; row < kRowsPerWarp; ++row)
        loaded[load][row] = Pack<T, 1>::load_constant(rows[row] + (first_column + start) + load * kWarpSize);
    }
#pragma unroll
    for (int load = 0; load < kLoadsPerRow; ++load) {
      if (start + load * kWarpSize >= columns) continue;
#pragma unroll
      for (int row = 0; row < kRowsPerWarp; ++row)
        tile[row * pitch + start + load * kWarpSize] = widen(bit_cast<T>(loaded[load][row]));
    }
  }
}

// Applies the next `kRun` taps, or if `Last` only `count` of them. `window` holds the `kRun - 1` elements before
// `next`.
template <bool Last>
__device__ __forceinline__ void add_taps(const float* taps, int count, const float* next, float (&window)[2 * kRun - 1],
                                         float (&accumulators)[kRun]) {
  float weights[kRun];
  widen_pack(Pack<float, kRun>::load(taps), weights);
#pragma unroll
  for (int tap = 0; tap < kRun; ++tap) {
    if (Last && tap >= count) return;
    window[kRun - 1 + tap] = next[tap];
#pragma unroll
    for (int output = 0; output < kRun; ++output) accumulators[output] += weights[tap] * window[tap + output];
  }
#pragma unroll
  for (int index = 0; index < kRun - 1; ++index) window[index] = window[kRun + index];
}

// Calls `body(the elements)`. fp64 does not come here.
template <typename Body>
__device__ __forceinline__ void with_single_precision_elements(const AnyFloats& array, const Body& body) {
  with_elements(array, [&](auto* elements) {
    if constexpr (!std::is_same_v<decltype(elements), double*>) body(elements);
  });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) long_filter_kernel(const Problem problem, const Pass pass) {
  const int tap_count = pass.axis.taps;
  auto* taps = dynamic_shared<float>();
  float* tile = taps + round_up(tap_count, kRun);
  auto image = static_cast<int>(blockIdx.x);
  const int first_output = pass.along.split(image) * kTileOutputs, first_row = pass.across.split(image) * kWarpSize;
  const int channel = pass.channels.split(image);
  const int outputs = lesser(pass.axis.out - first_output, kTileOutputs);

  static_assert(kMostLongTaps <= kThreads);
  const float own_tap = block_thread() < tap_count ? problem.coefficient<float>(block_thread()) : 0;
  with_single_precision_elements(pass.input.elements, [&](const auto* input) {
    load_tile(pass, input + pass.input.offset(image, channel, 0, 0), first_row, first_output - pass.axis.pad,
              round_up(outputs, kRun) + tap_count - 1, tile);
  });
  if (block_thread() < round_up(tap_count, kRun)) taps[block_thread()] = own_tap;
  __syncthreads();
  const int first = block_warp() * kRun, row = first_row + warp_lane();
  if (first >= outputs || row >= pass.rows) return;

  // The mainloop.
  const float* next = tile + warp_lane() * pitch_for(tap_count) + first;
  float window[2 * kRun - 1];
  float accumulators[kRun] = {};
#pragma unroll
  for (int index = 0; index < kRun - 1; ++index) window[index] = *next++;
  int tap = 0;
#pragma unroll 1
  for (; tap + kRun <= tap_count; tap += kRun) add_taps<false>(taps + tap, kRun, next + tap, window, accumulators);
  if (tap < tap_count) add_taps<true>(taps + tap, tap_count - tap, next + tap, window, accumulators);

  with_single_precision_elements(pass.output.elements, [&](auto* output) {
    output += pass.output.offset(image, channel, first_output + first, row);
#pragma unroll
    for (int index = 0; index < kRun; ++index, output += pass.output.row_stride) {
      if (first + index < outputs)
        *output = narrow<std::remove_pointer_t<decltype(output)>>(accumulators[index] * pass.gain);
    }
  });
}

void run_pass(const Problem& problem, const Planes& input, const Planes& output, const Axis& axis, int rows,
              double gain, const Call& call) {
  const int64_t along = ceil_div(axis.out, kTileOutputs), across = ceil_div(rows, kWarpSize);
  const Pass pass{
      input, output, axis, rows, static_cast<float>(gain), Divisor(along), Divisor(across), Divisor(problem.channels)};
  launch(call, long_filter_kernel,
         {problem.batch * problem.channels * along * across, kThreads, shared_bytes_for(axis.taps)}, problem, pass);
}

}  // namespace

void run_long_filter(const Problem& problem, float* between, const Call& call) {
  const int64_t area = int64_t{problem.x.out} * problem.y.in;
  const Planes transposed{{between, DType::f32}, problem.channels * area, area, problem.y.in, 1};
  run_pass(problem, problem.input, transposed, problem.x, problem.y.in, 1, call);
  run_pass(problem, transposed, problem.output, problem.y, problem.x.out, problem.gain, call);
}

}  // namespace fatops::detail::resample
