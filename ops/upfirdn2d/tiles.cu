// A block converts its inputs and the taps once, into shared memory. A thread has four outputs of one column and one
// phase, which share each tap that it reads.
#include "core/cuda/divisor.cuh"
#include "upfirdn2d/kernels.cuh"

namespace fatops::detail::resample {
namespace {

using namespace tiles;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSide = kTileSide;
static_assert(kSide == kWarpSize);

struct Params {
  Divisor across, down, channels, input_columns;
  int inputs;
};

// Unlike `Reach`, this also counts the inputs in the padding, for which the tile holds zeros.
struct Start {
  int input;
  int tap;

  __device__ Start(const Axis& axis, int output)
      : input(-floor_div(axis.pad - output * axis.down, axis.up)),
        tap(input * axis.up + axis.pad - output * axis.down) {}
};

__global__ void __launch_bounds__(kThreads) tile_kernel(const Problem problem, const Params params) {
  auto* inputs = dynamic_shared<float>();
  float* taps = inputs + params.inputs;
  auto image = static_cast<int>(blockIdx.x);
  const int left = params.across.split(image) * kSide, top = params.down.split(image) * kSide;
  const int channel = params.channels.split(image);
  const int first_row = Start(problem.y, top).input, first_column = Start(problem.x, left).input;

  const int64_t plane = problem.input.offset(image, channel, 0, 0);
#pragma unroll 4
  for (int index = block_thread(); index < params.inputs; index += kThreads) {
    int row = index;
    const int column = first_column + params.input_columns.split(row);
    const bool inside = within(first_row + row, problem.y.in) && within(column, problem.x.in);
    inputs[index] =
        inside ? problem.input.elements.load<float>(plane + problem.input.offset(0, 0, first_row + row, column)) : 0;
  }
#pragma unroll 1
  for (int index = block_thread(); index < problem.y.taps * problem.x.taps; index += kThreads) {
    taps[index] = problem.tap<float>(index / problem.x.taps, index % problem.x.taps);
  }
  __syncthreads();

  const int up = problem.y.up, pitch = params.input_columns.value();
  const int row = top + block_warp() / up * up * kRowsEach + block_warp() % up, column = left + warp_lane();
  const Start y(problem.y, row), x(problem.x, column);
  const float* line = inputs + (y.input - first_row) * pitch + (x.input - first_column);
  float accumulators[kRowsEach] = {};
#pragma unroll 2
  for (int tap_row = y.tap; tap_row < problem.y.taps; tap_row += up, line += pitch) {
    const float* input = line;
#pragma unroll 4
    for (int tap = x.tap; tap < problem.x.taps; tap += problem.x.up, ++input) {
      const float weight = taps[tap_row * problem.x.taps + tap];
#pragma unroll
      for (int index = 0; index < kRowsEach; ++index)
        accumulators[index] += weight * input[ptrdiff_t{index} * problem.y.down * pitch];
    }
  }
#pragma unroll
  for (int index = 0; index < kRowsEach; ++index) {
    if (row + index * up >= problem.y.out || column >= problem.x.out) break;
    problem.output.elements.store(problem.output.offset(image, channel, row + index * up, column),
                                  accumulators[index] * static_cast<float>(problem.gain));
  }
}

}  // namespace

void run_tiles(const Problem& problem, const Call& call) {
  const int64_t across = ceil_div(problem.x.out, kSide), down = ceil_div(problem.y.out, kSide);
  const Params params{Divisor(across), Divisor(down), Divisor(problem.channels), Divisor(tile_span(problem.x)),
                      static_cast<int>(tile_span(problem.y) * tile_span(problem.x))};
  launch(call, tile_kernel,
         {problem.batch * problem.channels * across * down, kThreads, tile_floats(problem) * sizeof(float)}, problem,
         params);
}

}  // namespace fatops::detail::resample
