// Checked calls of batch normalisation. Arrays of rows are of one dtype, and contiguous unless they have a pitch.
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
  int64_t grad_pitch;  // Elements from one of its rows to the next.
  const void* output;
  void* grad_features;
  void* grad_residual;
  PerChannel grad_weight, grad_bias;
};

template <typename Real>
struct Moments {
  Real mean, variance;
};

template <typename Real>
struct Learned {
  Real weight, bias;
};

template <typename Real>
FATOPS_INLINE Moments<Real> known_moments(const Problem& problem, int channel) {
  return {problem.statistics.mean.load<Real>(channel), problem.statistics.variance.load<Real>(channel)};
}

template <typename Real>
FATOPS_INLINE Learned<Real> learned_of(const Problem& problem, int channel) {
  return {problem.statistics.weight.load<Real>(channel, 1), problem.statistics.bias.load<Real>(channel)};
}

// normalised = (feature - mean) * scale + bias. Both passes take it from here, so they agree on its sign.
template <typename Real>
struct Affine {
  Real mean, inverse_deviation, scale, bias;
};

template <typename Real>
FATOPS_INLINE Affine<Real> affine_of(const Problem& problem, const Moments<Real>& moments,
                                     const Learned<Real>& learned) {
  const Real widened = moments.variance + static_cast<Real>(problem.epsilon);
  Real inverse = 1;
  if constexpr (std::is_same_v<Real, float>) {
    inverse /= sqrtf(widened);
  } else {
    inverse /= sqrt(widened);
  }
  return {moments.mean, inverse, inverse * learned.weight, learned.bias};
}

template <typename Real>
FATOPS_INLINE Affine<Real> known_affine(const Problem& problem, int channel) {
  return affine_of(problem, known_moments<Real>(problem, channel), learned_of<Real>(problem, channel));
}

// All that the forward pass reads of one channel, so that a GPU waits for memory only once.
template <typename Real>
struct LayerChannel {
  Moments<Real> moments;  // The known ones, or the running ones for the thread that `records` them.
  Learned<Real> learned;
};

template <typename Real>
FATOPS_INLINE LayerChannel<Real> layer_channel(const Forward& problem, int channel, bool records = true) {
  const bool updates = problem.from_batch && records;
  const PerChannel mean = updates ? problem.running_mean : problem.statistics.mean;
  const PerChannel variance = updates ? problem.running_variance : problem.statistics.variance;
  return {{mean.load<Real>(channel), variance.load<Real>(channel)}, learned_of<Real>(problem, channel)};
}

// Writes all that one channel gives but the output.
template <typename Real>
FATOPS_INLINE void record_statistics(const Forward& problem, int channel, const Moments<Real>& used,
                                     const LayerChannel<Real>& layer) {
  if (!problem.saved.mean.values) return;
  problem.saved.mean.store(channel, used.mean);
  problem.saved.variance.store(channel, used.variance);
  problem.saved.weight.store(channel, layer.learned.weight);
  problem.saved.bias.store(channel, layer.learned.bias);
  if (!problem.from_batch || problem.rows == 0) return;
  const auto momentum = static_cast<Real>(problem.momentum), rows = static_cast<Real>(problem.rows);
  const Real unbiased = used.variance * (rows / greater<Real>(rows - 1, 1));
  problem.running_mean.store(channel, (1 - momentum) * layer.moments.mean + momentum * used.mean);
  problem.running_variance.store(channel, (1 - momentum) * layer.moments.variance + momentum * unbiased);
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
