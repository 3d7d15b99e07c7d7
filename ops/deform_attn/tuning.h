// The tuned values of deformable attention's GPU kernels.
//
// They were chosen on an H100 (sm_90a), and every other image inherits them unmeasured, unless a value says otherwise.
// Where a value gives only its reason, no measurement of an alternative was recorded. Named cases are those of
// `fatops bench`, in fp32.
#pragma once

#include <cstdint>

namespace fatops::detail::deform_attn {

// The general kernels, which go query by query.
namespace by_query {

// Two such blocks leave a thread 80 registers, which hold eight 16-byte loads in flight without spilling. That was read
// from the compiler's report, not timed.
constexpr int kMaxThreads = 384;
constexpr int kBlocksPerSm = 2;
constexpr int kInFlight = 2;  // Samples whose loads are issued before the first is used.

// Below this many waves of threads, blocks are small, so that the last wave is even.
constexpr int kWavesForLargeBlocks = 4;
constexpr int kSmallThreads = 128;
// From this many, a lane takes two items, which halves the loads of the level table.
constexpr int kWavesForTwoRounds = 8;

// With this little to zero and to add, one pass with fp32 atomics is faster than the owners' two. On the H100,
// RT-DETR's backward pass at batch 1, which zeroes 2.2 million elements and adds 0.9 million channels of samples,
// took 12.7 us against the owners' 15.7. The limits lie a little above that case, and where the two cross was not
// measured. It needs vector atomics, so only sm_100 and sm_120 inherit it.
constexpr int kFirstArchToBeatOwners = 90;
constexpr int64_t kMostZeroedElements = 3 << 20;
constexpr int64_t kMostSampleChannels = 5 << 18;

}  // namespace by_query

// On an H200, encoder_local's forward pass takes 174 us with these kernels, and 206 with the general ones.
namespace head_dim_32 {

// One block for each multiprocessor, so that its L1 cache holds one head's pixels.
constexpr int kMaxThreads = 1024;

// Samples whose loads are issued before the first is used. More would not fit a thread's 64 registers.
template <int ElementBytes>
constexpr int kInFlight = ElementBytes == 4 ? 2 : 1;

}  // namespace head_dim_32

// On an H200, encoder_local's backward pass takes 460 us by cell, and 804 by query.
namespace by_cell {

// The sort pays from about one full block for each level. On the H100 it took 81 us against 88 by query at 3600 samples
// of a head on a level, and 32 against 15 at 1200. Both sizes go to the owners wherever their lists fit.
constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 2;
constexpr int kSamplesPerThread = 4;

// Cells are sorted by their position modulo this window. Cells that collide only cost more atomics.
constexpr int kWindowColumns = 64;
constexpr int kWindowRows = 32;

}  // namespace by_cell

// On an H200, decoder_q900's backward pass takes 53 us by owner, 65 by cell and 76 by query.
namespace by_owner {

// On the H100, starting the owners beside the samples' kernel, by programmatic dependent launch, took RT-DETR's
// backward pass at batch 1 from 16.4 to 15.7 us. Images below sm_90 cannot do that.
constexpr int kThreads = 1024;
constexpr int kMaxPixels = 4096;  // That a block lists at a time, at four bytes of shared memory each.
constexpr int kInFlight = 4;      // Samples whose locations a thread loads together.

// The model by which planes are cut into ranges. Its unit of work is one corner summed.
constexpr int kWorkOfAPixel = 4;        // Writing it.
constexpr double kWorkOfABlock = 2000;  // Starting it, before it looks at the samples.
constexpr int kMostWaves = 4;

}  // namespace by_owner

namespace by_sort {

constexpr int kThreads = 256;
constexpr int kGatherThreads = 512;  // A warp for each of 4 x 4 pixels, which share most of their samples.
constexpr int kGatherBlocksPerSm = 2;
constexpr int kInFlight = 4;  // Rows of the output's gradient that a lane loads together.

// Heads are sorted a few at a time, which bounds the workspace and keeps keys and indices within 31 bits.
constexpr int64_t kItemsPerPass = int64_t{1} << 23;

}  // namespace by_sort

}  // namespace fatops::detail::deform_attn
