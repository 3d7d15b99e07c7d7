// The general kernel, one thread for each result, and the launch of whichever kernel is chosen.
#include "core/cuda/marker.cuh"
#include "upfirdn2d/kernels.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::upfirdn2d>();

namespace resample {
namespace {

constexpr int kThreads = 256;

// The same rows of a run of planes.
struct Region {
  int64_t first_plane;
  int64_t planes;
  int first_row;
  int rows;
};

// Returns the remainder and leaves the quotient. 64-bit division is a long subroutine, so it is avoided where it can
// be.
__device__ int64_t split(int64_t& number, int64_t divisor) {
  const int64_t whole =
      (number | divisor) >> 32 == 0 ? static_cast<uint32_t>(number) / static_cast<uint32_t>(divisor) : number / divisor;
  const int64_t remainder = number - whole * divisor;
  number = whole;
  return remainder;
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    general_kernel(const Problem problem, const Region region, bool channels_first) {
  int64_t rest = global_thread();
  if (rest >= region.planes * region.rows * problem.x.out) return;
  int64_t channel = channels_first ? split(rest, problem.channels) : 0;
  const auto column = static_cast<int>(split(rest, problem.x.out));
  const int row = region.first_row + static_cast<int>(split(rest, region.rows));
  int64_t image = region.first_plane + rest;
  if (!channels_first) channel = split(image, problem.channels);

  const Reach down(problem.y, row);
  const Reach across(problem.x, column);
  Real sum = 0;
#pragma unroll 1
  for (int i = 0; i < down.count; ++i) {
    const int64_t start = problem.input.offset(image, channel, down.first + i, across.first);
#pragma unroll 2
    for (int j = 0; j < across.count; ++j) {
      sum += problem.input.elements.load<Real>(start + j * problem.input.column_stride) *
             problem.tap<Real>(down.tap + i * problem.y.up, across.tap + j * problem.x.up);
    }
  }
  problem.output.elements.store(problem.output.offset(image, channel, row, column),
                                sum * static_cast<Real>(problem.gain));
}

void run_general(const Problem& problem, const Region& region, bool channels_first, const Call& call) {
  with_accumulator_type(problem.dtype, [&](auto type) {
    launch(call, general_kernel<typename decltype(type)::Type>,
           grid_for(region.planes * region.rows * problem.x.out, kThreads), problem, region, channels_first);
  });
}

// Computes again the results that one input row reaches.
void redo_around(const Problem& problem, int64_t plane, int input_row, const Call& call) {
  const int position = input_row * problem.y.up + problem.y.pad;
  const int first = greater(-floor_div(problem.y.taps - 1 - position, problem.y.down), 0);
  const int end = lesser(floor_div(position, problem.y.down) + 1, problem.y.out);
  if (first < end) run_general(problem, {plane, 1, first, end - first}, false, call);
}

void resample_by_strips(const Problem& problem, Kernel kernel, Call& call) {
  const char* name = kernel == Kernel::strips_4x4       ? "strips, 4 x 4"
                     : kernel == Kernel::strips_12_taps ? "strips, 12 taps separable"
                                                        : "strips, 4 x 4, channels last";
  if (!call.start(name)) return;
  const SkippedRows skipped = run_strips(problem, kernel, call);
  if (skipped.first) redo_around(problem, 0, 0, call);
  if (skipped.last) redo_around(problem, problem.batch * problem.channels - 1, problem.y.in - 1, call);
}

void resample_by_passes(const Problem& problem, Call& call) {
  const Passes passes = plan_passes(problem, call);
  Refusals unlogged;  // The log names the first pass's kernel.
  const bool tiled[] = {takes_tiles(passes.of[0], call.refusals()),
                        passes.count == 2 && takes_tiles(passes.of[1], unlogged)};
  if (!call.start(passes.count == 2 ? (tiled[0] ? "tiles, two passes" : "general, two passes")
                                    : (tiled[0] ? "tiles" : "general")))
    return;
  for (int index = 0; index < passes.count; ++index) {
    const Problem& pass = passes.of[index];
    if (tiled[index]) {
      run_tiles(pass, call);
    } else {
      run_general(pass, {0, pass.batch * pass.channels, 0, pass.y.out},
                  pass.channels > 1 && pass.output.channel_stride == 1, call);
    }
  }
}

}  // namespace

void resample_cuda(const Problem& problem, Call& call) {
  const Kernel kernel = choose_kernel(problem, call.gpu(), call.refusals());
  if (kernel == Kernel::by_passes) return resample_by_passes(problem, call);
  if (kernel == Kernel::bands) {
    if (call.start("bands")) run_bands(problem, call);
    return;
  }
  if (kernel != Kernel::long_filter) return resample_by_strips(problem, kernel, call);
  void* between =
      call.scratch_bytes(problem.batch * problem.channels * problem.y.in, problem.x.out * int64_t{sizeof(float)});
  if (call.start("long filter")) run_long_filter(problem, static_cast<float*>(between), call);
}

}  // namespace resample
}  // namespace fatops::detail
