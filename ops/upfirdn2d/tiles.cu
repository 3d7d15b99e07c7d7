// A block converts its inputs and the taps once, into shared memory. A thread has four outputs of one column and one
// phase, which share each tap that it reads.
#include "upfirdn2d/plan.h"
#include "upfirdn2d/tiles.cuh"

#include "core/cuda/divisor.cuh"

namespace fatops::detail::resample {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowsEach = 4;
constexpr int kSide = kWarpSize;
constexpr int64_t kSharedFloats = 10'000;
static_assert(kWarps * kRowsEach == kSide);

// The inputs behind a tile, along one axis.
int64_t span_of(const Axis& axis) { return (int64_t{kSide - 1} * axis.down + axis.taps - 1) / axis.up + 1; }

int64_t shared_floats(const Problem& problem) {
  return span_of(problem.y) * span_of(problem.x) + int64_t{problem.y.taps} * problem.x.taps;
}

struct Plan {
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

__global__ void __launch_bounds__(kThreads) tile_kernel(const Problem problem, const Plan plan) {
  auto* inputs = dynamic_shared<float>();
  float* taps = inputs + plan.inputs;
  auto image = static_cast<int>(blockIdx.x);
  const int left = plan.across.split(image) * kSide, top = plan.down.split(image) * kSide;
  const int channel = plan.channels.split(image);
  const int first_row = Start(problem.y, top).input, first_column = Start(problem.x, left).input;

  const int64_t plane = problem.input.offset(image, channel, 0, 0);
#pragma unroll 4
  for (int index = block_thread(); index < plan.inputs; index += kThreads) {
    int row = index;
    const int column = first_column + plan.input_columns.split(row);
    const bool inside = within(first_row + row, problem.y.in) && within(column, problem.x.in);
    inputs[index] =
        inside ? problem.input.elements.load<float>(plane + problem.input.offset(0, 0, first_row + row, column)) : 0;
  }
#pragma unroll 1
  for (int index = block_thread(); index < problem.y.taps * problem.x.taps; index += kThreads) {
    taps[index] = problem.tap<float>(index / problem.x.taps, index % problem.x.taps);
  }
  __syncthreads();

  const int up = problem.y.up, pitch = plan.input_columns.value();
  const int row = top + block_warp() / up * up * kRowsEach + block_warp() % up, column = left + warp_lane();
  const Start y(problem.y, row), x(problem.x, column);
  const float* line = inputs + (y.input - first_row) * pitch + (x.input - first_column);
  float sums[kRowsEach] = {};
#pragma unroll 2
  for (int tap_row = y.tap; tap_row < problem.y.taps; tap_row += up, line += pitch) {
    const float* input = line;
#pragma unroll 4
    for (int tap = x.tap; tap < problem.x.taps; tap += problem.x.up, ++input) {
      const float weight = taps[tap_row * problem.x.taps + tap];
#pragma unroll
      for (int index = 0; index < kRowsEach; ++index)
        sums[index] += weight * input[ptrdiff_t{index} * problem.y.down * pitch];
    }
  }
#pragma unroll
  for (int index = 0; index < kRowsEach; ++index) {
    if (row + index * up >= problem.y.out || column >= problem.x.out) break;
    problem.output.elements.store(problem.output.offset(image, channel, row + index * up, column),
                                  sums[index] * static_cast<float>(problem.gain));
  }
}

}  // namespace

bool suits_tiles(const Problem& problem) {
  const bool planar = problem.input.column_stride == 1 || problem.output.column_stride == 1;
  return !kTilesVariant.is_skipped() && problem.dtype != DType::f64 && planar && kWarps % problem.y.up == 0 &&
         shared_floats(problem) <= kSharedFloats && problem.outputs() > 0 &&
         lesser(problem.x.out, problem.y.out) >= kSide / 4;
}

void run_tiles(const Problem& problem, const Call& call) {
  const int64_t across = ceil_div(problem.x.out, kSide), down = ceil_div(problem.y.out, kSide);
  const Plan plan{Divisor(across), Divisor(down), Divisor(problem.channels), Divisor(span_of(problem.x)),
                  static_cast<int>(span_of(problem.y) * span_of(problem.x))};
  launch(call, tile_kernel,
         {problem.batch * problem.channels * across * down, kThreads, shared_floats(problem) * sizeof(float)}, problem,
         plan);
}

}  // namespace fatops::detail::resample
