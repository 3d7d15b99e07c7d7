// Memory for calls whose sizes depend on their data.
#pragma once

#include "fatops/view.h"

namespace fatops {

/// Where such a call gets its results and any workspace that `Context::workspace` is too small for. The library frees
/// nothing: scratch must last until the queued work has run, and results for as long as the caller uses them.
struct Allocator {
  /// Returns memory for a row-major array with the dtype, device and sizes of `form`, aligned to 16 bytes, or null if
  /// there is none. It is called on the caller's thread, and never for an empty array.
  void* (*allocate)(const View& form, void* state) = nullptr;
  void* state = nullptr;
};

}  // namespace fatops
