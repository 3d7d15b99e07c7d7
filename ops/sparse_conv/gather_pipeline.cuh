// What the producers and the consumers of a block of the gather share: a ring of tiles, and a ring of stages.
#pragma once

#include "core/cuda/ring.cuh"
#include "sparse_conv/tile_scheduler.cuh"

namespace fatops::detail::convolution {

constexpr int kProducerWarps = kProducerThreads / kWarpSize;
constexpr int kProducerRows = kGatherTileM / kProducerWarps;

// A tile under one pass of offsets.
struct alignas(kChunkBytes) TileNote {
  unsigned present[kProducerWarps];  // The offsets that some row of each producer warp has.
  int tile;
  int has_next;
  int after_next;          // The block's tile after the next one.
  int rows[kGatherTileM];  // Of the result, or -1.

  // Those of the aligned group of `Rows` that holds the row at `place`.
  template <int Rows>
  __device__ __forceinline__ unsigned offsets_of(int place) const {
    constexpr int kSlabs = Rows / kProducerRows;
    unsigned offsets = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) offsets |= present[place / Rows * kSlabs + slab];
    return offsets;
  }
};

// The start of shared memory. The neighbours of the producers' tile follow it, an offset at a time, and then the
// stages.
template <int N>
struct alignas(kChunkBytes) GatherPipeline {
  static constexpr int kStageBytes = (kGatherTileM + N) * kLineBytes;

  float bias[N];
  TileNote notes[kTilesInFlight];
  RingBarriers<kTilesInFlight> note_ring;
  RingBarriers<kMaxGatherStages> stage_ring;
  TileScheduler scheduler;

  // For the whole block, before a barrier. Each thread arrives for itself where that costs no time. One lane's arrival
  // after `__syncwarp` is right too, but compute-sanitizer's racecheck then reports hazards in some tiles.
  __device__ __forceinline__ void init(int stage_readers) {
    note_ring.init(kProducerThreads, kTensorThreads);
    stage_ring.init(kProducerThreads, stage_readers);
  }

  __device__ __forceinline__ int* neighbors(int offset) {
    return reinterpret_cast<int*>(this + 1) + offset * kNeighborPitch;
  }

  __device__ __forceinline__ char* first_stage(int volume) {
    char* end = reinterpret_cast<char*>(neighbors(min(volume, kOffsetsPerPass)));
    return end + (-ptx::shared_address(end) & (kStageAlignment - 1));
  }
};

static_assert(sizeof(GatherPipeline<64>) <= gather_table_bytes(64, 0), "the plan reserves too little");

}  // namespace fatops::detail::convolution
