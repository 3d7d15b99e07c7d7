// The tuned values of flow projection's GPU kernels. It has no variants: only `Context::deterministic` changes what
// runs.
//
// The value was chosen on an H100 (sm_90a), and every other image inherits it unmeasured. No measurement of an
// alternative was recorded.
#pragma once

namespace fatops::detail::projection {

// Of every kernel. A tile of 32 x 32 pixels then leaves each thread four, whose loads are in flight together.
constexpr int kThreads = 256;

}  // namespace fatops::detail::projection
