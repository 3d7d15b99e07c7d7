// How the tensor-core kernels cut a problem into strips, segments and steps.
#pragma once

#include "core/cuda/divisor.cuh"
#include "filtered_lrelu/bands.cuh"

namespace fatops::detail::filtered {

constexpr int kStepRows = kTileRows;
constexpr int kBlockRows = 8;  // Of outputs.

template <int Up, int Down>
struct Shape {
  static constexpr int kOutputBlocks = Down == 2 ? 3 : 2;  // Of 16 columns. With 3, a row of inputs is a warp's load.
  static constexpr int kOutputs = 16 * kOutputBlocks;
  static constexpr int kSpan = 3 * Down / 2;  // The 16-column blocks of samples behind a block of outputs.
  static constexpr int kOctets = 2 * ((kOutputBlocks - 1) * Down + kSpan);  // The 8-column blocks of samples.
  static constexpr int kTiles = ceil_div(kOctets * 8, kTileColumns);
  static constexpr int kOwnTiles = kOutputs * Down / kTileColumns;
  static constexpr int kWindows = ceil_div(kOctets, Up);  // Of 16 inputs, 8 apart.
  static constexpr int kInputWords = 4 * (kWindows + 1);
  static constexpr int kLoadsPerRow = ceil_div(kInputWords, kWarpSize);
  static constexpr int kInputPairs = ceil_div(kWindows + 1, 2);  // Of 8-column blocks.
  static constexpr int kNewRows = kStepRows / Up;
  static constexpr int kStepsPerBlock = Down / 2;

  using Samples = uint32_t[2 * kOctets];  // [octet][upper or lower 8 rows]

  // Rows are an odd number of 16 bytes long, so that eight of them cover all banks.
  struct Shared {
    alignas(16) uint32_t inputs[kStepRows][8 * kInputPairs + 4];  // A ring.
    alignas(16) uint32_t outputs[kBlockRows][kOutputs / 2 + 4];
  };
};

struct StripParams {
  Origins up;  // Of the first strip's first step.
  Origins down;
  const Bands* bands;
  int* saw_non_finite;
  Divisor strips, segments, channels;
  int blocks_per_segment;
  int blocks;  // Of outputs, down a plane.
  int tasks;
  int tiles_across, tiles_down;
  int input_pitch, output_pitch;  // In bytes.
  uint32_t slopes, clamps;        // Pairs.
};

// Samples begin at a whole tile. Along x, inputs and outputs begin at a whole word; the bands have room for that.
inline void place_axis(const Axis& up, const Axis& down, int tile, int word, Origin& up_origin, Origin& down_origin) {
  const int sample = floor_div(-down.pad, tile) * tile;
  up_origin = {floor_div(-floor_div(up.pad - sample, up.up), word) * word, sample};
  down_origin = {sample, -floor_div(-sample - down.pad, word * down.down) * word};
}

// A pair of equal 16-bit numbers.
inline uint32_t twice(double value, DType dtype) {
  return 0x10001U * (dtype == DType::f16 ? narrow<Half>(value).bits : narrow<BFloat16>(value).bits);
}

}  // namespace fatops::detail::filtered
