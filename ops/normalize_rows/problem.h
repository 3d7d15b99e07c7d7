// A checked normalize_rows call, with contiguous operands.
#pragma once

#include "core/call.h"

namespace fatops::detail::normalization {

struct Problem {
  DType dtype;
  int64_t rows;
  int channels;
  const void* features;
  AnyFloats mean, variance, weight, bias;
  double epsilon;
  void* output;
};

// The CPU kernel takes `features` and `output` in the accumulator type.
template <Isa>
void normalize_cpu(const Problem& problem, Call& call);
void normalize_cuda(const Problem& problem, Call& call);

}  // namespace fatops::detail::normalization
