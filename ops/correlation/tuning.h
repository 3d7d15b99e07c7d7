// The tuned values of correlation's GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward.
//
// 720p_level2 takes 38 / 51 us by quads and 251 / 678 in the general kernels.
#pragma once

#include "core/numeric.h"

namespace fatops::detail::cost_volume {

// Warps of a block. Those of the forward pass are also the most that can split K. The forward pass
// of 720p_level5 takes 45.5, 20.3, 12.1 and 7.3 us with K split 1, 2, 4 and 8 ways. The backward pass of 720p_level2
// takes 66 us with 2 warps.
constexpr int kForwardWarps = 8;
constexpr int kBackwardWarps = 4;

// Blocks that a multiprocessor must hold, which bounds the registers: 128 for a thread, or 255 with unaligned loads.
// flownetc takes 76 / 136 us, and 134 / 149 with half as many blocks.
constexpr int kForwardBlocksPerSm = 2;
// With 128, other images than sm_90a spill up to 208 bytes for a step of 2, and Blackwell's 64 for a step of 1 in fp32.
FATOPS_INLINE constexpr int backward_blocks_per_sm(int arch, bool aligned, int step, int element_bytes) {
  const bool would_spill = step == 2 ? arch < 90 : arch >= 100 && element_bytes == 4;
  return aligned && !would_spill ? 4 : 2;
}

// A thread's channels in the backward pass, which share each load of the volume's gradient. With 4,
// 720p_level2 takes 62 us.
constexpr int kBackwardChannels = 8;

// The displacements along a row that a thread takes at once, by the pixels between them. Nine is all of PWC-Net's.
// Eight keep each of FlowNetC's three chunks aligned.
template <int Step>
constexpr int kChunk = Step == 1 ? 9 : 8;

}  // namespace fatops::detail::cost_volume
