// Copies between NCHW and channels last at the speed of memory, with a factor for each plane.
#pragma once

#include "core/call.h"

namespace fatops::detail {

// The same images twice, each dense. Neither is fp64, and their dtypes may differ.
struct Layouts {
  AnyFloats planes;         // [batch, channels, pixels]
  AnyFloats channels_last;  // [batch, pixels, padded_channels]
  int64_t batch;
  int64_t channels;
  int64_t padded_channels;
  int64_t pixels;
};

// `scales` is [batch, channels], or null. The padding is not read, and is written as zeros.
void to_planes(const Layouts& layouts, const float* scales, const Call& call);
void to_channels_last(const Layouts& layouts, const float* scales, const Call& call);

}  // namespace fatops::detail
