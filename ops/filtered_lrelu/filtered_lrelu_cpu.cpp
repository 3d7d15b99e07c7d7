// A task takes a strip of columns of as many bands as a vector has lanes. Its rows stream through both stages, and
// only the few that the filters still reach are kept.
#include "core/threads.h"
#include "filtered_lrelu/cpu_lanes.h"

namespace fatops::detail::filtered {
namespace {

// Larger tasks repeat less of their neighbours' work. At this width the rows that are kept fit the second cache.
constexpr int kStripSamples = 512;
constexpr int kBandSamples = 256;

// How the output is cut. It does not depend on the threads, so neither do the sums.
struct Tiling {
  int64_t strip_columns;
  int64_t strips;
  int64_t band_rows;
  int64_t bands;
  int64_t groups;  // Of bands, through all planes.

  Tiling(const Problem& problem, int lanes) {
    const Axis &x = problem.down.x, &y = problem.down.y;
    const int64_t planes = greater<int64_t>(problem.planes(), 1), width = greater(x.out, 1), height = greater(y.out, 1);
    const int64_t fewest_strips = ceil_div(width * x.down, greater(kStripSamples, 4 * x.taps));
    const int64_t fewest_bands = ceil_div(height * y.down, greater(kBandSamples, 4 * y.taps));
    // No two strips share a word of pieces.
    const int64_t unit = kSamplesPerWord / lesser(x.down & -x.down, kSamplesPerWord);
    strip_columns = lesser(round_up(ceil_div(width, fewest_strips), unit), width);
    strips = ceil_div<int64_t>(x.out, strip_columns);
    // Lanes that would be idle make the bands shorter. Every band starts at the same phase of the up filter.
    const int64_t most_bands = round_up(planes * fewest_bands, lanes) / planes;
    band_rows = lesser(round_up(ceil_div(height, most_bands), problem.up.y.up), height);
    bands = ceil_div<int64_t>(y.out, band_rows);
    groups = ceil_div<int64_t>(problem.planes() * bands, lanes);
  }
};

Span words_of(Span columns) {
  return {floor_div(columns.begin, kSamplesPerWord), floor_div(columns.end - 1, kSamplesPerWord) + 1};
}

// Writes a word of `pieces` for each 16 samples, if it records. NaN passes through.
template <bool Records, typename Real>
void activate(Rectifier<Real> rectifier, int64_t count, Vector<Real>* samples, Mask<Real>* pieces) {
  const Vector<Real> slope = splat(rectifier.slope), clamp = splat(rectifier.clamp);
  for (int64_t first = 0; first < count; first += kSamplesPerWord) {
    Mask<Real> word{};
#pragma GCC unroll 16
    for (int index = 0; index < kSamplesPerWord; ++index) {
      const Vector<Real> sample = samples[first + index];
      const Vector<Real> sloped = sample < 0 ? sample * slope : sample;
      const Vector<Real> capped = sloped > clamp ? clamp : sloped;
      samples[first + index] = capped < -clamp ? -clamp : capped;
      word = sample < 0 ? word | static_cast<int32_t>(kNegative << 2 * index) : word;
      word = magnitude(sloped) > clamp ? word | static_cast<int32_t>(kClamped << 2 * index) : word;
      if (index % 4 == 3 && first + index + 1 >= count) break;
    }
    if constexpr (Records) pieces[first / kSamplesPerWord] = word;
  }
}

// `pieces` holds `words_of(columns)`.
template <typename Real>
void replay(Rectifier<Real> rectifier, Span columns, const Mask<Real>* pieces, Vector<Real>* samples) {
  const Vector<Real> slope = splat(rectifier.slope);
  for (int64_t skipped = floor_mod(columns.begin, kSamplesPerWord), first = 0; first < columns.size(); skipped = 0) {
    Mask<Real> word = *pieces++ >> 2 * skipped;
    for (const int64_t end = lesser(first + kSamplesPerWord - skipped, columns.size()); first < end; ++first) {
      const Vector<Real> sloped = (word & kNegative) != 0 ? samples[first] * slope : samples[first];
      samples[first] = (word & kClamped) != 0 ? Vector<Real>{} : sloped;
      word >>= 2;
    }
  }
}

template <typename Real>
class Pipeline {
 public:
  Pipeline(const Problem& problem, const Tiling& tiling, Call& call)
      : problem_(problem), tiling_(tiling), up_(problem.up, call), down_(problem.down, call) {
    const int64_t samples = most_inputs_of(problem.down.x, tiling.strip_columns);
    const int64_t inputs = most_inputs_of(problem.up.x, samples);
    padded_pitch_ = inputs + kBlock;
    // Odd pitches spread a column's rows over the cache's sets.
    input_pitch_ = ((problem.up.separable ? lesser<int64_t>(inputs, problem.up.x.in) : inputs) + kBlock) | 1;
    sample_pitch_ = (samples + greater(up_.overrun(), down_.overrun())) | 1;
    output_pitch_ = (tiling.strip_columns + kBlock) | 1;
    input_rows_ = ceil_div(problem.up.y.taps, problem.up.y.up);
    kept_pitch_ = problem.down.separable ? output_pitch_ : sample_pitch_;
    per_thread_ = input_rows_ * input_pitch_ + padded_pitch_ + sample_pitch_ + problem.down.y.taps * kept_pitch_ +
                  output_pitch_ + samples / kSamplesPerWord + 2;
    threads_ = static_cast<int>(lesser<int64_t>(call.threads(), tiling.groups * tiling.strips));
    buffers_ = static_cast<Vector<Real>*>(call.scratch_bytes(per_thread_, int64_t{threads_} * kVectorBytes));
  }

  // After `Call::start`.
  void prepare() const {
    // The ends of rows go through the arithmetic too, and must not be slow subnormals.
    memset(static_cast<void*>(buffers_), 0, per_thread_ * threads_ * kVectorBytes);
    up_.read_taps();
    down_.read_taps();
  }

  // Adds each lane's results to its element of `sums`, if the problem has sums.
  void run(const Lanes<Real>& lanes, int64_t strip, int thread, double* sums) const {
    const Strip view = strip_of(strip, buffers_ + thread * per_thread_);
    int64_t next_sample = INT64_MIN, next_input = INT64_MIN;
    for (int64_t row = 0; row < tiling_.band_rows; ++row) {
      const Span samples = inputs_of(problem_.down.y, {row, row + 1});
      for (next_sample = greater(next_sample, samples.begin); next_sample < samples.end; ++next_sample) {
        const Span inputs = inputs_of(problem_.up.y, {next_sample, next_sample + 1});
        for (next_input = greater(next_input, inputs.begin); next_input < inputs.end; ++next_input)
          lanes.read_row(next_input, view.input_columns, view.inputs.at(next_input));
        keep_samples(lanes, view, next_sample);
      }
      if (problem_.down.separable) {
        down_.along_columns(view.kept, row, view.columns.size(), view.results);
      } else {
        down_.along_both(view.kept, row, view.columns, view.results);
      }
      lanes.write_row(row, view.columns, view.results, sums);
    }
  }

 private:
  struct Strip {
    Span columns;
    Span sample_columns;
    Span padded_columns;
    Span input_columns;  // Without the padding, if the filter is separable.
    Ring<Real> inputs;
    Ring<Real> kept;  // Rows of samples, which a separable filter has already downsampled.
    Vector<Real>* between_passes;
    Vector<Real>* samples;
    Vector<Real>* results;
    Mask<Real>* pieces;
  };

  Strip strip_of(int64_t index, Vector<Real>* buffer) const {
    const auto take = [&](int64_t vectors) { return std::exchange(buffer, buffer + vectors); };
    const int64_t first = index * tiling_.strip_columns;
    const Span columns{first, lesser<int64_t>(first + tiling_.strip_columns, problem_.down.x.out)};
    const Span samples = inputs_of(problem_.down.x, columns);
    const Span padded = inputs_of(problem_.up.x, samples);
    return {columns,
            samples,
            padded,
            problem_.up.separable ? padded.within(problem_.up.x.in) : padded,
            {take(input_rows_ * input_pitch_), input_rows_, input_pitch_},
            {take(problem_.down.y.taps * kept_pitch_), problem_.down.y.taps, kept_pitch_},
            take(padded_pitch_),
            take(sample_pitch_),
            take(output_pitch_),
            reinterpret_cast<Mask<Real>*>(buffer)};
  }

  // A pass along the columns loads a vector for each product, so it is done where the rows are narrow.
  void keep_samples(const Lanes<Real>& lanes, const Strip& strip, int64_t row) const {
    Vector<Real>* samples = problem_.down.separable ? strip.samples : strip.kept.at(row);
    if (problem_.up.separable) {
      up_.along_columns(strip.inputs, row, strip.input_columns.size(),
                        strip.between_passes + (strip.input_columns.begin - strip.padded_columns.begin));
      clear_outside(strip.input_columns, strip.padded_columns, strip.between_passes);
      up_.along_row(strip.between_passes, strip.sample_columns, samples);
    } else {
      up_.along_both(strip.inputs, row, strip.sample_columns, samples);
    }
    act(lanes, strip, row, samples);
    if (problem_.down.separable) down_.along_row(samples, strip.columns, strip.kept.at(row));
  }

  void act(const Lanes<Real>& lanes, const Strip& strip, int64_t row, Vector<Real>* samples) const {
    const Rectifier<Real> rectifier = problem_.rectifier<Real>();
    Span columns = strip.sample_columns;
    if (problem_.mode == Mode::activate) return activate<false>(rectifier, columns.size(), samples, strip.pieces);
    if (problem_.mode == Mode::replay) {
      lanes.read_pieces(row, words_of(columns), strip.pieces);
      return replay(rectifier, columns, strip.pieces, samples);
    }
    // The last byte's spare bits must not depend on what an earlier task left here.
    for (int64_t index = columns.size(); index % 4 != 0; ++index) samples[index] = Vector<Real>{};
    activate<true>(rectifier, columns.size(), samples, strip.pieces);
    const Axis& x = problem_.down.x;
    if (strip.columns.end < x.out) columns.end = lesser(columns.end, strip.columns.end * x.down);
    lanes.write_pieces(row, words_of(columns), strip.pieces);
  }

  const Problem& problem_;
  const Tiling& tiling_;
  Filter<Real> up_;
  Filter<Real> down_;
  int64_t input_pitch_;
  int64_t padded_pitch_;
  int64_t sample_pitch_;
  int64_t output_pitch_;
  int64_t kept_pitch_;
  int input_rows_;
  int64_t per_thread_;
  int threads_;
  Vector<Real>* buffers_;
};

// `partial_sums` is [planes][bands][strips].
void store_sums(const Problem& problem, const double* partial_sums, int64_t per_plane) {
  for (int64_t channel = 0; channel < problem.up.channels; ++channel) {
    double sum = 0;
    for (int64_t plane = channel; plane < problem.planes(); plane += problem.up.channels) {
      for (int64_t part = 0; part < per_plane; ++part) sum += partial_sums[plane * per_plane + part];
    }
    problem.sums.store(channel, sum);
  }
}

// No strip visits the samples between the reaches of a short filter, nor the rounding of a 16-bit plane.
void clear_unvisited_pieces(const Problem& problem) {
  const Stage& down = problem.down;
  const bool gaps = down.x.taps < down.x.down || down.y.taps < down.y.down;
  const int64_t visited = gaps ? 0 : int64_t{down.y.in} * problem.piece_pitch();
  for (int64_t plane = 0; plane < problem.planes(); ++plane)
    memset(problem.pieces + plane * problem.piece_bytes + visited, 0, problem.piece_bytes - visited);
}

template <typename Real>
void run(const Problem& problem, Call& call) {
  const Tiling tiling(problem, kLanes<Real>);
  const Pipeline<Real> pipeline(problem, tiling, call);
  const int64_t per_plane = tiling.bands * tiling.strips;
  double* partial_sums = problem.sums ? call.scratch<double>(problem.planes() * per_plane) : nullptr;
  if (!call.start("bands in lanes")) return;
  pipeline.prepare();
  if (const int64_t bytes = problem.output_bytes_to_clear()) memset(problem.down.output.elements.data, 0, bytes);
  if (problem.mode == Mode::record) clear_unvisited_pieces(problem);
  parallel_tasks(call.threads(), tiling.groups * tiling.strips, [&](int64_t task, int thread) {
    const int64_t first_band = task / tiling.strips * kLanes<Real>, strip = task % tiling.strips;
    const Lanes<Real> lanes(problem, first_band, tiling.bands, tiling.band_rows);
    double sums[kLanes<Real>] = {};
    pipeline.run(lanes, strip, thread, sums);
    for (int lane = 0; problem.sums && lane < lanes.used(); ++lane)
      partial_sums[(first_band + lane) * tiling.strips + strip] = sums[lane];
  });
  if (problem.sums) store_sums(problem, partial_sums, per_plane);
}

}  // namespace

template <>
void filter_cpu<kIsa>(const Problem& problem, Call& call) {
  with_accumulator_type(problem.up.dtype, [&](auto type) { run<typename decltype(type)::Type>(problem, call); });
}

}  // namespace fatops::detail::filtered
