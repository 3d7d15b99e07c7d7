// Which GPU kernels take a problem, and with which tiles. This is host code that needs no GPU.
#pragma once

#include "deform_conv/problem.h"
#include "deform_conv/tuning.h"
#include "sparse_conv/plan.h"

namespace fatops::detail::deformable {

using convolution::kChunkBytes;
using convolution::kLineBytes;
using convolution::Math;

inline const Variant kSortedVariant{"sorted_samples"};

constexpr int kTileM = 128;
constexpr int kStepChunks = kLineBytes / kChunkBytes;

// A sample in the table of sample_table.cuh: four places and four weights.
FATOPS_INLINE constexpr int table_entry_bytes(int64_t element_bytes) {
  return static_cast<int>(16 + 4 * element_bytes);
}

// The widest tile that portable_gemm.cuh has registers for.
FATOPS_INLINE constexpr int portable_tile_n(int64_t element_bytes) { return static_cast<int>(256 / element_bytes); }

// The kernels move channels in chunks of 16 bytes, so each segment is padded to whole chunks. These count chunks.
struct Chunks {
  int elements;  // Of one.
  int segment;
  int group;
  int offset_group;
  int pixel;
  int depth;  // A group under every tap.

  Chunks(const Shape& shape, DType dtype);

  int64_t column_bytes(const Shape& shape) const { return int64_t{pixel} * shape.taps * kChunkBytes; }
};

enum class ForwardKernel : uint8_t { direct, portable, cublas, tensor };

// How the tensor cores get their samples. tensor_forward.cu has a kernel for each.
enum class ForwardMainloop : uint8_t { lockstep, specialised, in_registers };

struct ForwardPlan {
  const char* name;  // For FATOPS_LOG.
  ForwardKernel kernel;
  Math math;
  int span;  // Chunks. K takes so many under each tap in turn, and then moves on to the next.
  int tile_n;
  int tiles_n;  // Of one group.
  int64_t tiles;
  int round;  // For cuBLAS, the output pixels whose columns are in memory at once.
  // The rest is for the tensor cores.
  ForwardMainloop mainloop;
  int sample_chunks;  // Of a span, that lie in one offset group.
  int steps;
  int slots;     // The table's room, in samples for each row.
  bool streams;  // Whether the table is refilled along K. Otherwise it holds each tap once.
  int shared_bytes;
  int split_tiles;  // The last ones, which do not fill the GPU, are each cut into `slices` along K.
  int slices;
};

// `has_cublas` is called only if its answer matters.
ForwardPlan plan_forward(const Problem& problem, bool allows_tf32, const Gpu& gpu, bool (*has_cublas)(),
                         Refusals& refusals);

// The order in which the backward pass visits the samples.
enum class Order : uint8_t {
  as_given,
  sorted,   // By cell, so that neighbours add to the input's gradient together.
  by_cell,  // The same with one owner for each cell, which is bit-repeatable.
};

struct BackwardPlan {
  const char* name;
  bool uses_cublas;
  Order order;
  int round;       // Output pixels whose columns are in memory at once.
  int lanes;       // That share a sample's channels.
  int run;         // Samples that they take in a row.
  int slices = 1;  // Of the pixels, for the weight's gradient.
  bool transposes_weight;
};

BackwardPlan plan_backward(const Problem& problem, bool deterministic, bool allows_tf32, const Gpu& gpu,
                           bool (*has_cublas)(), Refusals& refusals);

}  // namespace fatops::detail::deformable
