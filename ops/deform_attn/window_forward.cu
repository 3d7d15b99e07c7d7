// The forward pass of DCNv3 and DCNv4, whose groups have 16 channels, or a few such slices.
//
// Two lanes in 16 bits, or four in fp32, take one slice of an output pixel. They share out the locating of its taps.
// Neighbouring lanes take the slices of one cache line, which lie in different banks wherever their samples fall, and a
// block takes a compact patch of pixels, whose windows overlap in the L1 cache.
#include "core/cuda/divisor.cuh"
#include "deform_attn/head_dim_32.cuh"
#include "deform_attn/interior.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace window_forward;

constexpr int kLineBytes = 128;
constexpr int kTaps = 9;  // That are located together. Odd, so that a warp's slices read different banks.

template <typename T>
constexpr int kSliceLanes = kSliceChannels / kPerVector<T>;

// Slices are visited image by image, run by run, and then by bands of rows, column by column.
struct Params {
  int slices;  // Of the whole output.
  int band_rows;
  int pitch_bytes;
  float scale;
  Divisor run, queries, runs, band, full_column, last_column, slices_per_head, kernel_rows;

  Params(const Problem& problem, int line_slices) {
    const Window& window = problem.window;
    const int pixel_slices = problem.pixel_pitch() / kSliceChannels;
    slices = static_cast<int>(problem.batch * problem.queries * pixel_slices);
    band_rows = lesser(kBandRows, window.rows.outputs);
    pitch_bytes = static_cast<int>(problem.pixel_pitch() * size_of(problem.dtype));
    scale = static_cast<float>(window.scale);
    run = Divisor(pixel_slices % line_slices == 0 ? line_slices : pixel_slices);
    queries = Divisor(problem.queries);
    runs = Divisor(pixel_slices / run.value());
    band = Divisor(int64_t{band_rows} * window.columns.outputs);
    full_column = Divisor(band_rows);
    last_column = Divisor((window.rows.outputs - 1) % band_rows + 1);
    slices_per_head = Divisor(problem.channels / kSliceChannels);
    kernel_rows = Divisor(window.rows.kernel_size);
  }
};

struct Slice {
  int image;
  int row;
  int column;
  int index;  // In its pixel.

  __device__ __forceinline__ Slice(const Params& params, const Window& window, int position) : image(position) {
    const int in_run = params.run.split(image);
    int band = params.queries.split(image);
    index = params.runs.split(image) * params.run.value() + in_run;
    column = params.band.split(band);
    const int first_row = band * params.band_rows;
    const bool is_last = first_row + params.band_rows > window.rows.outputs;
    row = first_row + (is_last ? params.last_column.split(column) : params.full_column.split(column));
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    window_forward_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Params params, T* output) {
  constexpr int kLanes = kSliceLanes<T>, kEach = kPerVector<T>, kRounds = ceil_div(kTaps, kLanes);
  const Window& window = problem.window;
  const Level& level = problem.levels[0];
  const int lane = block_thread() % kLanes;
  const auto position = static_cast<int>(global_thread() / kLanes);
  const Slice slice(params, window, min(position, params.slices - 1));
  const int query = slice.image * problem.queries + slice.row * window.columns.outputs + slice.column;
  const int head = params.slices_per_head.quotient(slice.index);
  const T* offsets = static_cast<const T*>(problem.locations.data) + window.offsets.first(query, head);
  const T* weights = static_cast<const T*>(problem.weights.data) + window.weights.first(query, head);
  const int channel = slice.index * kSliceChannels + lane * kEach;
  const T* left =
      row_at(static_cast<const T*>(problem.value) + channel, slice.image * problem.pixels, params.pitch_bytes);
  const T* right = row_at(left, 1, params.pitch_bytes);
  InteriorSample* samples = dynamic_shared<InteriorSample>() + block_thread() / kLanes * kTaps;

  float sums[kEach] = {};
#pragma unroll 1
  for (int first = 0; first < problem.points; first += kTaps) {
    float stored[kRounds][3];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned point = min(first + round * kLanes + lane, problem.points - 1);
      const T* from[] = {offsets + 2 * point, offsets + 2 * point + 1, weights + point};
#pragma unroll
      for (int field = 0; field < 3; ++field)
        stored[round][field] = widen(bit_cast<T>(Pack<T, 1>::load_constant(from[field])));
    }
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int slot = round * kLanes + lane;
      int tap_column = window.tap_of(first + slot);
      const int tap_row = params.kernel_rows.split(tap_column);
      const auto [across, down, weight] = stored[round];
      const InteriorSample sample({window.columns.position(slice.column, tap_column, across, params.scale),
                                   window.rows.position(slice.row, tap_row, down, params.scale)},
                                  first + slot < problem.points ? weight : 0, static_cast<float>(level.width),
                                  static_cast<float>(level.height));
      if (slot < kTaps) samples[slot] = sample;
    }
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kTaps; ++slot) {
      const InteriorSample sample = samples[slot];
      Pack<T, kEach> corners[4];
      load_cell(left, right, sample.top_left, level.width, params.pitch_bytes, corners);
      sample.add(corners, sums);
    }
  }
  if (position >= params.slices) return;
  if (has_nan(sums)) exact_sums<true>(problem, &level, {query, head, 0, 0}, left, sums);
  store_narrowed(row_at(output + channel, query, params.pitch_bytes), sums);
}

}  // namespace

void forward_window(const Problem& problem, void* output, const Call& call) {
  with_single_precision_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    const Params params(problem, kLineBytes / (kSliceChannels * sizeof(T)));
    Grid grid = grid_for(int64_t{params.slices} * kSliceLanes<T>, kThreads);
    grid.shared_bytes = grid.threads / kSliceLanes<T> * kTaps * sizeof(InteriorSample);
    launch(call, window_forward_kernel<T>, grid, problem, params, static_cast<T*>(output));
  });
}

}  // namespace fatops::detail::deform_attn
