// Sums go by blocks of rows that stay in the cache, and the blocks' sums are added in fp64 and in order. A block's size
// does not depend on the threads, so neither does any result.
#include "core/simd.h"
#include "core/threads.h"
#include "normalize_rows/problem.h"
#include "normalize_rows/tuning.h"

namespace fatops::detail::normalization {
namespace {

// An array in the workspace whose rows are padded to whole vectors.
template <typename Real>
class Table {
 public:
  Table(Call& call, int64_t rows, int channels)
      : pitch_(round_up(channels, kLanes<Real>)), data_(call.scratch<Real>(rows * pitch_)) {}

  Real* operator[](int64_t row) const { return data_ + row * pitch_; }
  void clear(int64_t rows) const {
    for (int64_t index = 0; index < rows * pitch_; ++index) data_[index] = 0;
  }

 private:
  int64_t pitch_;
  Real* data_;
};

enum Coefficient : int { kMean, kScale, kBias, kOffset, kSlope, kCoefficients };

template <typename T>
class Rows {
 public:
  using Real = Accumulator<T>;
  using V = Vector<Real>;

  Rows(const Problem& problem, Call& call, bool has_sums)
      : problem_(problem),
        threads_(call.threads()),
        block_rows_(
            greater(tuning::kCpuMinBlockRows,
                    lesser(tuning::kCpuMaxBlockRows, tuning::kCpuBlockElements / greater(problem.channels, 1)))),
        blocks_(ceil_div<int64_t>(problem.rows, block_rows_)),
        coefficients_(call, kCoefficients, problem.channels),
        sums_(call, has_sums ? 2 * blocks_ : 0, problem.channels) {}

  void forward(const Forward& problem) const {
    coefficients_.clear(kCoefficients);
    if (problem.batches != nullptr) ++*problem.batches;
    if (problem.from_batch)
      sum_blocks([&](int64_t begin, int64_t end, int first) { return moments(begin, end, first); });
    for (int channel = 0; channel < problem.channels; ++channel) {
      const LayerChannel<Real> layer = layer_channel<Real>(problem, channel);
      const Moments<Real> moments = problem.from_batch ? batch_moments(channel) : layer.moments;
      record_statistics(problem, channel, moments, layer);
      keep(channel, affine_of(problem, moments, layer.learned));
    }
    if (problem.output == nullptr) return;
    for_vectors([&](int64_t row, int first) {
      V value = normalised(centred(row, first), first);
      if (problem.residual != nullptr) value = rounded(value + read(problem.residual, row, first));
      write(problem.output, row, first, through_activation(value, value));
    });
  }

  void backward(const Backward& problem) const {
    coefficients_.clear(kCoefficients);
    for (int channel = 0; channel < problem.channels; ++channel) keep(channel, known_affine<Real>(problem, channel));
    sum_blocks([&](int64_t begin, int64_t end, int first) {
      Pair sums{};
      for (int64_t row = begin; row < end; ++row) {
        const V difference = centred(row, first), grad = before_activation(problem, difference, row, first);
        if (problem.grad_residual != nullptr) write(problem.grad_residual, row, first, grad);
        sums = {sums.first + grad, multiply_add(grad, difference, sums.second)};
      }
      return sums;
    });
    for (int channel = 0; channel < problem.channels; ++channel) finish_gradients(problem, channel);
    if (problem.grad_features == nullptr) return;
    for_vectors([&](int64_t row, int first) {
      const V difference = centred(row, first);
      V grad = before_activation(problem, difference, row, first);
      if (problem.from_batch) grad = grad - coefficient(kOffset, first) - difference * coefficient(kSlope, first);
      write(problem.grad_features, row, first, grad * coefficient(kScale, first));
    });
  }

 private:
  struct Pair {
    V first, second;
  };

  V read(const void* array, int64_t pitch, int64_t row, int first) const {
    return load(static_cast<const T*>(array) + row * pitch + first, problem_.channels - first);
  }
  V read(const void* array, int64_t row, int first) const { return read(array, problem_.channels, row, first); }
  void write(void* array, int64_t row, int first, V value) const {
    store(static_cast<T*>(array) + row * problem_.channels + first, value, problem_.channels - first);
  }
  static V rounded(V value) {
    T narrowed[kLanes<Real>];
    store(narrowed, value);
    return load(narrowed);
  }

  V coefficient(Coefficient which, int first) const { return load(coefficients_[which] + first); }
  V centred(int64_t row, int first) const { return read(problem_.features, row, first) - coefficient(kMean, first); }
  V normalised(V difference, int first) const {
    return rounded(multiply_add(difference, coefficient(kScale, first), coefficient(kBias, first)));
  }

  // `value` times the activation's slope at `input`.
  V through_activation(V input, V value) const {
    if (problem_.activation == Activation::linear) return value;
    if (problem_.activation == Activation::relu) return input <= 0 ? V{} : value;
    return input <= 0 ? rounded(value * static_cast<Real>(problem_.negative_slope)) : value;
  }

  V before_activation(const Backward& problem, V difference, int64_t row, int first) const {
    const V input = problem.output != nullptr ? read(problem.output, row, first) : normalised(difference, first);
    return through_activation(input, read(problem.grad_output, problem.grad_pitch, row, first));
  }

  void keep(int channel, const Affine<Real>& affine) const {
    coefficients_[kMean][channel] = affine.mean;
    coefficients_[kScale][channel] = affine.scale;
    coefficients_[kBias][channel] = affine.bias;
  }

  // A block's mean, and the sum of its squared distances from that.
  Pair moments(int64_t begin, int64_t end, int first) const {
    const V shift = read(problem_.features, begin, first);
    V sum{}, squares{};
    for (int64_t row = begin; row < end; ++row) sum += read(problem_.features, row, first) - shift;
    const V mean = shift + sum / static_cast<Real>(end - begin);
    for (int64_t row = begin; row < end; ++row) {
      const V difference = read(problem_.features, row, first) - mean;
      squares = multiply_add(difference, difference, squares);
    }
    return {mean, squares};
  }

  Moments<Real> batch_moments(int channel) const {
    const auto rows_of = [&](int64_t block) {
      return static_cast<double>(lesser<int64_t>(block_rows_, problem_.rows - block * block_rows_));
    };
    const auto rows = static_cast<double>(greater<int64_t>(problem_.rows, 1));
    double mean = 0, squares = 0;
    for (int64_t block = 0; block < blocks_; ++block) mean += sums_[2 * block][channel] * rows_of(block);
    mean /= rows;
    for (int64_t block = 0; block < blocks_; ++block) {
      const double distance = sums_[2 * block][channel] - mean;
      squares += sums_[2 * block + 1][channel] + distance * distance * rows_of(block);
    }
    return {static_cast<Real>(mean), static_cast<Real>(squares / rows)};
  }

  void finish_gradients(const Backward& problem, int channel) const {
    double sum = 0, product = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      sum += sums_[2 * block][channel];
      product += sums_[2 * block + 1][channel];
    }
    const Affine<Real> affine = known_affine<Real>(problem, channel);
    problem.grad_bias.store(channel, sum);
    problem.grad_weight.store(channel, problem.rows > 0 ? product * affine.inverse_deviation : 0);
    const Correction<Real> correction =
        correction_of(problem, affine, static_cast<Real>(sum), static_cast<Real>(product));
    coefficients_[kOffset][channel] = correction.offset;
    coefficients_[kSlope][channel] = correction.slope;
  }

  template <typename Body>
  void for_blocks(const Body& body) const {
    const int64_t grain =
        ceil_div<int64_t>(tuning::kCpuTaskElements, int64_t{block_rows_} * greater(problem_.channels, 1));
    parallel_ranges(threads_, blocks_, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t block = begin; block < end; ++block)
        body(block, block * block_rows_, lesser(problem_.rows, (block + 1) * block_rows_));
    });
  }

  // `sum(begin, end, first channel)` gives a Pair.
  template <typename Sum>
  void sum_blocks(const Sum& sum) const {
    for_blocks([&](int64_t block, int64_t begin, int64_t end) {
      for (int first = 0; first < problem_.channels; first += kLanes<Real>) {
        const Pair pair = sum(begin, end, first);
        store(sums_[2 * block] + first, pair.first);
        store(sums_[2 * block + 1] + first, pair.second);
      }
    });
  }

  template <typename Body>
  void for_vectors(const Body& body) const {
    for_blocks([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int first = 0; first < problem_.channels; first += kLanes<Real>) body(row, first);
      }
    });
  }

  const Problem& problem_;
  int threads_;
  int block_rows_;
  int64_t blocks_;
  Table<Real> coefficients_;
  Table<Real> sums_;
};

}  // namespace

template <>
void forward_cpu<kIsa>(const Forward& problem, Call& call) {
  with_float_type(problem.dtype, [&](auto type) {
    const Rows<typename decltype(type)::Type> rows(problem, call, problem.from_batch);
    if (call.start("rows")) rows.forward(problem);
  });
}

template <>
void backward_cpu<kIsa>(const Backward& problem, Call& call) {
  with_float_type(problem.dtype, [&](auto type) {
    const Rows<typename decltype(type)::Type> rows(problem, call, true);
    if (call.start("rows")) rows.backward(problem);
  });
}

}  // namespace fatops::detail::normalization
