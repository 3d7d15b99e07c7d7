// The range of deformable convolution's parameters and sizes.
#pragma once

#include <cstdint>

namespace fatops::detail::deformable {

// With these, every position and every index of a pixel, a sample or a weight fits 32 bits.
constexpr int64_t kMaxParameter = 1 << 14;
constexpr int64_t kMaxSide = 1 << 24;
constexpr int64_t kMaxPixels = 1 << 30;
constexpr int64_t kMaxColumn = 1 << 24;  // Channels times taps, and output channels.

}  // namespace fatops::detail::deformable
