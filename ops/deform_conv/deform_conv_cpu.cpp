// The input is copied into one row of channels for each pixel. A tile of output pixels then samples its columns into a
// buffer that stays in the cache, and multiplies them with the weight.
#include "deform_conv/cpu_columns.h"

namespace fatops::detail::deformable {
namespace {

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
