// What a block of the tensor-core gather knows of its tile: the rows, their neighbours and the bias.
#pragma once

#include "sparse_conv/split_k.cuh"

namespace fatops::detail::convolution {

constexpr int kSlabRows = kGatherTileM / kTensorWarps;  // A warp loads the neighbours of one slab.
static_assert(kOffsetsPerPass == kWarpSize);

// Each half of a warp has a lane for each row of the warp's slab.
__device__ __forceinline__ int place_in_tile() { return block_warp() * kSlabRows + warp_lane() % kSlabRows; }

__device__ __forceinline__ int own_row(const GatherProblem& problem, int64_t tile) {
  return problem.sorted_row(tile * kGatherTileM + place_in_tile());
}

// For the whole warp, each of whose lanes brings its `own_row` and takes an offset. Returns a bit for each offset that
// the slab has.
__device__ __forceinline__ unsigned load_slab(const GatherProblem& problem, int row, int offset,
                                              int (&found)[kSlabRows]) {
  const bool has_table = problem.neighbors != nullptr;
  const int column = problem.mirrored ? problem.volume - 1 - offset : offset;
  const int32_t* entries = problem.neighbors + (has_table ? column : 0);
#pragma unroll
  for (int index = 0; index < kSlabRows; ++index) {
    const int of_slab = __shfl_sync(kWholeWarp, row, index);
    found[index] = offset < problem.volume ? of_slab : -1;
    if (has_table && found[index] >= 0)
      found[index] = __ldg(row_at(entries, of_slab, problem.volume * int{sizeof(int32_t)}));
  }
  bool any = false;
#pragma unroll
  for (const int neighbor : found) any = any || within(neighbor, problem.a_rows);
  return __ballot_sync(kWholeWarp, any);
}

// Lives in shared memory, where the neighbours under one pass of offsets follow it, an offset at a time.
template <int N>
struct alignas(kChunkBytes) TileTable {
  int rows[kGatherTileM];
  float bias[N];
  unsigned present[kTensorWarps];  // The offsets that some row of each slab has.
  SliceFinder slices;

  __device__ __forceinline__ int4* neighbors(int offset) {
    return reinterpret_cast<int4*>(this + 1) + offset * (kNeighborPitch / 4);
  }

  // For the whole block, whose threads each bring their `own_row`.
  __device__ __forceinline__ void load(const GatherProblem& problem, int row, int first_offset) {
    const int offset = first_offset + warp_lane();
    int found[kSlabRows];
    const unsigned offsets = load_slab(problem, row, offset, found);
    if (first_offset > 0) __syncthreads();
    if (warp_lane() == 0) present[block_warp()] = offsets;
#pragma unroll
    for (int index = 0; index < kSlabRows && offset < problem.volume; index += 4) {
      neighbors(warp_lane())[(block_warp() * kSlabRows + index) / 4] =
          make_int4(found[index], found[index + 1], found[index + 2], found[index + 3]);
    }
    __syncthreads();
  }

  // Those of the aligned group of `Rows` that holds the row at `place`.
  template <int Rows>
  __device__ __forceinline__ unsigned offsets_of(int place) const {
    unsigned offsets = 0;
#pragma unroll
    for (int slab = 0; slab < Rows / kSlabRows; ++slab) offsets |= present[place / Rows * (Rows / kSlabRows) + slab];
    return offsets;
  }
};

static_assert(sizeof(TileTable<32>) <= gather_table_bytes(32, 0), "the plan reserves too little shared memory");

}  // namespace fatops::detail::convolution
