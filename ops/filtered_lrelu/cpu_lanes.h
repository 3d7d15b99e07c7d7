// Each lane of a vector works on one band of rows of one plane. This moves rows between the arrays and the lanes.
#pragma once

#include "filtered_lrelu/cpu_filter.h"

namespace fatops::detail::filtered {
inline namespace FATOPS_ISA {

constexpr int kSamplesPerWord = 16;

// Rows are counted from the start of each lane's band.
template <typename Real>
class Lanes {
  static constexpr int kCount = kLanes<Real>;

 public:
  // Bands are numbered through all planes. `band_rows` output rows must be a whole number of input rows.
  Lanes(const Problem& problem, int64_t first_band, int64_t bands_per_plane, int64_t band_rows)
      : problem_(problem),
        used_(static_cast<int>(lesser<int64_t>(kCount, problem.planes() * bands_per_plane - first_band))) {
    for (int lane = 0; lane < used_; ++lane) {
      const int64_t plane = (first_band + lane) / bands_per_plane, band = (first_band + lane) % bands_per_plane;
      const int64_t image = plane / problem.up.channels, channel = plane % problem.up.channels;
      const int64_t first_sample = band * band_rows * problem.down.y.down;
      const bool last = (band + 1) * band_rows >= problem.down.y.out;
      const int64_t own_end = last ? problem.down.y.in : first_sample + band_rows * problem.down.y.down;
      lanes_[lane] = {problem.up.input.offset(image, channel, 0, 0),
                      problem.down.output.offset(image, channel, 0, 0),
                      plane * problem.piece_bytes,
                      first_sample / problem.up.y.up,
                      first_sample,
                      band * band_rows,
                      problem.mode == Mode::record ? lesser<int64_t>(own_end, problem.down.y.in) : problem.down.y.in,
                      problem.bias_of<Real>(channel)};
      input_scales_[lane] = Problem::scale_of<Real>(problem.input_scales, plane);
      output_scales_[lane] = Problem::scale_of<Real>(problem.output_scales, plane);
    }
  }

  int used() const { return used_; }

  // Adds the bias, except beyond the plane.
  void read_row(int64_t row, Span columns, Vector<Real>* to) const {
    const Span inside = columns.within(problem_.up.x.in);
    clear_outside(inside, columns, to);
    if (inside.size() == 0) return;
    const Planes& planes = problem_.up.input;
    with_elements<Real>(planes.elements, [&](const auto* elements) {
      decltype(elements) rows[kCount] = {};
      Vector<Real> bias{};
      for (int lane = 0; lane < used_; ++lane) {
        const int64_t own_row = lanes_[lane].first_input + row;
        if (own_row < 0 || own_row >= problem_.up.y.in) continue;
        rows[lane] = elements + lanes_[lane].input + planes.offset(0, 0, own_row, inside.begin);
        bias[lane] = lanes_[lane].bias;
      }
      Vector<Real>* first = to + (inside.begin - columns.begin);
      gather(planes, rows, problem_.input_scales ? Vector<Real>{} : bias, inside.size(), first);
      if (!problem_.input_scales) return;
      Vector<Real> scales{};
      for (int lane = 0; lane < used_; ++lane) scales[lane] = rows[lane] != nullptr ? input_scales_[lane] : 0;
      for (int64_t index = 0; index < inside.size(); ++index) first[index] = multiply_add(first[index], scales, bias);
    });
  }

  // Adds each lane's results to its element of `sums`, if the problem has sums.
  void write_row(int64_t row, Span columns, Vector<Real>* from, double* sums) const {
    for (int64_t index = 0; problem_.output_scales && index < columns.size(); ++index)
      from[index] *= load(output_scales_);
    Vector<Real> row_sums{};
    for (int64_t index = 0; problem_.sums && index < columns.size(); ++index) row_sums += from[index];
    const Planes& planes = problem_.down.output;
    with_elements<Real>(planes.elements, [&](auto* elements) {
      decltype(elements) rows[kCount] = {};
      for (int lane = 0; lane < used_; ++lane) {
        const int64_t own_row = lanes_[lane].first_output + row;
        if (own_row >= problem_.down.y.out) continue;
        rows[lane] = elements + lanes_[lane].output + planes.offset(0, 0, own_row, columns.begin);
        sums[lane] += row_sums[lane];
      }
      scatter(planes, from, columns.size(), rows);
    });
  }

  // `to` receives the `words` of one row of pieces. Samples beyond the plane count as clamped, which makes them 0.
  void read_pieces(int64_t row, Span words, Mask<Real>* to) const {
    constexpr uint32_t kAllClamped = 0x55555555U * kClamped;
    for (int64_t index = 0; index < words.size(); ++index) to[index] = Mask<Real>{} + static_cast<int32_t>(kAllClamped);
    for_words(row, words, [&](int lane, int64_t word, const uint8_t* bytes, auto samples) {
      uint32_t bits = 0;
      copy_pieces(&bits, bytes, samples);
      to[word - words.begin][lane] = static_cast<int32_t>(bits | uint64_t{kAllClamped} << 2 * samples);
    });
  }

  // Leaves out the rows that belong to the next band.
  void write_pieces(int64_t row, Span words, const Mask<Real>* from) const {
    for_words(row, words, [&](int lane, int64_t word, uint8_t* bytes, auto samples) {
      const auto bits = static_cast<uint32_t>(from[word - words.begin][lane]);
      copy_pieces(bytes, &bits, samples);
    });
  }

 private:
  struct Lane {
    int64_t input;  // The plane's offsets.
    int64_t output;
    int64_t pieces;
    int64_t first_input;  // The band's rows.
    int64_t first_sample;
    int64_t first_output;
    int64_t pieces_end;
    Real bias;
  };

  // Calls `body(lane, word, its address, its number of samples)` for the words that lie in the plane.
  template <typename Body>
  FATOPS_INLINE void for_words(int64_t row, Span words, const Body& body) const {
    const int64_t width = problem_.down.x.in, pitch = problem_.piece_pitch(), whole = width / kSamplesPerWord;
    const Span full = words.within(whole);
    const bool ragged = whole >= words.begin && whole < words.end;
    for (int lane = 0; lane < used_; ++lane) {
      const int64_t own_row = lanes_[lane].first_sample + row;
      if (own_row < 0 || own_row >= lanes_[lane].pieces_end) continue;
      uint8_t* bytes = problem_.pieces + lanes_[lane].pieces + own_row * pitch;
      __builtin_prefetch(bytes + 2 * pitch + 4 * full.begin, 0, 2);
      for (int64_t word = full.begin; word < full.end; ++word)
        body(lane, word, bytes + 4 * word, std::integral_constant<int, kSamplesPerWord>{});
      if (ragged) body(lane, whole, bytes + 4 * whole, width % kSamplesPerWord);
    }
  }

  static FATOPS_INLINE void copy_pieces(void* to, const void* from, int64_t samples) {
    if (samples == kSamplesPerWord) return static_cast<void>(memcpy(to, from, 4));
    for (int64_t byte = 0; byte < ceil_div<int64_t>(samples, 4); ++byte)
      static_cast<uint8_t*>(to)[byte] = static_cast<const uint8_t*>(from)[byte];
  }

  // In these two, the last square overlaps the one before it. The processor cannot follow so many rows at once, so
  // the next ones are asked for.
  template <typename T>
  static void gather(const Planes& planes, const T* const* rows, Vector<Real> bias, int64_t count, Vector<Real>* to) {
    if (planes.column_stride != 1 || count < kCount) {
      for (int64_t index = 0; index < count; ++index) {
        Real values[kCount];
        for (int lane = 0; lane < kCount; ++lane)
          values[lane] = rows[lane] != nullptr ? widen(rows[lane][index * planes.column_stride]) : 0;
        to[index] = load(values) + bias;
      }
      return;
    }
    for (int64_t next = 0; next < count; next += kCount) {
      const int64_t first = lesser(next, count - kCount);
      Vector<Real> square[kCount];
#pragma GCC unroll 16
      for (int lane = 0; lane < kCount; ++lane) {
        square[lane] = rows[lane] != nullptr ? load(rows[lane] + first) : Vector<Real>{};
        if (rows[lane] != nullptr) __builtin_prefetch(rows[lane] + first + planes.row_stride, 0, 2);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int index = 0; index < kCount; ++index) to[first + index] = square[index] + bias;
    }
  }

  template <typename T>
  static void scatter(const Planes& planes, const Vector<Real>* from, int64_t count, T* const* rows) {
    if (planes.column_stride != 1 || count < kCount) {
      for (int64_t index = 0; index < count; ++index) {
        for (int lane = 0; lane < kCount; ++lane) {
          if (rows[lane] != nullptr) rows[lane][index * planes.column_stride] = narrow<T>(from[index][lane]);
        }
      }
      return;
    }
    for (int64_t next = 0; next < count; next += kCount) {
      const int64_t first = lesser(next, count - kCount);
      Vector<Real> square[kCount];
#pragma GCC unroll 16
      for (int index = 0; index < kCount; ++index) square[index] = from[first + index];
      transpose(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kCount; ++lane) {
        if (rows[lane] == nullptr) continue;
        store(rows[lane] + first, square[lane]);
        __builtin_prefetch(rows[lane] + first + planes.row_stride, 0, 2);
      }
    }
  }

  const Problem& problem_;
  int used_;
  Lane lanes_[kCount] = {};
  Real input_scales_[kCount] = {}, output_scales_[kCount] = {};
};

}  // namespace FATOPS_ISA
}  // namespace fatops::detail::filtered
