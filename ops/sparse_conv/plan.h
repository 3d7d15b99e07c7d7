// Which GPU kernel takes a problem, and with which tiles. This is host code that needs no GPU.
#pragma once

#include "core/variants.h"
#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {

inline const Variant kTensorCoresVariant{"tensor_cores"};
inline const Variant kCublasVariant{"cublas"};
inline const Variant kNarrowTilesVariant{"narrow_tiles"};  // Those that spread a small problem over the GPU.

// How operands are multiplied.
enum class Math : uint8_t {
  portable,  // By the kernels of portable_gemm.cuh, which every image has for every dtype.
  // By those of tensor_gemm.cuh:
  f16,
  bf16,
  tf32,
  split_tf32,  // fp32's accuracy from a TF32 product and a bf16 product of what that leaves out.
};

constexpr int kTensorArch = 80;
constexpr int kPortableTileM = 64;
constexpr int kGatherTileM = 128;
constexpr int kNarrowWeightTile = 32;
constexpr int kThinWeightTileM = 8;
constexpr int kThinGatherN = 4;
constexpr int kThinLaneK = 8;  // The thin gather reads runs of so many elements.

// The shared memory of the tensor-core kernels: aligned stages of (tile M + tile N) lines, and a table.
constexpr int kLineBytes = 128;
constexpr int kStageAlignment = 1024;  // The swizzle's period.
constexpr int kOffsetsPerPass = 32;    // A table holds the neighbours under so many offsets, one for each lane.
constexpr int kTilesInFlight = 4;      // So far may the gather's producers be ahead of its consumers.

constexpr int kMaxGatherStages = 8;
constexpr int kGatherThreads = 384;
constexpr int kNeighborPitch = kGatherTileM + 4;

constexpr int gather_table_bytes(int tile_n, int offsets) {
  constexpr int kHeaderBytes = 640;
  return kHeaderBytes +
         4 * (tile_n + kTilesInFlight * kGatherTileM + lesser(offsets, kOffsetsPerPass) * kNeighborPitch);
}

constexpr int kWideWeightTableBytes = 4096 + 64;  // Two batches of pairs, and the tile.

// That of the narrow gather: a header, the weight's columns, and a table for each warp's slab of rows.
constexpr int kNarrowGatherN = 32;
constexpr int kNarrowHeaderBytes = 144;
constexpr int kMaxNarrowGatherWarps = 24;  // Each has 80 registers.
constexpr int kSlabRows = 16;
constexpr int kSlabPitch = kSlabRows + 4;

FATOPS_INLINE constexpr int slab_table_bytes(int offsets) {
  return 4 * (kSlabRows + (offsets < kOffsetsPerPass ? offsets : kOffsetsPerPass) * kSlabPitch);
}

// For stream-K, each block scans the offsets of all tiles.
constexpr int kMaxStreamKTiles = 1536;

constexpr bool allows_stream_k(int rows, int volume) {
  return rows <= kMaxStreamKTiles * kGatherTileM && volume <= kOffsetsPerPass;
}

// Whether the portable kernels have tensor cores.
FATOPS_INLINE constexpr bool has_wmma(DType dtype, int arch) {
  return dtype == DType::f16 ? arch >= 70 : dtype == DType::bf16 && arch >= 80;
}

// How the gather's tiles are dealt to its blocks. See tile_scheduler.cuh.
enum class Scheduling : uint8_t { fixed, queue, stream_k };

constexpr int kFixedTurns = 3;  // Of a queue, whose tickets are drawn so far ahead.

struct SchedulePlan {
  Scheduling kind = Scheduling::fixed;
  int tiles = 0;    // Along M.
  int workers = 0;  // Blocks for each tile along N.
  // For stream-K, in chunks of K:
  int offset_cost = 0;
  int tile_cost = 0;    // Of a tile's table and epilogue.
  int min_share = 0;    // Of a worker.
  int min_offsets = 0;  // No slice of a tile has fewer.
};

struct GatherPlan {
  Math math = Math::portable;
  bool is_narrow = false;  // The kernel is that of narrow_gather.cu.
  int threads = 0;
  int tile_n = 0;
  int tiles_m = 0;
  int tiles_n = 0;
  int stages = 0;
  int shared_bytes = 0;
  SchedulePlan schedule;
  bool releases_early = false;  // The next kernel may start beside the mainloop, and not only beside the epilogue.
};

enum class WeightKernel : uint8_t { portable, narrow, wide };

// A block sums one tile of the weight's gradient over one slice of a pair list.
struct WeightPlan {
  Math math = Math::portable;
  WeightKernel kernel = WeightKernel::portable;
  int tile_m = 0;
  int tile_n = 0;
  int stages = 0;
  int shared_bytes = 0;
  int slices = 0;  // Of all the lists together in one round, at most.
  int rounds = 1;
  int launches = 1;     // Or one for each round.
  int64_t blocks = 0;   // Of a launch.
  int sum_threads = 0;  // That add up the slices of one element.
  int bias_groups = 0;  // Groups of rows that the bias's gradient sums apart.
};

struct Plan {
  const char* name;  // For FATOPS_LOG.
  bool uses_cublas;  // For the gather, which is then a dense product.
  GatherPlan gather;
  WeightPlan weight;
  bool is_thin = false;  // The gather goes pair by pair, and needs no plan.
};

bool has_wgmma(const Gpu& gpu);

Math choose_math(DType dtype, bool allows_tf32, const Gpu& gpu, Refusals& refusals);

// Reads sizes, and which operands are present, but no memory. `has_cublas` is called only if its answer matters.
Plan make_plan(const Problem& problem, bool allows_tf32, const Gpu& gpu, bool (*has_cublas)(), Refusals& refusals);

}  // namespace fatops::detail::convolution
