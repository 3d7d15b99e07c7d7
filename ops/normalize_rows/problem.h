// Checked calls of batch normalisation. Arrays of rows are contiguous, and all of one dtype.
#pragma once

#include <cmath>

#include "core/call.h"
#include "fatops/bias_act.h"

namespace fatops::detail::normalization {

// An optional value for each channel. It is read once for many rows, so any dtype and stride serve without a copy.
struct PerChannel {
  AnyFloats values;
  int64_t stride = 1;

  template <typename Real>
  FATOPS_INLINE Real load(int channel, Real absent = 0) const {
    return values ? values.load<Real>(channel * stride) : absent;
  }
  template <typename Real>
  FATOPS_INLINE void store(int channel, Real value) const {
    if (values) values.store(channel * stride, value);
  }
};

struct Statistics {
  PerChannel mean, variance, weight, bias;
};

// What the two passes share.
struct Problem {
  DType dtype;
  int64_t rows;
  int channels;
  const void* features;
  Statistics statistics;
  double epsilon;
  bool from_batch;
  Activation activation;
  double negative_slope;
};

// If `from_batch`, the mean and the variance of `statistics` are absent.
struct Forward : Problem {
  const void* residual;
  void* output;
  Statistics saved;
  PerChannel running_mean, running_variance;
  int64_t* batches;
  double momentum;
};

struct Backward : Problem {
  const void* grad_output;
  const void* output;
  void* grad_features;
  void* grad_residual;
  PerChannel grad_weight, grad_bias;
};

// normalised = (feature - mean) * scale + bias. Both passes take it from here, so they agree on its sign.
template <typename Real>
struct Affine {
  Real mean, inverse_deviation, scale, bias;
};

template <typename Real>
FATOPS_INLINE Affine<Real> affine_of(const Problem& problem, int channel, Real mean, Real variance) {
  const Real widened = variance + static_cast<Real>(problem.epsilon);
  Real inverse = 1;
  if constexpr (std::is_same_v<Real, float>) {
    inverse /= sqrtf(widened);
  } else {
    inverse /= sqrt(widened);
  }
  const Statistics& given = problem.statistics;
  return {mean, inverse, inverse * given.weight.load<Real>(channel, 1), given.bias.load<Real>(channel)};
}

template <typename Real>
struct Moments {
  Real mean, variance;
};

template <typename Real>
FATOPS_INLINE Moments<Real> known_moments(const Problem& problem, int channel) {
  return {problem.statistics.mean.load<Real>(channel), problem.statistics.variance.load<Real>(channel)};
}

template <typename Real>
FATOPS_INLINE Affine<Real> known_affine(const Problem& problem, int channel) {
  const Moments<Real> known = known_moments<Real>(problem, channel);
  return affine_of(problem, channel, known.mean, known.variance);
}

// Writes one channel's share of everything but the output.
template <typename Real>
FATOPS_INLINE void record_statistics(const Forward& problem, int channel, Real mean, Real variance) {
  if (!problem.saved.mean.values) return;
  problem.saved.mean.store(channel, mean);
  problem.saved.variance.store(channel, variance);
  problem.saved.weight.store(channel, problem.statistics.weight.load<Real>(channel, 1));
  problem.saved.bias.store(channel, problem.statistics.bias.load<Real>(channel));
  if (!problem.from_batch || problem.rows == 0) return;
  const auto share = static_cast<Real>(problem.momentum), rows = static_cast<Real>(problem.rows);
  const Real unbiased = variance * (rows / greater<Real>(rows - 1, 1));
  problem.running_mean.store(channel, (1 - share) * problem.running_mean.load<Real>(channel) + share * mean);
  problem.running_variance.store(channel,
                                 (1 - share) * problem.running_variance.load<Real>(channel) + share * unbiased);
}

// With g the gradient before the activation:  grad_features = (g - offset - (feature - mean) * slope) * scale.
template <typename Real>
struct Correction {
  Real offset, slope;
};

// `sum` is that of g over the rows, and `product` that of g * (feature - mean).
template <typename Real>
FATOPS_INLINE Correction<Real> correction_of(const Problem& problem, const Affine<Real>& affine, Real sum,
                                             Real product) {
  const auto rows = static_cast<Real>(problem.rows);
  return {sum / rows, product * affine.inverse_deviation / rows * affine.inverse_deviation};
}

template <Isa>
void forward_cpu(const Forward& problem, Call& call);
template <Isa>
void backward_cpu(const Backward& problem, Call& call);
void forward_cuda(const Forward& problem, Call& call);
void backward_cuda(const Backward& problem, Call& call);

}  // namespace fatops::detail::normalization
