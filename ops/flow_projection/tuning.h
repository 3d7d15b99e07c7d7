// The tuned values of flow projection's GPU kernels.
//
// Every image but sm_90a inherits them unmeasured.
#pragma once

namespace fatops::detail::projection {

// A tile of 32 x 32 pixels leaves each thread of the forward pass two, whose loads are in flight together. On an H200,
// 720p of `fatops bench` takes 39.7 / 21.3, 36.6 / 21.4 and 34.6 / 21.9 us with 128, 256 and 512.
constexpr int kThreads = 512;
constexpr int kBackwardThreads = 256;
constexpr int kHoleThreads = 256;  // With 512, 1440p_holes takes 5% longer on an H100.

// The kernel for small frames takes a problem if a multiprocessor's blocks read no more sources than this. Starting a
// block counts as reading some. Microseconds on an H100, by frames x side:
//
//                     1 x 8   1 x 64   1 x 96   1 x 128   32 x 64   64 x 64   1000 x 16
//     small frames    3.4     6.5      7.3      11.4      6.5       10.8      19.9
//     three launches  7.3     7.2      7.6      7.5       10.1      12.6      14.5
constexpr int kMostSourcesPerSm = 12'288;
constexpr int kSourcesPerBlockStart = 2048;

}  // namespace fatops::detail::projection
