// As a scatter, the image's gradient takes sixteen atomics for each element. But the pattern is the same in every
// channel, so it is inverted once: the output pixels, here called sources, are sorted by the cell in which they land.
// An image pixel is then reached by one run of the sorted sources for each row of cells round it. It gathers them and
// is written once, with no zeroing, and in an order that never changes.
#include "filter_interpolation/image_gradient.cuh"

#include "filter_interpolation/window.cuh"

namespace fatops::detail::interpolation {
namespace {

// A source's cell is the pixel under this tap, which unlike the first lies inside the frame if the size is above 1.
__device__ __forceinline__ int cell_tap(int size) { return greater(size / 2 - 1, 0); }

// The sorted sources.
template <typename Real>
struct Sources {
  const int32_t* starts;   // By cell.
  const uint32_t* places;  // By position: row << 16 | column.
  // [row % size, column % size, position]: a source's weight for the one such image pixel that it reaches.
  const Real* weights;
};

// The sources that reach one image pixel.
template <typename Real>
struct Reach {
  const int32_t* starts;
  const Real* weights;
  int first_row;
  int first_column;
  int end_column;

  __device__ __forceinline__ Reach(const Sources<Real>& sources, const FrameShape& shape, int size, int item, int x,
                                   int y)
      : starts(sources.starts + item * shape.area()),
        weights(sources.weights + int64_t{y % size * size + x % size} * shape.pixels()),
        first_row(y + cell_tap(size) + 1 - size),
        first_column(greater(x + cell_tap(size) + 1 - size, 0)),
        end_column(lesser(x + cell_tap(size) + 1, shape.width)) {}

  // The positions from `x` up to `y` of the sources in one of the `size` rows of cells.
  __device__ __forceinline__ int2 run(const FrameShape& shape, int index) const {
    const int row = first_row + index;
    if (row < 0 || row >= shape.height) return {0, 0};
    return {__ldg(starts + row * shape.width + first_column), __ldg(starts + row * shape.width + end_column)};
  }
};

__device__ __forceinline__ int column_of(uint32_t place) { return static_cast<int>(place & 0xffff); }
__device__ __forceinline__ int row_of(uint32_t place) { return static_cast<int>(place >> 16); }

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    cells_kernel(const Problem problem, const Pixels pixels, const Buckets::Entries entries) {
  if (global_thread() >= pixels.count()) return;
  const auto source = static_cast<int>(global_thread());
  const auto [item, y, x] = pixels[source];
  const Footprint<Real> taps(problem, problem.size, item, x, y);
  const int tap = cell_tap(problem.size);
  const int cell = item * problem.shape.area() + taps.pixel(problem.shape, tap, tap);
  entries.put(source, taps.valid ? cell : problem.shape.pixels());
}

// The taps along one axis, from `x` to `y`, that read the pixel whose coordinate leaves `remainder`. Several do at a
// border, and none beyond it.
__device__ __forceinline__ int2 taps_on(int remainder, int origin, int size, int extent) {
  const int lowest = lesser(origin, extent - 1);
  const int coordinate = lowest + (remainder - lowest + size * int{kMaxFrameSide}) % size;
  if (coordinate < 0 || coordinate >= extent) return {0, -1};
  const int tap = clamp_index(coordinate - origin, size);
  return {coordinate == 0 ? 0 : tap, coordinate == extent - 1 ? size - 1 : tap};
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    weights_kernel(const Problem problem, const Pixels pixels, const Buckets::Contents sorted, uint32_t* places,
                   Accumulator<T>* weights) {
  using Real = Accumulator<T>;
  const FrameShape& shape = problem.shape;
  if (global_thread() >= sorted.starts[shape.pixels()]) return;
  const auto position = static_cast<int>(global_thread());
  const Tile source = pixels[sorted.items[position]];
  places[position] = source.top << 16 | source.left;
  const int size = problem.size;
  const Footprint<Real> taps(problem, size, source.item, source.left, source.top);
  const T* filter = problem.filter.of<T>(source.item) + (source.top * shape.width + source.left);
  const auto weight_of = [&](int j, int i) {
    return taps.share(j, i) * read(filter + int64_t{j * size + i} * shape.area());
  };
  Real* to = weights + position;

  if (size == kFastSize && taps.left >= 0 && taps.top >= 0 && taps.left + size <= shape.width &&
      taps.top + size <= shape.height) {
    Real values[kFastTaps];
#pragma unroll
    for (int slot = 0; slot < kFastTaps; ++slot) {
      values[slot] = weight_of((slot / kFastSize - taps.top) & (kFastSize - 1), (slot - taps.left) & (kFastSize - 1));
    }
    return store_channels(to, shape.pixels(), kFastTaps, values);
  }
#pragma unroll 1
  for (int slot = 0; slot < size * size; ++slot, to += shape.pixels()) {
    const int2 rows = taps_on(slot / size, taps.top, size, shape.height);
    const int2 columns = taps_on(slot % size, taps.left, size, shape.width);
    Real sum = 0;
#pragma unroll 1
    for (int j = rows.x; j <= rows.y; ++j) {
#pragma unroll 1
      for (int i = columns.x; i <= columns.y; ++i) sum += weight_of(j, i);
    }
    *to = sum;
  }
}

// A block takes a few channels of a tile, so that a pixel with very many sources is not left to one thread.
template <typename T>
__global__ void __launch_bounds__(kThreads, kDirectGradientBlocksPerSm)
    direct_kernel(const Problem problem, const StripTiles tiles, const Divisor groups,
                  const Sources<Accumulator<T>> sources, const bool* left_over) {
  using Real = Accumulator<T>;
  auto index = static_cast<int>(blockIdx.x);
  const int first = groups.split(index) * kDirectChannels;
  if (left_over != nullptr && !left_over[index]) return;
  const FrameShape& shape = problem.shape;
  const Tile tile = tiles[index];
  const int64_t area = shape.area();
  const int available = problem.channels - first;
  const T* grad = problem.grad_output.of<T>(tile.item) + first * area;
  const int x = tile.left + warp_lane();
  const int end_row = x < shape.width ? lesser(tile.top + kWarps * kStrip, shape.height) : 0;
#pragma unroll 1
  for (int y = tile.top + block_thread() / kWarpSize; y < end_row; y += kWarps) {
    Real accumulators[kDirectChannels] = {};
    const auto add = [&](int pixel, Real weight) {
#pragma unroll
      for (int channel = 0; channel < kDirectChannels; ++channel) {
        accumulators[channel] += weight * (channel < available ? read(grad + channel * area + pixel) : 0);
      }
    };
    const Reach<Real> reach(sources, shape, problem.size, tile.item, x, y);
#pragma unroll 1
    for (int row = 0; row < problem.size; ++row) {
      const int2 run = reach.run(shape, row);
#pragma unroll 2
      for (int position = run.x; position < run.y; ++position) {
        const uint32_t place = __ldg(sources.places + position);
        add(row_of(place) * shape.width + column_of(place), __ldg(reach.weights + position));
      }
    }
    const int pixel = y * shape.width + x;
    if (!Footprint<Real>(problem, problem.size, tile.item, x, y).valid) add(pixel, 1);
    store_channels(problem.grad_image.of<T>(tile.item) + first * area + pixel, area, available, accumulators);
  }
}

// A source beyond a pixel's sixteenth. These go to a pool in shared memory.
struct alignas(8) ExtraTerm {
  float weight;
  int slot;
};

// The sources of one of a thread's two pixels, as one list.
class Terms {
 public:
  __device__ __forceinline__ Terms(const Problem& problem, const Sources<float>& sources, int item, int x, int y)
      : exists(x < problem.shape.width && y < problem.shape.height),
        copies(exists && !Footprint<float>(problem, kFastSize, item, x, y).valid),
        pixel(exists ? y * problem.shape.width + x : 0),
        places_(sources.places) {
    const Reach<float> reach(sources, problem.shape, kFastSize, item, x, y);
    all_weights_ = reach.weights;
#pragma unroll
    for (int row = 0; row < kFastSize; ++row) {
      const int2 run = exists ? reach.run(problem.shape, row) : int2{0, 0};
      shifts_[row] = run.x - count_;
      count_ += run.y - run.x;
      ends_[row] = count_;
    }
  }

  __device__ __forceinline__ int extras() const { return greater(count_ - kFastTaps, 0); }

  __device__ __forceinline__ Box box() const {
    Box box = Box::none();
    // A batch of loads at a time, which repeats the last term if need be.
#pragma unroll 1
    for (int first = 0; first < count_; first += kFastTaps) {
#pragma unroll
      for (int term = 0; term < kFastTaps; ++term) {
        const uint32_t place = __ldg(places_ + position(lesser(first + term, count_ - 1)));
        box.include({column_of(place), row_of(place), column_of(place), row_of(place)});
      }
    }
    return box;
  }

  __device__ __forceinline__ void load(const Window& window, ExtraTerm* extra_terms) {
    const auto slot_of = [&](int at) {
      const uint32_t place = __ldg(places_ + at);
      return window.slot(column_of(place), row_of(place));
    };
#pragma unroll
    for (int term = 0; term < kFastTaps; ++term) {
      // A missing term loads position 0 rather than branching, which would make the loads wait for each other.
      const int at = term < count_ ? position(term) : 0;
      const float weight = __ldg(all_weights_ + at);
      const int slot = slot_of(at);
      weights_[term] = term < count_ ? weight : 0;
      const uint32_t offset = (term < count_ ? slot : kZeroSlot) * sizeof(float4);
      offsets_[term / 2] = term % 2 == 0 ? offset : offsets_[term / 2] | offset << 16;
    }
#pragma unroll 4
    for (int term = kFastTaps; term < count_; ++term) {
      extra_terms[term - kFastTaps] = {__ldg(all_weights_ + position(term)), slot_of(position(term))};
    }
  }

  __device__ __forceinline__ void sum(const float4* slots, const ExtraTerm* extra_terms,
                                      float (&accumulators)[kGroup]) const {
#pragma unroll
    for (int term = 0; term < kFastTaps; ++term) {
      const uint32_t offset = term % 2 == 0 ? offsets_[term / 2] & 0xffff : offsets_[term / 2] >> 16;
      add_product(accumulators, weights_[term],
                  *reinterpret_cast<const float4*>(reinterpret_cast<const char*>(slots) + offset));
    }
#pragma unroll 2
    for (int index = 0; index < extras(); ++index) {
      const ExtraTerm term = extra_terms[index];
      add_product(accumulators, term.weight, slots[term.slot]);
    }
  }

  bool exists;
  bool copies;
  int pixel;

 private:
  __device__ __forceinline__ int position(int term) const {
    int shift = shifts_[0];
#pragma unroll
    for (int row = 1; row < kFastSize; ++row) shift = term >= ends_[row - 1] ? shifts_[row] : shift;
    return term + shift;
  }

  const uint32_t* places_;
  const float* all_weights_;
  int count_ = 0;
  int ends_[kFastSize];
  int shifts_[kFastSize];
  float weights_[kFastTaps];
  uint32_t offsets_[kFastTaps / 2];  // Into the window, in bytes, two to a register.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kWindowBlocksPerSm)
    window_kernel(const Problem problem, const StripTiles tiles, const Sources<float> sources, int pool_size,
                  bool* left_over) {
  __shared__ int pool_used;
  auto* buffers = dynamic_shared<float4>();
  auto* pool = reinterpret_cast<ExtraTerm*>(buffers + 2 * kSlots);
  if (block_thread() == 0) pool_used = 0;
  __syncthreads();
  const Tile tile = tiles[blockIdx.x];
  const int x = tile.left + warp_lane();
  const int y = tile.top + block_thread() / kWarpSize * kStrip;
  Terms upper(problem, sources, tile.item, x, y);
  Terms lower(problem, sources, tile.item, x, y + 1);
  const int extras = lesser(upper.extras(), pool_size + 1) + lesser(lower.extras(), pool_size + 1);
  const int upper_extras = extras > 0 ? atomicAdd(&pool_used, extras) : 0;
  Box box = Box::none();
  if (extras <= pool_size) {
    box = upper.box();
    box.include(lower.box());
  }
  const Window window(bounds_over_block(box));
  const bool fits = window.fits() && pool_used <= pool_size;
  if (block_thread() == 0) left_over[blockIdx.x] = !fits;
  if (!fits) return;

  const int lower_extras = upper_extras + upper.extras();
  upper.load(window, pool + upper_extras);
  lower.load(window, pool + lower_extras);
  const int plane_bytes = problem.shape.area() * sizeof(T);
  const T* grad = problem.grad_output.of<T>(tile.item);
  window.for_each_group(problem, grad, buffers, [&](const float4* slots, int first) {
    const auto finish = [&](const Terms& terms, const ExtraTerm* extra_terms) {
      float accumulators[kGroup] = {};
      terms.sum(slots, extra_terms, accumulators);
      // Used inside the branch, so that no other warp waits here for the loads that are in flight.
      if (terms.copies) {
#pragma unroll
        for (int channel = 0; channel < kGroup; ++channel) {
          accumulators[channel] += read(row_at(grad + terms.pixel, first + channel, plane_bytes));
          const int next = lesser(first + kGroup + channel, problem.channels - 1);
          ptx::prefetch_to_l2(row_at(grad + terms.pixel, next, plane_bytes));
        }
      }
      if (terms.exists) store_group(problem.grad_image.of<T>(tile.item), plane_bytes, first, terms.pixel, accumulators);
    };
    finish(upper, pool + upper_extras);
    finish(lower, pool + lower_extras);
  });
}

}  // namespace

ImageGradient::ImageGradient(const Problem& problem, Call& call)
    : problem_(problem),
      sources_(call, problem.shape.pixels(), problem.shape.pixels()),
      places_(call.scratch<uint32_t>(problem.shape.pixels())),
      weights_(call.scratch_bytes(int64_t{problem.size} * problem.size * problem.shape.pixels(),
                                  size_of(accumulator_dtype(problem.dtype)))),
      left_over_(choose_kernel(problem, call.refusals()) == Kernel::windows
                     ? call.scratch<bool>(StripTiles(problem.shape).count())
                     : nullptr) {}

void ImageGradient::run(const Call& call) const {
  with_float_type(problem_.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    using Real = Accumulator<T>;
    const Pixels pixels(problem_.shape);
    const Grid each_pixel = grid_for(pixels.count(), kThreads);
    launch(call, cells_kernel<Real>, each_pixel, problem_, pixels, sources_.entries());
    const Buckets::Contents sorted = sources_.run(call);
    launch(call, weights_kernel<T>, each_pixel, problem_, pixels, sorted, places_, static_cast<Real*>(weights_));

    const Sources<Real> sources{sorted.starts, places_, static_cast<Real*>(weights_)};
    const StripTiles tiles(problem_.shape);
    if constexpr (std::is_same_v<Real, float>) {
      if (left_over_ != nullptr) {
        const size_t shared_bytes = gradient_shared_bytes(call.gpu());
        const auto pool_size = static_cast<int>((shared_bytes - 2 * kSlots * sizeof(float4)) / sizeof(ExtraTerm));
        launch(call, window_kernel<T>, {tiles.count(), kThreads, shared_bytes}, problem_, tiles, sources, pool_size,
               left_over_);
      }
    }
    const Divisor groups(ceil_div(problem_.channels, kDirectChannels));
    launch(call, direct_kernel<T>, {tiles.count() * groups.value(), kThreads}, problem_, tiles, groups, sources,
           left_over_);
  });
}

}  // namespace fatops::detail::interpolation
