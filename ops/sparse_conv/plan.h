// Which GPU kernel takes a problem, and with which tiles. This is host code that needs no GPU.
#pragma once

#include "core/variants.h"
#include "sparse_conv/problem.h"
#include "sparse_conv/tuning.h"

namespace fatops::detail::convolution {

inline const Variant kTensorCoresVariant{"tensor_cores"};
inline const Variant kCublasVariant{"cublas"};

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

// The shared memory of the tensor-core kernels: aligned stages of (tile M + tile N) lines, and then a table.
constexpr int kLineBytes = 128;
constexpr int kStageAlignment = 1024;  // The swizzle's period.
constexpr int kOffsetsPerPass = 32;    // A table holds the neighbours under so many offsets, one for each lane.
constexpr int kNeighborPitch = kGatherTileM + 4;

constexpr int gather_table_bytes(int tile_n, int offsets) {
  constexpr int kHeaderBytes = 768;
  return kHeaderBytes + 4 * tile_n + 4 * lesser(offsets, kOffsetsPerPass) * kNeighborPitch;
}

// Each block scans the work of all tiles, four to a thread.
constexpr int kMaxSplitKTiles = 1024;

constexpr bool allows_split_k(int tiles, int volume) { return tiles <= kMaxSplitKTiles && volume <= kOffsetsPerPass; }

// Whether the portable kernels have tensor cores.
FATOPS_INLINE constexpr bool has_wmma(DType dtype, int arch) {
  return dtype == DType::f16 ? arch >= 70 : dtype == DType::bf16 && arch >= 80;
}

// Only the GPU knows which tiles are long, so the host just makes room for their slices.
struct SplitKPlan {
  int extra_slices = 0;  // Blocks along M beyond one for each tile. With none, no tile is split.
  int slots = 0;         // Tiles of partial sums in the workspace. Each slice of a split tile takes one.
  int min_offsets = 0;   // A tile with no more than these is never split.
};

struct GatherPlan {
  Math math = Math::portable;
  int tile_n = 0;
  int tiles_m = 0;
  int tiles_n = 0;
  int stages = 0;
  int shared_bytes = 0;
  SplitKPlan split_k;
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
  int slices = 0;  // Of all the lists together, at most.
  int64_t blocks = 0;
  int bias_groups = 0;  // Groups of rows that the bias's gradient sums apart.
};

struct Plan {
  const char* name;  // For FATOPS_LOG.
  bool uses_cublas;  // For the gather, which is then a dense product.
  GatherPlan gather;
  WeightPlan weight;
};

Math choose_math(DType dtype, bool allows_tf32, const Gpu& gpu, Refusals& refusals);

// Reads sizes, and which operands are present, but no memory. `has_cublas` is called only if its answer matters.
Plan make_plan(const Problem& problem, bool allows_tf32, const Gpu& gpu, bool (*has_cublas)(), Refusals& refusals);

}  // namespace fatops::detail::convolution
