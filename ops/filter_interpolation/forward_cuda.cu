// The forward pass: through a window in shared memory for many channels, and otherwise straight from the cache.
#include "core/cuda/marker.cuh"
#include "filter_interpolation/window.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::filter_interpolation>();

namespace interpolation {
namespace {

template <typename T, int InFlight>
__device__ __forceinline__ void copy_pixel(const Problem& problem, int item, int pixel) {
  const int64_t area = problem.shape.area();
  const T* image = problem.image.of<T>(item) + pixel;
#pragma unroll 1
  for (int first = 0; first < problem.channels; first += InFlight) {
    Accumulator<T> values[InFlight];
#pragma unroll
    for (int channel = 0; channel < InFlight; ++channel) {
      values[channel] = read(image + lesser(first + channel, problem.channels - 1) * area);
    }
    store_channels(problem.output.of<T>(item) + first * area + pixel, area, problem.channels - first, values);
  }
}

// The channels of a valid pixel, for a 4 x 4 filter whose weights stay in registers. There must be `InFlight` or more.
template <typename T, int InFlight>
__device__ __forceinline__ void gather_4x4(const Problem& problem, int item, int pixel,
                                           const Footprint<Accumulator<T>>& taps,
                                           const Accumulator<T> (&weights)[kFastTaps]) {
  const int64_t area = problem.shape.area();
#pragma unroll 1
  for (int next = 0; next < problem.channels; next += InFlight) {
    const int first = lesser(next, problem.channels - InFlight);
    const T* plane = problem.image.of<T>(item) + first * area;
    Accumulator<T> accumulators[InFlight] = {};
#pragma unroll
    for (int channel = 0; channel < InFlight; ++channel, plane += area) {
#pragma unroll
      for (int tap = 0; tap < kFastTaps; ++tap) {
        const int source = taps.pixel(problem.shape, tap / kFastSize, tap % kFastSize);
        accumulators[channel] += weights[tap] * read(row_at(plane, source, sizeof(T)));
      }
    }
    store_channels(problem.output.of<T>(item) + first * area + pixel, area, InFlight, accumulators);
  }
}

template <typename T>
__device__ __forceinline__ void load_weights(const Problem& problem, int item, int pixel,
                                             const Footprint<Accumulator<T>>& taps,
                                             Accumulator<T> (&weights)[kFastTaps]) {
  const T* filter = problem.filter.of<T>(item) + pixel;
#pragma unroll
  for (int tap = 0; tap < kFastTaps; ++tap) {
    weights[tap] = taps.share(tap / kFastSize, tap % kFastSize) * read(filter + int64_t{tap} * problem.shape.area());
  }
}

template <typename T>
__device__ __forceinline__ void gather_any(const Problem& problem, int item, int pixel,
                                           const Footprint<Accumulator<T>>& taps) {
  const int64_t area = problem.shape.area();
  const T* image = problem.image.of<T>(item);
#pragma unroll 1
  for (int first = 0; first < problem.channels; first += kGroup) {
    const T* filter = problem.filter.of<T>(item) + pixel;
    Accumulator<T> accumulators[kGroup] = {};
#pragma unroll 1
    for (int j = 0; j < problem.size; ++j) {
#pragma unroll 1
      for (int i = 0; i < problem.size; ++i, filter += area) {
        const Accumulator<T> weight = taps.share(j, i) * read(filter);
        const T* source = image + taps.pixel(problem.shape, j, i);
#pragma unroll
        for (int channel = 0; channel < kGroup; ++channel) {
          accumulators[channel] += weight * read(source + lesser(first + channel, problem.channels - 1) * area);
        }
      }
    }
    store_channels(problem.output.of<T>(item) + first * area + pixel, area, problem.channels - first, accumulators);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kDirectBlocksPerSm)
    direct_kernel(const Problem problem, const RowTiles tiles) {
  using Real = Accumulator<T>;
  const Tile tile = tiles[blockIdx.x];
  const int x = tile.left + warp_lane();
  const int y = tile.top + block_thread() / kWarpSize;
  if (x >= problem.shape.width || y >= problem.shape.height) return;
  const int pixel = y * problem.shape.width + x;
  const Footprint<Real> taps(problem, problem.size, tile.item, x, y);
  if (problem.size == kFastSize) {
    Real weights[kFastTaps];
    load_weights<T>(problem, tile.item, pixel, taps, weights);
    if (taps.valid) gather_4x4<T, 1>(problem, tile.item, pixel, taps, weights);
  } else if (taps.valid) {
    gather_any<T>(problem, tile.item, pixel, taps);
  }
  if (!taps.valid) copy_pixel<T, kGroup>(problem, tile.item, pixel);
}

// One of a thread's two pixels. Outside the frame it stands in for the nearest one, and writes nothing.
template <typename T>
struct StripPixel {
  bool exists;
  int pixel;
  Footprint<float> taps;
  float weights[kFastTaps];

  __device__ __forceinline__ StripPixel(const Problem& problem, int item, int x, int y)
      : StripPixel(problem, item, lesser(x, problem.shape.width - 1), lesser(y, problem.shape.height - 1),
                   x < problem.shape.width && y < problem.shape.height) {}

  __device__ __forceinline__ StripPixel(const Problem& problem, int item, int x, int y, bool in_frame)
      : exists(in_frame), pixel(y * problem.shape.width + x), taps(problem, kFastSize, item, x, y) {
    load_weights<T>(problem, item, pixel, taps, weights);
  }

  __device__ __forceinline__ bool gathers() const { return exists && taps.valid; }
  __device__ __forceinline__ bool copies() const { return exists && !taps.valid; }

  __device__ __forceinline__ Box box() const {
    return gathers() ? Box{taps.left, taps.top, taps.left + kFastSize - 1, taps.top + kFastSize - 1} : Box::none();
  }

  __device__ __forceinline__ int corner(const Window& window) const {
    return gathers() ? window.slot(taps.left, taps.top) : 0;
  }

  __device__ __forceinline__ void add_row(float (&accumulators)[kGroup], int j, const float4 (&row)[kFastSize]) const {
#pragma unroll
    for (int i = 0; i < kFastSize; ++i) add_product(accumulators, weights[j * kFastSize + i], row[i]);
  }
};

__device__ __forceinline__ void load_row(const float4* from, float4 (&row)[kFastSize]) {
#pragma unroll
  for (int i = 0; i < kFastSize; ++i) row[i] = from[i];
}

// Where the flow is smooth, the lower pixel's taps lie one row below the upper one's. Three rows then serve both,
// which makes 20 loads for the two instead of 32.
template <typename T>
__global__ void __launch_bounds__(kThreads, kWindowBlocksPerSm)
    window_kernel(const Problem problem, const StripTiles tiles) {
  __shared__ float4 buffers[2 * kSlots];
  const Tile tile = tiles[blockIdx.x];
  const int x = tile.left + warp_lane();
  const int y = tile.top + block_thread() / kWarpSize * kStrip;
  const StripPixel<T> upper(problem, tile.item, x, y);
  const StripPixel<T> lower(problem, tile.item, x, y + 1);
  Box box = upper.box();
  box.include(lower.box());
  box = bounds_over_block(box);
  const Window window(box);

  if (!window.fits()) {
    if (upper.gathers()) gather_4x4<T, kGroup>(problem, tile.item, upper.pixel, upper.taps, upper.weights);
    if (lower.gathers()) gather_4x4<T, kGroup>(problem, tile.item, lower.pixel, lower.taps, lower.weights);
  } else if (!box.empty()) {
    const int pitch = window.pitch();
    const int upper_corner = upper.corner(window);
    const int lower_corner = lower.corner(window);
    const bool shares_rows = lower_corner == upper_corner + pitch;
    const int plane_bytes = problem.shape.area() * sizeof(T);
    T* output = problem.output.of<T>(tile.item);
    window.for_each_group(problem, problem.image.of<T>(tile.item), buffers, [&](const float4* slots, int first) {
      float upper_accumulators[kGroup] = {};
      float lower_accumulators[kGroup] = {};
      float4 row[kFastSize];
#pragma unroll
      for (int j = 0; j <= kFastSize; ++j) {
        if (j < kFastSize) {
          load_row(slots + upper_corner + j * pitch, row);
          upper.add_row(upper_accumulators, j, row);
        }
        if (j > 0) {
          if (j == kFastSize || !shares_rows) load_row(slots + lower_corner + (j - 1) * pitch, row);
          lower.add_row(lower_accumulators, j - 1, row);
        }
      }
      if (upper.gathers()) store_group(output, plane_bytes, first, upper.pixel, upper_accumulators);
      if (lower.gathers()) store_group(output, plane_bytes, first, lower.pixel, lower_accumulators);
    });
  }
#pragma unroll 1
  for (int row = 0; row < kStrip; ++row) {
    if (row == 0 ? upper.copies() : lower.copies()) {
      copy_pixel<T, kCopiesInFlight>(problem, tile.item, row == 0 ? upper.pixel : lower.pixel);
    }
  }
}

}  // namespace

void forward_cuda(const Problem& problem, Call& call) {
  const bool by_windows = choose_kernel(problem, call.refusals()) == Kernel::windows;
  if (!call.start(by_windows ? "windows" : "direct")) return;
  if (by_windows) {
    const StripTiles tiles(problem.shape);
    return with_single_precision_type(problem.dtype, [&](auto type) {
      launch(call, window_kernel<typename decltype(type)::Type>, {tiles.count(), kThreads}, problem, tiles);
    });
  }
  const RowTiles tiles(problem.shape);
  with_float_type(problem.dtype, [&](auto type) {
    launch(call, direct_kernel<typename decltype(type)::Type>, {tiles.count(), kThreads}, problem, tiles);
  });
}

}  // namespace interpolation
}  // namespace fatops::detail
