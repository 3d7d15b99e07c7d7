// A 4 x 4 blur of narrow fp32 planes, from sm_80. A band of whole rows is one run of memory, so a block copies it to
// shared memory in aligned chunks whatever the width is. Each thread then walks down a part of one output column.
#include "core/cuda/divisor.cuh"
#include "core/cuda/ptx.cuh"
#include "upfirdn2d/kernels.cuh"

namespace fatops::detail::resample {
namespace {

__global__ void __launch_bounds__(bands::kMostThreads, bands::blocks_per_sm(FATOPS_ARCH))
    band_kernel(const Problem problem, const Bands cut, const Divisor bands_per_plane, const Divisor width) {
  if constexpr (FATOPS_ARCH >= kBandsArch) {
    constexpr int kTaps = 4, kChunk = 4;
    const Axis &x = problem.x, &y = problem.y;
    auto plane = static_cast<int>(blockIdx.x);
    const int first = bands_per_plane.split(plane) * cut.rows, end = min(first + cut.rows, y.out);
    const int top = min(max(first - y.pad, 0), y.in), bottom = min(end + kTaps - 1 - y.pad, y.in);
    const int64_t start = (int64_t{plane} * y.in + top) * x.in;
    const int skipped = static_cast<int>(start % kChunk), count = skipped + (bottom - top) * x.in;
    const float* const from = static_cast<const float*>(problem.input.elements.data) + (start - skipped);
    float* const band = dynamic_shared<float>();
    for (int index = kChunk * block_thread(); index + kChunk <= count; index += kChunk * block_size())
      ptx::copy_async(band + index, from + index, kChunk * sizeof(float));
    ptx::commit_copies();
    // A whole chunk here could reach beyond the array.
    if (block_thread() < count % kChunk) band[count - 1 - block_thread()] = from[count - 1 - block_thread()];

    // A lane loads one tap and the warp shares them.
    const float own =
        static_cast<float>(problem.gain) * problem.tap<float>(warp_lane() / kTaps % kTaps, warp_lane() % kTaps);
    float taps[kTaps * kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps; ++tap) taps[tap] = __shfl_sync(kWholeWarp, own, tap);
    int part = block_thread();
    const int column = width.split(part), left = column - x.pad;
    const int begin = first + part * cut.thread_rows, stop = min(begin + cut.thread_rows, end);
    ptx::wait_for_copies<0>();
    __syncthreads();
    if (begin >= stop) return;

    float* to = static_cast<float*>(problem.output.elements.data) + (int64_t{plane} * y.out + begin) * x.out + column;
    // It wraps where the padding is large, but then no element exists.
    unsigned at = skipped + static_cast<unsigned>(begin - y.pad - top) * x.in + left;
    float waiting[kTaps] = {};  // Output row `row - index` has had `index + 1` input rows.
    const auto add_row = [&](int row) {
      float window[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        window[tap] = within(row - y.pad, y.in) && within(left + tap, x.in) ? band[at + tap] : 0;
      at += x.in;
#pragma unroll
      for (int index = kTaps - 1; index >= 0; --index) {
        waiting[index] = index == 0 ? 0 : waiting[index - 1];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) waiting[index] += taps[index * kTaps + tap] * window[tap];
      }
    };
#pragma unroll
    for (int row = 0; row < kTaps - 1; ++row) add_row(begin + row);
#pragma unroll 2
    for (int row = begin; row < stop; ++row, to += x.out) {
      add_row(row + kTaps - 1);
      *to = waiting[kTaps - 1];
    }
  }
}

}  // namespace

void run_bands(const Problem& problem, const Call& call) {
  const Bands cut(problem);
  const int bands_per_plane = ceil_div(problem.y.out, cut.rows);
  const Grid grid{problem.batch * problem.channels * bands_per_plane, cut.threads, cut.shared_bytes};
  launch(call, band_kernel, grid, problem, cut, Divisor(bands_per_plane), Divisor(problem.x.out));
}

}  // namespace fatops::detail::resample
