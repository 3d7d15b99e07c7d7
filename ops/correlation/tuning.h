// The tuned values of correlation's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward. Where a value gives only its reason, no measurement of an alternative was
// recorded.
//
// On an H200, 720p_level2 takes 38 / 51 us by quads and 251 / 678 in the general kernels.
#pragma once

namespace fatops::detail::cost_volume {

// Warps of a block. Those of the forward pass are also the most that can split K. On the H200, the forward pass
// of 720p_level5 takes 45.5, 20.3, 12.1 and 7.3 us with K split 1, 2, 4 and 8 ways.
constexpr int kForwardWarps = 8;
constexpr int kBackwardWarps = 4;

// Blocks that a multiprocessor must hold, which bounds the registers: 128 for a thread, or 255 with unaligned loads.
constexpr int kForwardBlocksPerSm = 2;
template <bool Aligned>
constexpr int kBackwardBlocksPerSm = Aligned ? 4 : 2;

// A thread's channels in the backward pass, which share each load of the volume's gradient.
constexpr int kBackwardChannels = 8;

// The displacements along a row that a thread takes at once, by the pixels between them. Nine is all of PWC-Net's.
// Eight keep each of FlowNetC's three chunks aligned.
template <int Step>
constexpr int kChunk = Step == 1 ? 9 : 8;

}  // namespace fatops::detail::cost_volume
