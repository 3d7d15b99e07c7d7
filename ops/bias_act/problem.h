// A checked bias_act call. Its arrays are flat, in the result's order through memory: [outer, channels, inner].
#pragma once

#include "core/call.h"
#include "fatops/bias_act.h"

namespace fatops::detail::activation {

struct Problem {
  int64_t count;
  int64_t channels;  // 1 with no bias and no bias gradient.
  int64_t inner;
  DType dtype;
  Activation activation;
  double alpha;  // The slope below 0 of a piecewise-linear activation: 1 for linear, 0 for relu.
  double gain;
  double clamp;

  const void* x;  // Null in a backward pass that reads `pieces`, or that needs neither.
  AnyFloats bias;
  uint8_t* pieces;
  void* result;

  // Backward only.
  int order;
  const void* grad;
  AnyFloats grad_bias;

  FATOPS_INLINE bool smooth() const { return activation > Activation::lrelu; }
  // Straight pieces have no second derivative, so the results do not depend on `grad`, even where that is not finite.
  FATOPS_INLINE bool is_zero() const { return order == 2 && !smooth(); }
};

// The two bits of `pieces`. Element e has bits 2e and 2e + 1, counted from the low end of the first byte.
constexpr unsigned kBelowZero = 1;
constexpr unsigned kClamped = 2;

template <Isa>
void forward_cpu(const Problem& problem, Call& call);
template <Isa>
void backward_cpu(const Problem& problem, Call& call);

void forward_cuda(const Problem& problem, Call& call);
void backward_cuda(const Problem& problem, Call& call);

}  // namespace fatops::detail::activation
