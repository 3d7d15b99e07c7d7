// With these, every position along an upsampled and padded axis fits 32 bits. Offsets into arrays are 64-bit.
#pragma once

#include <algorithm>

#include "core/checks.h"

namespace fatops::detail::resample {

constexpr int64_t kMaxFactor = 1 << 16;
constexpr int64_t kMaxPadding = 1 << 28;
constexpr int64_t kMaxUpsampled = 1 << 30;
constexpr int64_t kMaxTaps = 1 << 15;

// An absent filter has one tap.
struct FilterSize {
  int64_t height = 1;
  int64_t width = 1;
};

inline FilterSize filter_size(const char* name, const View& filter) {
  if (!filter.present()) return {};
  if (filter.rank < 1 || filter.rank > 2 || filter.count() == 0) {
    reject(name, " must have shape [taps] or [height, width] with at least one tap, got ", shape_text(filter));
  }
  return {filter.sizes[0], filter.sizes[filter.rank - 1]};
}

// For shape rules, which run before a size beyond the limit is refused and must not overflow on it.
inline int64_t bounded(int64_t size) { return std::min(size, kMaxUpsampled + 1); }

}  // namespace fatops::detail::resample
