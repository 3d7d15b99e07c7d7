// The tuned values of deformable attention's GPU kernels.
//
// They were measured on an H200 (sm_90a), and every other image inherits them unmeasured, unless a value says
// otherwise. Each figure is the time with the value and then with one alternative, in microseconds. Named cases are
// those of `fatops bench`, in fp32 unless they say otherwise, and in the pass that the kernel serves.
#pragma once

#include <cstdint>

namespace fatops::detail::deform_attn {

// The general kernels, which go query by query. encoder_local ran on them with the faster variants skipped.
namespace by_query {

// Two such blocks leave a thread 80 registers. encoder_local: 216, and 343 with one block.
constexpr int kMaxThreads = 384;
constexpr int kBlocksPerSm = 2;

// Samples whose loads are issued before the first is used. It is one wherever two would spill registers.
// encoder_local forward: 216, and 224 with one; in fp16 169, and 178 with two. dfine_nano_n8 backward: 34.8, and 35.1
// with one.
constexpr int forward_in_flight(int arch, int lane_channels) { return arch >= 75 && lane_channels <= 4 ? 2 : 1; }
constexpr int backward_in_flight(int arch, int lane_bytes) { return arch >= 90 || lane_bytes < 16 ? 2 : 1; }

// Below this many waves of threads, blocks are small, so that the last wave is even. It matters little. encoder_local:
// 216, and 220 with small blocks, though in fp16 169 and 156. dfine_nano_n8: 14.2, and 14.3 with large ones.
constexpr int kWavesForLargeBlocks = 4;
constexpr int kSmallThreads = 128;
// From this many, a lane takes two items, which halves the loads of the level table. encoder_local: 216, and 230 with
// one.
constexpr int kWavesForTwoRounds = 8;

// With this little to zero and to add, one pass with fp32 atomics is faster than the owners' two. rtdetr_n1, which
// zeroes 2.2 million elements and adds 0.9 million channels of samples: 12.9, and 16.2 by owner. decoder_q900, with 11
// and 7 million: 50 by owner, and 77 by query. It needs vector atomics, so only sm_100 and sm_120 inherit it.
constexpr int kFirstArchToBeatOwners = 90;
constexpr int64_t kMostZeroedElements = 3 << 20;
constexpr int64_t kMostSampleChannels = 5 << 18;

}  // namespace by_query

// decoder_q900 forward: 15.7, and 23.5 on the general kernel.
namespace head_dim_32 {

// One block for each multiprocessor, so that its L1 cache holds one head's pixels. decoder_q900: 15.9, and 17.6 with
// 512.
constexpr int kMaxThreads = 1024;

// Samples whose loads are issued before the first is used. decoder_q900: 15.9, and 18.0 with one; in fp16 12.3, and
// 12.7 with two.
template <int ElementBytes>
constexpr int kInFlight = ElementBytes == 4 ? 2 : 1;

}  // namespace head_dim_32

// encoder_local: 145, and 174 on `head_dim_32`; in fp16 107 and 137.
namespace many_queries {

// On the encoder's levels in fp16, against `head_dim_32`: 36.5 and 38.4 at 521 items, but 26.0 and 24.6 at 303.
constexpr int64_t kLeastItemsPerSm = 512;

// 768 threads need under 16 KB of shared memory in fp32, which leaves more for the L1 cache. encoder_uniform: 204, and
// 224 with 1024; in fp16 139, and 142 with 768.
constexpr int threads(int element_bytes) { return element_bytes == 4 ? 768 : 1024; }

// encoder_uniform: 204, and 227 with one. encoder_local in fp16: 107, and 109 with two.
constexpr int in_flight(int element_bytes) { return element_bytes == 4 ? 2 : 1; }

// A long run reuses more of the L1 cache, but spreads the GPU over more planes than the L2 cache holds.
// mask2former_uniform: 172, against 179 with 64 and 177 with 192.
constexpr int kRunTasks = 128;

// On the finest level. encoder_local: 145.3, and 146.2 with 8 x 16. Level by level, in bands of 16 rows, it took 155.
constexpr int kTileRows = 16;
constexpr int kTileColumns = 8;

}  // namespace many_queries

// v4_t_56 in fp16: 89, and 529 on the general kernel.
namespace window_forward {

// v4_t_56 in fp16: 93, against 99 with 128 threads and 98 with 512. v4_t_14 in fp16: 23.8, and 26.6 with five blocks.
constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;
// v4_xl_96 in fp16: 113, and 129 row by row.
constexpr int kBandRows = 8;

}  // namespace window_forward

// The call of bench/host_time.py, which has 48 samples for each multiprocessor: 5.6, and 6.3 in two launches.
namespace at_once {

// Against two launches: 7.4 and 7.3 at 97 samples, but 19 and 13 at 218, which is rtdetr_n1.
constexpr int64_t kMostSamplesPerSm = 100;
// 16-bit sums are written again once they are complete. With RT-DETR's 2.2 million elements and 100 queries, against
// two launches: 9.5 and 10.4, but in fp16 13.2 and 12.5. With a million in fp16: 9.4 and 11.1.
constexpr int64_t most_zeroed_elements(bool in_place) { return in_place ? 3 << 20 : 1 << 20; }

// RT-DETR with 100 queries: 9.3, against 12.2 with 1024 threads, 10.3 with 8 lanes, and 11.1 with half as many owners.
constexpr int kThreads = 512;
constexpr int kSampleLanes = 4;
constexpr int kOwnersPerSm = 1;

}  // namespace at_once

// encoder_local: 467, and 805 by query. v4_t_56 in fp16: 498, and 1125 by query.
namespace by_cell {

// Alternatives raised encoder_local's time: by 42% with one block, and by 3% with two samples for each thread.
constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 2;
constexpr int kSamplesPerThread = 4;

// Cells are sorted by their position modulo this window. Cells that collide only cost more atomics. 32 columns and 64
// rows raised encoder_uniform's time by 2%.
constexpr int kWindowColumns = 64;
constexpr int kWindowRows = 32;

}  // namespace by_cell

// decoder_q900: 50, against 66 by cell and 77 by query. On an H100, starting the owners beside the samples' kernel, by
// programmatic dependent launch, took rtdetr_n1 from 16.4 to 15.7. Images below sm_90 cannot do that.
namespace by_owner {

// 768 threads raised decoder_q900's time by 3%. Images with no uniform registers would spill with 1024.
constexpr int threads(int arch) { return arch >= 75 ? 1024 : 768; }
// That a block lists at a time, at four bytes of shared memory each. 1024 raised rtdetr_n8's time by 6%.
constexpr int kRangePixels = 4096;
// Samples whose locations a thread loads together. One raised decoder_q300's time in fp16 by 2%.
constexpr int kInFlight = 4;

// The model by which planes are cut into ranges. Its unit of work is a quarter of a sample.
// Writing a pixel. decoder_q900: 49.4, and 51.6 with 2. rtdetr_n8_discrete in fp16: 39.2, and 42.3 with 1.
constexpr int work_of_a_pixel(bool discrete) { return discrete ? 4 : 1; }
// Starting a block, before it looks at the samples. It matters little. rtdetr_n8: 56.2, and 56.6 with 0.
constexpr double kWorkOfABlock = 2000;
// RT-DETR at batch 10: 76, and 80 with one wave.
constexpr int kMostWaves = 4;

}  // namespace by_owner

// These figures are of encoder_local_deterministic.
namespace by_sort {

constexpr int kThreads = 256;  // 1045, and 1054 with 1024.
// A warp for each of 4 x 4 pixels, which share most of their samples. It matters little: 1045, and 1026 with 128.
constexpr int kGatherThreads = 512;
constexpr int kGatherBlocksPerSm = 2;  // 1027, and 1034 with one.
constexpr int kInFlight = 4;  // Rows of the output's gradient that a lane loads together: 1027, and 1093 with 2.

// Heads are sorted a few at a time, which bounds the workspace and keeps keys and indices within 31 bits: 1027, and
// 1220 with a quarter as many.
constexpr int64_t kItemsPerPass = int64_t{1} << 23;

}  // namespace by_sort

}  // namespace fatops::detail::deform_attn
