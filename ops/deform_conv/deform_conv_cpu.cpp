// The input is copied into one row of channels for each pixel. A tile of output pixels then samples its columns into a
// buffer that stays in the cache, and multiplies them with the weight.
#include "core/simd.h"
#include "core/threads.h"
#include "deform_conv/problem.h"

namespace fatops::detail::deformable {
namespace {

// A block of sums, a row of B and a broadcast fill AVX-512's 32 registers, or the 16 of the others.
constexpr int kRows = 6;
constexpr int kVectors = kIsa == Isa::avx512 ? 4 : 2;
template <typename Real>
constexpr int kPanel = kVectors * kLanes<Real>;

constexpr int kTile = 8 * kRows;   // Output pixels.
constexpr int kDepth = 2 * kTile;  // So many rows of a panel stay in the L1 cache.

// A wide layer's weights do not fit the L2 cache. While a tile multiplies some rows of a panel it fetches the next
// ones, so many bytes at each step.
template <typename Real>
constexpr int64_t kPrefetchStep = kPanel<Real> * sizeof(Real) * kRows / kTile;

template <typename Real>
struct Strided {
  Real* data;
  int64_t row_stride;
  int64_t step;  // In A, from one column to the next. In B, from one panel of columns to the next.
};

template <int Vectors, typename Real>
FATOPS_INLINE void multiply_block(const Real* const (&a)[kRows], int64_t a_step, const Real* b, int64_t b_step,
                                  int depth, Real* c, int64_t pitch, bool adds, const char* wanted_later) {
  Vector<Real> sums[kRows][Vectors] = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    __builtin_prefetch(wanted_later + step * kPrefetchStep<Real>, 0, 2);
    Vector<Real> of_b[Vectors];
#pragma GCC unroll 4
    for (int index = 0; index < Vectors; ++index) of_b[index] = load(b + step * b_step + index * kLanes<Real>);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vector<Real> factor = splat(a[row][step * a_step]);
#pragma GCC unroll 4
      for (int index = 0; index < Vectors; ++index)
        sums[row][index] = multiply_add(factor, of_b[index], sums[row][index]);
    }
  }
#pragma GCC unroll 24
  for (int index = 0; index < kRows * Vectors; ++index) {
    Real* const to = c + index / Vectors * pitch + index % Vectors * kLanes<Real>;
    const Vector<Real> sum = sums[index / Vectors][index % Vectors];
    store(to, adds ? load(to) + sum : sum);
  }
}

// c = a b, or c += a b. `c` has room for whole blocks of rows, and both it and `b` for whole vectors of columns.
template <typename Real>
void multiply(Strided<Real> a, Strided<Real> b, Real* c, int64_t pitch, int rows, int columns, int depth, bool adds) {
  for (int column = 0, vectors = 0; column < columns; column += vectors * kLanes<Real>) {
    vectors = ceil_div(columns - column, kLanes<Real>);
    vectors = vectors >= kVectors ? kVectors : lesser(vectors, 2);
    for (int first = 0; first < depth; first += kDepth) {
      const Real* panel = b.data + column / kPanel<Real> * b.step + column % kPanel<Real> + first * b.row_stride;
      const auto* next_panel = reinterpret_cast<const char*>(panel + lesser(kDepth, depth - first) * b.row_stride);
      for (int row = 0; row < rows; row += kRows) {
        const Real* of_a[kRows];
        for (int index = 0; index < kRows; ++index)
          of_a[index] = a.data + lesser(row + index, rows - 1) * a.row_stride + first * a.step;
        const auto block = [&](auto count) {
          multiply_block<count>(of_a, a.step, panel, b.row_stride, lesser(kDepth, depth - first),
                                c + row * pitch + column, pitch, adds || first > 0,
                                next_panel + int64_t{row} / kRows * kDepth * kPrefetchStep<Real>);
        };
        if (vectors == kVectors) {
          block(std::integral_constant<int, kVectors>{});
        } else {
          vectors == 2 ? block(std::integral_constant<int, 2>{}) : block(std::integral_constant<int, 1>{});
        }
      }
    }
  }
}

// Calls `body(index, a zero of the vector's or scalar's type)` over `count` elements, in the widest pieces that fit.
template <typename Real, int Lanes = kLanes<Real>, typename Body>
FATOPS_INLINE void for_each_piece(int count, const Body& body, int index = 0) {
  if constexpr (Lanes * sizeof(Real) < 16) {
    for (; index < count; ++index) body(index, Real{});
  } else {
    for (; index + Lanes <= count; index += Lanes) body(index, typename VectorOf<Real, Lanes>::Type{});
    if (index < count) for_each_piece<Real, Lanes / 2>(count, body, index);
  }
}

// Copies `channels` channels, from `first_channel`, of the batch's pixels from `begin` to `end`: from `planes` to
// `rows`, or back.
template <bool ToRows, typename Real>
void exchange(const Planes& planes, int area, int first_channel, int channels, int begin, int end, Real* rows,
              int64_t pitch) {
  constexpr int kSide = kLanes<Real>;
  with_elements<Real>(planes.elements, [&](auto* elements) {
    for (int channel = 0; channel < channels; channel += kSide) {
      const int width = lesser(kSide, channels - channel);
      for (int pixel = begin, count = 0; pixel < end; pixel += count) {
        count = lesser(kSide, lesser(end - pixel, area - pixel % area));
        auto* const plane = elements + planes.at(pixel / area, first_channel + channel, pixel % area);
        Real* const row = rows + (pixel - begin) * pitch + channel;
        if (width == kSide && count == kSide && planes.pixel_stride == 1) {
          Vector<Real> square[kSide];
          for (int line = 0; line < kSide; ++line)
            square[line] = ToRows ? load(plane + line * planes.channel_stride) : load(row + line * pitch);
          transpose(square);
          for (int line = 0; line < kSide; ++line)
            ToRows ? store(row + line * pitch, square[line])
                   : store(plane + line * planes.channel_stride, square[line]);
          continue;
        }
        for (int line = 0; line < count; ++line) {
          auto* const own = plane + line * planes.pixel_stride;
          if (planes.channel_stride == 1) {
            ToRows ? convert(own, row + line * pitch, width) : convert(row + line * pitch, own, width);
            continue;
          }
          for (int index = 0; index < width; ++index) {
            auto& element = own[index * planes.channel_stride];
            if constexpr (ToRows) row[line * pitch + index] = widen(element);
            if constexpr (!ToRows) element = narrow<std::decay_t<decltype(element)>>(row[line * pitch + index]);
          }
        }
      }
    }
  });
}

// What both passes share. A column is [group][tap][channel], and each group's part is padded to whole vectors.
template <typename Real>
class Columns {
 protected:
  Columns(const Problem& problem, Call& call)
      : problem_(problem),
        shape_(problem.shape),
        threads_(call.threads()),
        channels_(shape_.group_channels()),
        outputs_(shape_.group_outputs()),
        depth_(channels_ * shape_.taps),
        group_pitch_(round_up(depth_, kLanes<Real>)),
        // Not a power of two, or the rows that a product reads down would share cache sets.
        pitch_(round_up<int64_t>(group_pitch_ * shape_.groups, 32) + 16),
        pixels_(call.scratch<Real>((int64_t{shape_.pixels()} + 1) * shape_.channels)) {}

  void copy_input() const {
    memset(pixel_row(shape_.pixels()), 0, shape_.channels * sizeof(Real));
    exchange_pixels<true>(problem_.given.input, pixels_);
  }

  template <bool ToRows>
  void exchange_pixels(const Planes& planes, Real* rows) const {
    parallel_ranges(threads_, shape_.pixels(), 256, [&](int64_t begin, int64_t end, int) {
      exchange<ToRows>(planes, shape_.area(), 0, shape_.channels, static_cast<int>(begin), static_cast<int>(end),
                       rows + begin * shape_.channels, shape_.channels);
    });
  }

  // Calls `body(group, output channel in the group, place in the group's column, index in the array)` for each weight.
  template <typename Body>
  void for_each_weight(const Planes& weight, const Body& body) const {
    parallel_ranges(threads_, shape_.out_channels, 16, [&](int64_t begin, int64_t end, int) {
      for (int channel = 0; channel < channels_; ++channel) {
        for (auto output = static_cast<int>(begin); output < end; ++output) {
          const int group = output / outputs_, own = output % outputs_;
          for (int tap = 0; tap < shape_.taps; ++tap)
            body(group, own, tap * channels_ + channel, weight.at(output, channel, tap));
        }
      }
    });
  }

  // Each group's matrix is `rows` by `columns`: K by N, or N by K if `transposed`.
  struct Panels {
    Real* data;
    int64_t rows;
    int64_t group_size;

    Strided<Real> of(int group) const { return {data + group * group_size, kPanel<Real>, rows * kPanel<Real>}; }
  };

  Panels reserve_panels(Call& call, int rows, int columns) const {
    const int64_t group_size = int64_t{rows} * round_up(columns, kPanel<Real>);
    return {call.scratch<Real>(group_size * shape_.groups), rows, group_size};
  }

  template <bool Transposed>
  void pack_weight(const Panels& panels) const {
    memset(panels.data, 0, panels.group_size * shape_.groups * sizeof(Real));
    with_elements<Real>(problem_.given.weight.elements, [&](const auto* weight) {
      for_each_weight(problem_.given.weight, [&](int group, int output, int place, int64_t index) {
        const int64_t row = Transposed ? output : place, column = Transposed ? place : output;
        panels.of(group).data[(column / kPanel<Real> * panels.rows + row) * kPanel<Real> + column % kPanel<Real>] =
            widen(weight[index]);
      });
    });
  }

  // The segments of one offset group under one tap.
  struct Run {
    int first_channel;
    int end_channel;
    int64_t place;  // Of the first in a column.
    int in_group;   // Of the first among its group's channels.
  };

  // Calls `body(the run, the pixel's place from `begin`, its index, the sample)` in an order that only the tile fixes.
  template <typename Body>
  FATOPS_INLINE void for_each_sample(int begin, int end, const Body& body) const {
    const int width = shape_.channels / shape_.offset_groups;
    for (int slot = 0; slot < shape_.offset_groups * shape_.taps; ++slot) {
      const int tap = slot % shape_.taps, channel = slot / shape_.taps * width, in_group = channel % channels_;
      const Run run{channel, channel + width, channel / channels_ * group_pitch_ + tap * channels_ + in_group,
                    in_group};
      const int down = tap / shape_.kernel_width, across = tap % shape_.kernel_width;
      SampleIndex index{begin / shape_.out_area(), slot, begin % shape_.out_area()};
      int y = index.pixel / shape_.out_width, x = index.pixel % shape_.out_width;
      for (int row = 0; row < end - begin; ++row) {
        body(run, row, index,
             problem_.sample<Real>(index, shape_.tap_position(0, y, down), shape_.tap_position(1, x, across)));
        ++index.pixel;
        if (++x < shape_.out_width) continue;
        x = 0;
        if (++y < shape_.out_height) continue;
        y = index.pixel = 0;
        ++index.item;
      }
    }
  }

  // Calls `body(channel, place in a column, a zero of the piece's type)` over the run's channels.
  template <typename Body>
  FATOPS_INLINE void for_each_channel(Run run, const Body& body) const {
    while (run.first_channel < run.end_channel) {
      const int count = lesser(run.end_channel - run.first_channel, channels_ - run.in_group);
      for_each_piece<Real>(count,
                           [&](int index, auto zero) { body(run.first_channel + index, run.place + index, zero); });
      run = {run.first_channel + count, run.end_channel, run.place - run.in_group + group_pitch_, 0};
    }
  }

  struct Corners {
    const Real* rows[kCorners];
    Real weights[kCorners];

    template <typename V>
    FATOPS_INLINE void interpolate(int channel, Real* to) const {
      V sum = load_bytes<V>(rows[0] + channel) * weights[0];
      for (int corner = 1; corner < kCorners; ++corner)
        sum = multiply_add<V>(load_bytes<V>(rows[corner] + channel), weights[corner] - V{}, sum);
      memcpy(to, &sum, sizeof(sum));
    }
  };

  // The row after the last pixel is zeros, and stands for those outside the image.
  FATOPS_INLINE Corners corners_of(const Sample<Real>& sample, int item) const {
    Corners corners;
#pragma GCC unroll 4
    for (int corner = 0; corner < kCorners; ++corner) {
      corners.rows[corner] = pixel_row(sample.has(corner) ? sample.pixel(shape_, item, corner) : shape_.pixels());
      corners.weights[corner] = sample.weight(corner);
    }
    return corners;
  }

  Real* pixel_row(int64_t pixel) const { return pixels_ + pixel * shape_.channels; }

  const Problem& problem_;
  const Shape shape_;
  const int threads_;
  const int channels_;  // These three are of one group.
  const int outputs_;
  const int depth_;
  const int64_t group_pitch_;
  const int64_t pitch_;
  Real* const pixels_;
};

template <typename Real>
class Forward : Columns<Real> {
  using Base = Columns<Real>;
  using Base::depth_, Base::outputs_, Base::pitch_, Base::problem_, Base::shape_;

 public:
  Forward(const Problem& problem, Call& call)
      : Base(problem, call),
        width_(round_up(outputs_, kLanes<Real>)),
        panels_(this->reserve_panels(call, depth_, outputs_)),
        tiles_(call.scratch<Real>((pitch_ + width_) * kTile * call.threads())) {}

  void run() const {
    this->copy_input();
    this->template pack_weight<false>(panels_);
    parallel_ranges(this->threads_, shape_.out_pixels(), kTile, [&](int64_t begin, int64_t end, int worker) {
      run_tile(static_cast<int>(begin), static_cast<int>(end), tiles_ + (pitch_ + width_) * kTile * worker);
    });
  }

 private:
  void run_tile(int begin, int end, Real* columns) const {
    this->for_each_sample(begin, end, [&](const auto& run, int row, const SampleIndex& index, const auto& sample) {
      const auto corners = this->corners_of(sample, index.item);
      this->for_each_channel(run, [&](int channel, int64_t place, auto zero) {
        corners.template interpolate<decltype(zero)>(channel, columns + row * pitch_ + place);
      });
    });
    Real* const sums = columns + pitch_ * kTile;
    const Planes& bias = problem_.given.bias;
    for (int group = 0; group < shape_.groups; ++group) {
      for (int column = 0; column < width_; ++column)
        sums[column] =
            bias && column < outputs_ ? bias.elements.load<Real>(bias.at(group * outputs_ + column, 0, 0)) : 0;
      for (int row = 1; row < kTile; ++row) convert(sums, sums + row * width_, width_);
      multiply<Real>({columns + group * this->group_pitch_, pitch_, 1}, panels_.of(group), sums, width_, end - begin,
                     outputs_, depth_, true);
      exchange<false>(problem_.output, shape_.out_area(), group * outputs_, outputs_, begin, end, sums, width_);
    }
  }

  int64_t width_;
  typename Base::Panels panels_;
  Real* tiles_;
};

// A round takes a few tiles for each thread. First the tiles get their columns and the columns' gradients. Then each
// task adds all of them to its own part of a gradient, in their order, so no sum depends on the number of threads.
template <typename Real>
class Backward : Columns<Real> {
  using Base = Columns<Real>;
  using Base::depth_, Base::group_pitch_, Base::outputs_, Base::pitch_, Base::problem_, Base::shape_, Base::threads_;

 public:
  Backward(const Problem& problem, Call& call)
      : Base(problem, call),
        round_(lesser(2 * kDepth * threads_, round_up(greater(shape_.out_pixels(), 1), kDepth))),
        slots_(shape_.offset_groups * shape_.taps),
        grad_pitch_(round_up(shape_.out_channels, 32) + 16),
        group_rows_(round_up(outputs_, kRows)),
        panels_(this->reserve_panels(call, outputs_, depth_)),
        grads_(call.scratch<Real>(round_ * grad_pitch_)),
        columns_(call.scratch<Real>(round_ * pitch_)),
        column_grads_(call.scratch<Real>(round_ * pitch_)),
        shares_(call.scratch<Share>(problem.grad.input ? int64_t{round_} * slots_ : 0)),
        input_sums_(call.scratch<Real>(input_count())),
        weight_sums_(call.scratch<Real>(weight_count())),
        bias_sums_(call.scratch<double>(shape_.out_channels)) {}

  void run() const {
    const Operands& grad = problem_.grad;
    if (grad.weight || problem_.wants_sample_gradients()) this->copy_input();
    if (wants_column_grads()) this->template pack_weight<true>(panels_);
    clear(columns_, grad.weight ? round_ * pitch_ : 0);
    clear(input_sums_, input_count());
    clear(weight_sums_, weight_count());
    clear(bias_sums_, shape_.out_channels);
    for (int first = 0; first < shape_.out_pixels(); first += round_) run_round(first);
    if (grad.input) this->template exchange_pixels<false>(grad.input, input_sums_);
    if (grad.weight) {
      this->for_each_weight(grad.weight, [&](int group, int output, int place, int64_t index) {
        grad.weight.elements.store(index, weight_row(group, output)[place]);
      });
    }
    for (int output = 0; grad.bias && output < shape_.out_channels; ++output)
      grad.bias.elements.store(grad.bias.at(output, 0, 0), bias_sums_[output]);
  }

 private:
  using Run = typename Base::Run;

  // What the input's gradient needs of a sample.
  struct Share {
    Sample<Real> sample;
    Run run;
    int item;
    int row;  // In the round.
  };

  bool wants_column_grads() const { return problem_.grad.input || problem_.wants_sample_gradients(); }
  int64_t input_count() const { return problem_.grad.input ? int64_t{shape_.pixels()} * shape_.channels : 0; }
  int64_t weight_count() const { return problem_.grad.weight ? group_pitch_ * group_rows_ * shape_.groups : 0; }
  Real* weight_row(int64_t group, int output) const {
    return weight_sums_ + (group * group_rows_ + output) * group_pitch_;
  }

  template <typename T>
  void clear(T* data, int64_t count) const {
    parallel_ranges(threads_, count, 1 << 16,
                    [&](int64_t begin, int64_t end, int) { memset(data + begin, 0, (end - begin) * sizeof(T)); });
  }

  void run_round(int first) const {
    const int rows = lesser(round_, shape_.out_pixels() - first);
    parallel_ranges(threads_, rows, kTile, [&](int64_t begin, int64_t end, int) {
      run_tile(first, static_cast<int>(begin), static_cast<int>(end));
    });
    const int bands = problem_.grad.input ? threads_ : 0, panels = ceil_div(depth_, kPanel<Real>);
    const int64_t products = problem_.grad.weight ? int64_t{shape_.groups} * panels : 0;
    parallel_tasks(threads_, bands + products + (problem_.grad.bias ? 1 : 0), [&](int64_t task, int) {
      if (task < bands) return add_to_input(rows, static_cast<int>(task));
      if (task == bands + products) return add_to_bias(rows);
      const auto group = static_cast<int>((task - bands) / panels);
      const auto column = static_cast<int>((task - bands) % panels) * kPanel<Real>;
      multiply<Real>({grads_ + group * outputs_, 1, grad_pitch_}, {columns_ + group * group_pitch_ + column, pitch_, 0},
                     weight_row(group, 0) + column, group_pitch_, outputs_, lesser(kPanel<Real>, depth_ - column), rows,
                     true);
    });
  }

  // `begin` and `end` count in the round, which starts at pixel `first`.
  void run_tile(int first, int begin, int end) const {
    Real* const grads = grads_ + begin * grad_pitch_;
    exchange<true>(problem_.output, shape_.out_area(), 0, shape_.out_channels, first + begin, first + end, grads,
                   grad_pitch_);
    for (int group = 0; wants_column_grads() && group < shape_.groups; ++group) {
      multiply<Real>({grads + group * outputs_, grad_pitch_, 1}, panels_.of(group),
                     column_grads_ + begin * pitch_ + group * group_pitch_, pitch_, end - begin, depth_, outputs_,
                     false);
    }
    Share* share = shares_ + int64_t{begin} * slots_;
    const auto visit = [&](const Run& run, int row, const SampleIndex& index, const Sample<Real>& sample) {
      const auto corners = this->corners_of(sample, index.item);
      const int64_t start = (begin + row) * pitch_;
      if (problem_.grad.input) *share++ = {sample, run, index.item, begin + row};
      if (problem_.grad.weight) {
        this->for_each_channel(run, [&](int channel, int64_t place, auto zero) {
          corners.template interpolate<decltype(zero)>(channel, columns_ + start + place);
        });
      }
      if (problem_.wants_sample_gradients()) store_gradients(run, index, sample, corners.rows, column_grads_ + start);
    };
    this->for_each_sample(first + begin, first + end, visit);
  }

  FATOPS_INLINE void store_gradients(const Run& run, const SampleIndex& index, const Sample<Real>& sample,
                                     const Real* const (&rows)[kCorners], const Real* column_grad) const {
    Vector<Real> wide[kCorners] = {};
    Real dots[kCorners] = {};
    this->for_each_channel(run, [&](int channel, int64_t place, auto zero) {
      using V = decltype(zero);
      const V grad = load_bytes<V>(column_grad + place);
#pragma GCC unroll 4
      for (int corner = 0; corner < kCorners; ++corner) {
        const V value = load_bytes<V>(rows[corner] + channel);
        if constexpr (std::is_same_v<V, Vector<Real>>) {
          wide[corner] = multiply_add(grad, value, wide[corner]);
        } else if constexpr (std::is_same_v<V, Real>) {
          dots[corner] += grad * value;
        } else {
          dots[corner] += sum_lanes(grad * value);
        }
      }
    });
    if (run.end_channel - run.first_channel >= kLanes<Real>) {
#pragma GCC unroll 4
      for (int corner = 0; corner < kCorners; ++corner) dots[corner] += sum_lanes(wide[corner]);
    }
    problem_.store_gradients(index, sample, dots);
  }

  // The rows of the input are dealt to the bands in turn.
  void add_to_input(int rows, int band) const {
    for (const Share* share = shares_; share < shares_ + int64_t{rows} * slots_; ++share) {
      const Sample<Real>& sample = share->sample;
      const int upper = (sample.top + threads_) % threads_, lower = upper + 1 == threads_ ? 0 : upper + 1;
      if (upper != band && lower != band) continue;
      const Real* const column_grad = column_grads_ + share->row * pitch_;
      for (int corner = upper == band ? 0 : 2; corner < (lower == band ? kCorners : 2); ++corner) {
        if (!sample.has(corner)) continue;
        Real* const sums = input_sums_ + int64_t{sample.pixel(shape_, share->item, corner)} * shape_.channels;
        const Real weight = sample.weight(corner);
        this->for_each_channel(share->run, [&](int channel, int64_t place, auto zero) {
          using V = decltype(zero);
          const V sum =
              multiply_add<V>(load_bytes<V>(column_grad + place), weight - zero, load_bytes<V>(sums + channel));
          memcpy(sums + channel, &sum, sizeof(sum));
        });
      }
    }
  }

  void add_to_bias(int rows) const {
    for (int row = 0; row < rows; ++row) {
      for (int output = 0; output < shape_.out_channels; ++output)
        bias_sums_[output] += grads_[row * grad_pitch_ + output];
    }
  }

  int round_;  // Output pixels.
  int slots_;
  int64_t grad_pitch_;
  int group_rows_;
  typename Base::Panels panels_;
  Real* grads_;
  Real* columns_;
  Real* column_grads_;
  Share* shares_;
  Real* input_sums_;
  Real* weight_sums_;
  double* bias_sums_;
};

template <template <typename> typename Pass>
void run_pass(const Problem& problem, Call& call) {
  with_accumulator_type(problem.dtype, [&](auto type) {
    const Pass<typename decltype(type)::Type> pass(problem, call);
    if (call.start("tiles of columns")) pass.run();
  });
}

}  // namespace

template <>
void forward_cpu<kIsa>(const Problem& problem, Call& call) {
  run_pass<Forward>(problem, call);
}

template <>
void backward_cpu<kIsa>(const Problem& problem, Call& call) {
  run_pass<Backward>(problem, call);
}

}  // namespace fatops::detail::deformable
