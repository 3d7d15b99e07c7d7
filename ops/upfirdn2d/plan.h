// Which GPU kernel takes a problem, and how it cuts the planes.
#pragma once

#include "upfirdn2d/problem.h"
#include "upfirdn2d/tuning.h"

namespace fatops::detail::resample {

enum class Kernel : int {
  bands,
  strips_4x4,
  strips_4x4_channels_last,
  strips_12_taps,
  long_filter,
  by_passes,  // Each of `plan_passes` goes to the tiles or to the general kernel.
};

Kernel choose_kernel(const Problem& problem, const Gpu& gpu, Refusals& refusals);
bool takes_tiles(const Problem& pass, Refusals& refusals);

constexpr int kBandsArch = 80;  // For `cp.async`.

struct Bands {
  int thread_rows;
  int rows;  // Of the output, in one block.
  int threads;
  size_t shared_bytes;

  explicit Bands(const Problem& problem);
};

// The channels of a thread of the strips, for channels_last.
constexpr int kInterleavedChannels = 4;

// The steps of each strip, of `all_steps` down a plane, for `threads` side by side and a pipeline of `stages`.
int steps_per_strip(const Problem& problem, int all_steps, int64_t threads, int stages, const Gpu& gpu);

constexpr int kTileSide = tiles::kWarps * tiles::kRowsEach;

// The inputs behind a tile along one axis, and those of both with the taps.
int64_t tile_span(const Axis& axis);
int64_t tile_floats(const Problem& problem);

// With these, a tile of the long filter's kernel fits 48 KB.
constexpr int kMostLongTaps = 240;

}  // namespace fatops::detail::resample
