// The gradients of the flow and the filter, which need no scatter, and the choice of what to run.
#include <optional>

#include "filter_interpolation/image_gradient.cuh"
#include "filter_interpolation/window.cuh"

namespace fatops::detail::interpolation {
namespace {

// A thread takes its pixel's taps 4 x 4 at a time.
template <typename T>
__global__ void __launch_bounds__(kThreads) taps_kernel(const Problem problem, const RowTiles tiles) {
  using Real = Accumulator<T>;
  const FrameShape& shape = problem.shape;
  const Tile tile = tiles[blockIdx.x];
  const int x = tile.left + warp_lane();
  const int y = tile.top + block_thread() / kWarpSize;
  if (x >= shape.width || y >= shape.height) return;
  const int pixel = y * shape.width + x;
  const int size = problem.size;
  const Footprint<Real> taps(problem, size, tile.item, x, y);
  TapGradients<T> gradients(problem, tile.item, pixel);
#pragma unroll 1
  for (int top = 0; top < size; top += kFastSize) {
#pragma unroll 1
    for (int left = 0; left < size; left += kFastSize) {
      const T* plane = problem.image.of<T>(tile.item);
      const T* grad = problem.grad_output.of<T>(tile.item) + pixel;
      Real products[kFastTaps] = {};
#pragma unroll 1
      for (int channel = 0; channel < problem.channels; ++channel, plane += shape.area(), grad += shape.area()) {
        const Real factor = read(grad);
#pragma unroll
        for (int tap = 0; tap < kFastTaps; ++tap) {
          const int source = taps.pixel(shape, top + tap / kFastSize, left + tap % kFastSize);
          products[tap] += factor * read(row_at(plane, source, sizeof(T)));
        }
      }
      // Loaded together, before the stores that the compiler would not move them across.
      Real coefficients[kFastTaps];
#pragma unroll
      for (int tap = 0; tap < kFastTaps; ++tap) {
        coefficients[tap] =
            gradients.coefficient(lesser(top + tap / kFastSize, size - 1), lesser(left + tap % kFastSize, size - 1));
      }
#pragma unroll
      for (int tap = 0; tap < kFastTaps; ++tap) {
        const int j = top + tap / kFastSize;
        const int i = left + tap % kFastSize;
        if (j < size && i < size) gradients.add(taps, j, i, coefficients[tap], products[tap]);
      }
    }
  }
  gradients.finish();
}

}  // namespace

void backward_cuda(const Problem& problem, Call& call) {
  std::optional<ImageGradient> image_gradient;
  if (problem.grad_image && problem.channels > 0 && problem.shape.pixels() > 0) image_gradient.emplace(problem, call);
  if (!call.start(image_gradient ? image_gradient->variant() : "taps only")) return;
  if (image_gradient) image_gradient->run(call);
  if (!problem.grad_flow && !problem.grad_filter) return;
  const RowTiles tiles(problem.shape);
  with_float_type(problem.dtype, [&](auto type) {
    launch(call, taps_kernel<typename decltype(type)::Type>, {tiles.count(), kThreads}, problem, tiles);
  });
}

}  // namespace fatops::detail::interpolation
