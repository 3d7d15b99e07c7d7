// The tuned values of filtered_lrelu's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured. Times are for the cases of
// `fatops bench`, forward / backward. Where a value gives only its reason, no measurement of an alternative was
// recorded.
//
// On an H200, t_layer06 takes 200 / 215 us on tensor cores, 439 / 441 by strips and 65 / 69 ms in the general kernel.
#pragma once

namespace fatops::detail::filtered {

// The taps that the fast kernels have room for, for each unit of a stage's factor. It is StyleGAN3's `filter_size`.
constexpr int kTapsPerPhase = 6;

namespace strips {

// Each of fp32 and fp16 has instances of its own. On the H100, StyleGAN3-R's layer 3 took 202 us forward and 248 us
// backward so, against 317 and 394 with a dtype chosen at run time, and 378 and 391 with tiles in shared memory.

constexpr int kThreads = 128;

// Blocks that a multiprocessor must hold, which bounds the registers: 168 for a thread, or 255 where it keeps the 144
// taps of a 2-D filter.
constexpr int kBlocksPerSm = 3;
constexpr int kDenseBlocksPerSm = 2;

// Planes are cut into segments of rows until each multiprocessor has this many warps, since long segments leave some
// idle at the end. Each segment repeats ten rows' work, so none is shorter than `kFewestRows`. On the
// H200, t_layer03 and t_layer04 take the same time with 12, 24 and 48.
constexpr int kWantedWarpsPerSm = 24;
constexpr int kFewestRows = 32;

}  // namespace strips

namespace tensor_cores {

constexpr int kWarps = 4;

// As above. Downsampling by 4 keeps more samples in registers.
template <int Down>
constexpr int kBlocksPerSm = Down == 2 ? 3 : 2;

// As above, in blocks of eight rows. Each segment repeats one block's work. On the H200, t_layer08 takes
// 217 / 244, 209 / 248, 213 / 251 and 216 / 269 us with 32, 64, 128 and 256 warps.
constexpr int kWantedWarpsPerSm = 128;
constexpr int kFewestBlocks = 8;

}  // namespace tensor_cores

namespace channels_last {

constexpr int kVector = 8;              // Channels in 16 bytes.
constexpr int kChannels = 2 * kVector;  // Of a block, a warp for each. Those of a pixel fill a 32-byte sector.
constexpr int kMostSharedBytes = 84 * 1024;

// On the H100 at batch 4 without gradients, StyleGAN3-T's layers 7 and 11 take 267 and 669 us, where contiguous planes
// take 303 and 518; layer 11 has 13 spare channels. With all warps moving data before they compute they take 286 and
// 829, and with all computing first 304 and 731.

// What starting a segment costs, in steps. Segments are as many as end the last wave soonest. That gives 275 and 667
// us, against 319 and 764 for segments of 8 blocks, 278 and 674 for 32, and 274 and 741 for whole strips.
constexpr int kStartSteps = 3;

}  // namespace channels_last

// The kernel that redoes results which are not finite is one wave, since on ordinary data it only reads a flag.
constexpr int kRedoBlocksPerSm = 4;

}  // namespace fatops::detail::filtered
