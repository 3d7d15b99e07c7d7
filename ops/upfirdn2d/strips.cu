// A thread owns a few output columns and walks down a strip of rows. Each input row is read once and added to all the
// output rows that it reaches, which wait in registers. There is no shared memory and no barrier, and threads are
// numbered straight through columns, strips and planes, so narrow planes waste no lanes.
#include "core/cuda/divisor.cuh"
#include "core/layout.h"
#include "upfirdn2d/kernels.cuh"
#include "upfirdn2d/rows.cuh"

namespace fatops::detail::resample {
namespace {

using strips::kRowsAhead;
using strips::kThreads;

// `Channels` per thread is 1 for planar arrays, and kInterleavedChannels for channels_last.
template <typename T, int Up, int Down, int Taps, int Channels>
struct Shape {
  static constexpr int kUp = Up;
  static constexpr int kDown = Down;
  static constexpr int kTaps = Taps;
  static constexpr int kChannels = Channels;
  static constexpr bool kSeparable = Taps > 4;
  static constexpr bool kMayFactor = !kSeparable && Up == 1 && Down == 1;
  static constexpr int kColumns = (Channels > 1 || kSeparable ? 4 : kPerVector<T>) / (kSeparable ? 1 : Down);
  static constexpr int kWindow = ((kColumns - 1) * Down + Taps - 1) / Up + 1;
  // A step reads Down input rows and finishes Up output rows, which have then been through kStages steps.
  static constexpr int kStages = Taps / (Up * Down);
  static constexpr int kBlocksPerSm = strips::blocks_per_sm(FATOPS_ARCH, sizeof(T), Taps, Channels > 1);
};

// Origins are shifted so that every thread meets the filter in the same phase.
struct Strips {
  Divisor channel_groups;  // 1 for planar arrays, whose channels count as planes.
  Divisor runs;
  Divisor strips;
  int steps;  // That finish rows, per strip.
  int threads;
  int planes;
  int first_column;
  int first_row;
  SkippedRows skipped;
  // Misaligned rows are written in aligned packs too, since single elements would double the stores. A warp's last lane
  // then only repeats the next warp's first, so that every lane that stores has a right neighbour.
  bool is_aligned;
  // 1 if each row has a further run before its first, which computes the end of the row above, for the pack across
  // both.
  int seam_runs;
};

// The same interface as RowWindow and RowWriter, for channels_last, where every access is aligned.
template <typename T, int N>
struct PixelRun {
  using Pixel = Pack<T, kInterleavedChannels>;
  struct Loaded {
    Pixel pixels[N];
  };
  int begin;
  int end;
  int pitch;

  __device__ __forceinline__ Loaded load(const T* first, bool row_exists) const {
    Loaded loaded;
#pragma unroll
    for (int index = 0; index < N; ++index) {
      const bool exists = row_exists && index >= begin && index < end;
      loaded.pixels[index] = exists ? Pixel::load_constant(first + int64_t{index} * pitch) : Pixel{};
    }
    return loaded;
  }

  __device__ __forceinline__ void unpack(const Loaded& loaded, float (&values)[N][kInterleavedChannels]) const {
#pragma unroll
    for (int index = 0; index < N; ++index) widen_pack(loaded.pixels[index], values[index]);
  }

  __device__ __forceinline__ void store(T* first, bool row_exists, bool /*ends_singly*/,
                                        const float (&values)[N][kInterleavedChannels]) const {
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if (row_exists && index >= begin && index < end) store_narrowed(first + int64_t{index} * pitch, values[index]);
    }
  }
};

template <typename S>
class Filter {
 public:
  using Row = float[S::kColumns][S::kChannels];
  using Window = float[S::kWindow][S::kChannels];

  // A lane loads one tap and the warp shares them.
  __device__ explicit Filter(const Problem& problem) : gain_(static_cast<float>(problem.gain)) {
    const int index = lesser(warp_lane(), kCount - 1), row = index / S::kTaps, column = index % S::kTaps;
    const float given = S::kSeparable ? problem.coefficient<float>(index) : problem.tap<float>(row, column);
    float own = S::kSeparable ? given : gain_ * given;
    if constexpr (S::kMayFactor) {
      const float corner = __shfl_sync(kWholeWarp, given, 0), above = __shfl_sync(kWholeWarp, given, column);
      const float ratio = __shfl_sync(kWholeWarp, given, row * S::kTaps) / corner;
      is_factored_ = __all_sync(kWholeWarp, ratio * above == given) != 0;
      if (is_factored_) own = row == 0 ? given : gain_ * ratio;
    }
#pragma unroll
    for (int tap = 0; tap < kCount; ++tap) taps_[tap] = __shfl_sync(kWholeWarp, own, tap);
  }

  // Whether a 4 x 4 filter is exactly an outer product, as StyleGAN's is, and so takes half the multiply-adds. The
  // first row of the taps is then the horizontal factor, and each other row holds its vertical one.
  __device__ __forceinline__ bool is_factored() const { return is_factored_; }

  // Adds input row `part` of a step to the waiting rows. The first part also moves them on by a stage, for free.
  template <bool Factored>
  __device__ __forceinline__ void add(const Window& window, int part, Row (&waiting)[S::kStages][S::kUp]) const {
    Row across = {};
    if constexpr (S::kSeparable || Factored) convolve(window, taps_, across);
    if constexpr (S::kSeparable) each(across, [&](float& value, int, int) { value *= gain_; });
#pragma unroll
    for (int stage = S::kStages - 1; stage >= 0; --stage) {
#pragma unroll
      for (int phase = 0; phase < S::kUp; ++phase) {
        const int tap = stage * S::kUp * S::kDown + part + S::kUp - 1 - phase;
        Row& accumulators = waiting[stage][phase];
        if (part == 0) {
          each(accumulators, [&](float& sum, int column, int channel) {
            sum = stage == 0 ? 0 : waiting[greater(stage - 1, 0)][phase][column][channel];
          });
        }
        if constexpr (S::kSeparable || Factored) {
          const float weight = S::kSeparable ? taps_[tap] : tap == 0 ? gain_ : taps_[tap * S::kTaps];
          each(accumulators, [&](float& sum, int column, int channel) { sum += weight * across[column][channel]; });
        } else {
          convolve(window, &taps_[tap * S::kTaps], accumulators);
        }
      }
    }
  }

 private:
  static constexpr int kCount = S::kSeparable ? S::kTaps : S::kTaps * S::kTaps;

  template <typename Body>
  static __device__ __forceinline__ void each(Row& row, const Body& body) {
#pragma unroll
    for (int column = 0; column < S::kColumns; ++column) {
#pragma unroll
      for (int channel = 0; channel < S::kChannels; ++channel) body(row[column][channel], column, channel);
    }
  }

  static __device__ __forceinline__ void convolve(const Window& window, const float* taps, Row& accumulators) {
#pragma unroll
    for (int tap = 0; tap < S::kTaps; ++tap) {
      each(accumulators, [&](float& sum, int column, int channel) {
        const int position = column * S::kDown + tap;
        if (position % S::kUp == 0) sum += taps[tap] * window[position / S::kUp][channel];
      });
    }
  }

  float taps_[kCount];
  float gain_;
  bool is_factored_ = false;
};

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads, S::kBlocksPerSm) strip_kernel(const Problem problem, const Strips strips) {
  const bool is_aligned = S::kChannels > 1 || strips.is_aligned;
  const int64_t thread = global_thread() - (is_aligned ? 0 : global_thread() / kWarpSize);
  const bool stores = thread < strips.threads && (is_aligned || warp_lane() + 1 < kWarpSize);
  int plane = static_cast<int>(lesser<int64_t>(thread, strips.threads - 1));
  const int channel = S::kChannels > 1 ? strips.channel_groups.split(plane) * S::kChannels : 0;
  const int run = strips.runs.split(plane);
  const bool is_seam = S::kChannels == 1 && S::kUp == 1 && run < strips.seam_runs;
  const int first_step = strips.strips.split(plane) * strips.steps;

  const int out_column = strips.first_column + (run - strips.seam_runs) * S::kColumns;
  const int in_column = ((out_column + (is_seam ? problem.x.out : 0)) * S::kDown - problem.x.pad) / S::kUp;
  int out_row = strips.first_row + (first_step - S::kStages + 1) * S::kUp;
  int in_row = ((strips.first_row + first_step * S::kUp) * S::kDown - problem.y.pad + S::kUp - 1) / S::kUp;
  if (is_seam) in_row -= S::kDown;
  const int out_begin = greater(strips.first_row + first_step * S::kUp, is_seam ? 1 : 0);
  const int in_begin = plane == 0 && strips.skipped.first ? 1 : 0;
  const int in_end = lesser(problem.y.in - (plane == strips.planes - 1 && strips.skipped.last ? 1 : 0),
                            in_row + (strips.steps + S::kStages - 1) * S::kDown);
  const auto start_of = [&](const Planes& planes, int row, int column) {
    return static_cast<T*>(planes.elements.data) +
           (S::kChannels > 1 ? planes.offset(plane, channel, row, column) : planes.offset(0, plane, row, column));
  };
  const T* in = start_of(problem.input, in_row, in_column);
  T* out = start_of(problem.output, out_row, out_column);

  const auto pitch = static_cast<int>(problem.channels);
  const auto reader = [&] {
    if constexpr (S::kChannels > 1) {
      return PixelRun<T, S::kWindow>{-in_column, problem.x.in - in_column, pitch};
    } else {
      return RowWindow<T, S::kWindow>(-in_column, problem.x.in - in_column);
    }
  }();
  const auto writer = [&] {
    if constexpr (S::kChannels > 1) {
      return PixelRun<T, S::kColumns>{-out_column, problem.x.out - out_column, pitch};
    } else {
      using Writer = RowWriter<T, S::kColumns>;
      return is_seam ? Writer::for_seam()
                     : Writer(-out_column, problem.x.out - out_column, is_aligned, run > strips.seam_runs,
                              run + 1 < strips.runs.value());
    }
  }();

  const int64_t prefetch_offset =
      (lesser(greater(in_column, 0), problem.x.in - 1) - in_column) * problem.input.column_stride;
  const auto prefetch = [&](int rows) {
    if (in_row + rows >= 0 && in_row + rows < in_end)
      ptx::prefetch_to_l2(in + rows * problem.input.row_stride + prefetch_offset);
  };
  typename decltype(reader)::Loaded next[S::kDown];
  const auto load_next = [&](int part) {
    next[part] = reader.load(in, in_row >= in_begin && in_row < in_end);
    prefetch(kRowsAhead<sizeof(T)>);
    in += problem.input.row_stride;
    ++in_row;
  };
#pragma unroll 1
  for (int rows = S::kDown; rows < kRowsAhead<sizeof(T)>; ++rows) prefetch(rows);
#pragma unroll
  for (int part = 0; part < S::kDown; ++part) load_next(part);

  const Filter<S> filter(problem);
  const auto mainloop = [&](auto is_factored) {
    typename Filter<S>::Row waiting[S::kStages][S::kUp] = {};
    // The first steps only fill the stages.
#pragma unroll 1
    for (int step = 1 - S::kStages; step < strips.steps; ++step) {
#pragma unroll
      for (int part = 0; part < S::kDown; ++part) {
        typename Filter<S>::Window window;
        reader.unpack(next[part], window);
        load_next(part);
        filter.template add<is_factored>(window, part, waiting);
      }
#pragma unroll
      for (int phase = 0; phase < S::kUp; ++phase) {
        const bool exists = stores && out_row >= out_begin && out_row < problem.y.out;
        const bool ends_singly = strips.seam_runs == 0 || out_row == 0 || out_row == problem.y.out - 1;
        if (step >= 0) writer.store(out, exists, ends_singly, waiting[S::kStages - 1][phase]);
        out += problem.output.row_stride;
        ++out_row;
      }
    }
  };
  if constexpr (S::kMayFactor) {
    if (filter.is_factored()) return mainloop(std::true_type());
  }
  mainloop(std::false_type());
}

template <typename T, typename S>
SkippedRows launch_strips(const Problem& problem, const Call& call) {
  Strips strips{};
  strips.first_column = -floor_mod(problem.x.pad, S::kUp);
  strips.first_row = -floor_mod(problem.y.pad + 1, S::kUp);
  const int64_t groups = S::kChannels > 1 ? problem.channels / S::kChannels : 1;
  const int64_t planes = S::kChannels > 1 ? problem.batch : problem.batch * problem.channels;
  strips.is_aligned = S::kChannels > 1 || (is_aligned(problem.output.elements.data, S::kColumns * sizeof(T)) &&
                                           problem.x.out % S::kColumns == 0 && strips.first_column == 0);
  strips.seam_runs = !strips.is_aligned && S::kUp == 1 ? 1 : 0;
  const int64_t runs = strips.seam_runs + ceil_div(problem.x.out - strips.first_column, S::kColumns);
  const int all_steps = ceil_div(problem.y.out - strips.first_row, S::kUp);
  const int storing_lanes = strips.is_aligned ? kWarpSize : kWarpSize - 1;
  const int64_t threads_across = groups * planes * runs * kWarpSize / storing_lanes;
  strips.steps = steps_per_strip(problem, all_steps, threads_across, S::kStages, call.gpu());
  const int64_t count = ceil_div(all_steps, strips.steps);
  strips.channel_groups = Divisor(groups);
  strips.runs = Divisor(runs);
  strips.strips = Divisor(count);
  strips.planes = static_cast<int>(planes);
  strips.threads = static_cast<int>(groups * planes * runs * count);
  if constexpr (S::kChannels == 1) {
    const T* input = static_cast<const T*>(problem.input.elements.data);
    strips.skipped = {!is_aligned(input, 16), !is_aligned(input + planes * problem.y.in * problem.x.in, 16)};
  }
  Problem flat = problem;  // Planes are numbered through the batch, whatever strides axes of size 1 came with.
  flat.input.channel_stride = S::kChannels > 1 ? 1 : int64_t{problem.y.in} * problem.x.in;
  flat.output.channel_stride = S::kChannels > 1 ? 1 : int64_t{problem.y.out} * problem.x.out;
  const auto warps = ceil_div<int64_t>(strips.threads, storing_lanes);
  launch(call, strip_kernel<T, S>, grid_for(warps * kWarpSize, kThreads), flat, strips);
  return strips.skipped;
}

template <typename T, int Taps, int Channels>
SkippedRows launch_for_factors(const Problem& problem, const Call& call) {
  if constexpr (Taps == 4) {
    if (problem.x.up == problem.x.down) return launch_strips<T, Shape<T, 1, 1, Taps, Channels>>(problem, call);
  }
  return problem.x.up == 2 ? launch_strips<T, Shape<T, 2, 1, Taps, Channels>>(problem, call)
                           : launch_strips<T, Shape<T, 1, 2, Taps, Channels>>(problem, call);
}

}  // namespace

SkippedRows run_strips(const Problem& problem, Kernel kernel, const Call& call) {
  SkippedRows skipped{};
  with_single_precision_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    skipped = kernel == Kernel::strips_4x4       ? launch_for_factors<T, 4, 1>(problem, call)
              : kernel == Kernel::strips_12_taps ? launch_for_factors<T, 12, 1>(problem, call)
                                                 : launch_for_factors<T, 4, kInterleavedChannels>(problem, call);
  });
  return skipped;
}

}  // namespace fatops::detail::resample
