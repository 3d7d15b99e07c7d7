// A block's kPortableTileM x N tile of a GEMM, for every image and dtype: with `wmma` where those have tensor cores,
// and otherwise with plain multiply-adds (SIMT).
//
// A stage holds A as [M][K], or as [K][M] if `TransposesA`, and B as [K][N]. The kernels around it only say where each
// row of a stage comes from.
#pragma once

#include "core/cuda/packs.cuh"
#include "sparse_conv/plan.h"

#if FATOPS_ARCH >= 70
#include <mma.h>
#endif

namespace fatops::detail::convolution {

constexpr int kPortableThreads = 128;
constexpr int kAsyncCopyArch = 80;

// Accumulators reach the epilogue in quads of consecutive columns. A thread has N / 8 of them.
constexpr int kQuad = 4;

// 64 bytes of a gathered row per step.
template <typename T>
constexpr int kTileK = 4 * kPerVector<T>;

// For contiguous rows from an aligned address.
template <typename T>
__device__ __forceinline__ Matrix dense_matrix(const void* data, int width) {
  return {const_cast<void*>(data), width, width % kPerVector<T> == 0 ? kChunkBytes : int{sizeof(T)}};
}

// Each row is padded by one chunk, so that a column's elements fall in different banks.
template <typename T, int Rows, int Columns>
struct alignas(32) SharedTile {
  static constexpr int kPitch = Columns + kPerVector<T>;
  static constexpr int kChunksPerRow = Columns / kPerVector<T>;
  T elements[Rows][kPitch];

  // Fills row r from row `row_of(r)` of `matrix`, from `first_column` on. A negative row, and whatever lies beyond
  // `width`, becomes 0. The copies may still be in flight on return.
  template <typename RowOf>
  __device__ __forceinline__ void load(const Matrix& matrix, int width, int first_column, const RowOf& row_of) {
#pragma unroll
    for (int first = 0; first < Rows * kChunksPerRow; first += kPortableThreads) {
      const int chunk = first + block_thread();
      if (Rows * kChunksPerRow % kPortableThreads != 0 && chunk >= Rows * kChunksPerRow) break;
      const int column = chunk % kChunksPerRow * kPerVector<T>;
      const int row = row_of(chunk / kChunksPerRow);
      const int available = row < 0 ? 0 : width - first_column - column;
      const T* from = available > 0 ? matrix.row<const T>(row) + first_column + column : matrix.row<const T>(0);
      T* to = &elements[chunk / kChunksPerRow][column];
      matrix.is_in_chunks() ? copy_chunk(to, from, available > 0) : copy_ragged(to, from, available);
    }
  }

 private:
  static __device__ __forceinline__ void copy_chunk(T* to, const T* from, bool present) {
#if FATOPS_ARCH >= 80
    ptx::copy_async(to, from, present ? kChunkBytes : 0);
#else
    using Chunk = Pack<T, kPerVector<T>>;
    (present ? Chunk::load_constant(from) : Chunk{}).store(to);
#endif
  }

  static __device__ __noinline__ void copy_ragged(T* to, const T* from, int available) {
    T values[kPerVector<T>];
#pragma unroll
    for (int index = 0; index < kPerVector<T>; ++index) values[index] = index < available ? from[index] : T{};
    bit_cast<Pack<T, kPerVector<T>>>(values).store(to);
  }
};

template <typename T, int N, bool TransposesA>
struct PortableStage {
  std::conditional_t<TransposesA, SharedTile<T, kTileK<T>, kPortableTileM>, SharedTile<T, kPortableTileM, kTileK<T>>> a;
  SharedTile<T, kTileK<T>, N> b;
};

// Threads lie 16 along M by 8 along N. Each sums 4 rows by every eighth quad.
template <typename T, int N, bool TransposesA>
class SimtMma {
  using Real = Accumulator<T>;
  static constexpr int kRows = 4;
  static constexpr int kQuadsPerRow = N / (8 * kQuad);

 public:
  static __device__ __forceinline__ int row_of(int quad) { return row(quad / kQuadsPerRow); }
  static __device__ __forceinline__ int column_of(int quad) {
    return (quad % kQuadsPerRow * 8 + block_thread() % 8) * kQuad;
  }

  __device__ __forceinline__ void add(const PortableStage<T, N, TransposesA>& stage) {
#pragma unroll 1
    for (int first = 0; first < kTileK<T>; first += 4) {
      Real a[4][4];  // [row][k], or [k][row] if transposed.
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const T* from = TransposesA ? &stage.a.elements[first + index][row(0)] : &stage.a.elements[row(index)][first];
        widen_pack(Pack<T, 4>::load(from), a[index]);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int quad = 0; quad < kQuadsPerRow; ++quad) {
          Real b[kQuad];
          widen_pack(Pack<T, kQuad>::load(&stage.b.elements[first + k][column_of(quad)]), b);
#pragma unroll
          for (int index = 0; index < kRows * kQuad; ++index) {
            const int r = index / kQuad;
            accumulators_[r][quad][index % kQuad] += (TransposesA ? a[k][r] : a[r][k]) * b[index % kQuad];
          }
        }
      }
    }
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_quad(void* /*scratch*/, const Body& body) {
#pragma unroll
    for (int quad = 0; quad < kRows * kQuadsPerRow; ++quad)
      body(quad, accumulators_[quad / kQuadsPerRow][quad % kQuadsPerRow]);
  }

 private:
  static __device__ __forceinline__ int row(int index) {
    return TransposesA ? block_thread() / 8 * kRows + index : block_thread() / 8 + index * (kPortableTileM / kRows);
  }

  Real accumulators_[kRows][kQuadsPerRow][kQuad] = {};
};

// Four warps, two by two, each with 32 x N / 2 of the tile in 16 x 16 fragments.
template <typename T, int N, bool TransposesA>
class WmmaMma;

#if FATOPS_ARCH >= 70
template <typename T, int N, bool TransposesA>
class WmmaMma {
  using Native = std::conditional_t<std::is_same_v<T, Half>, __half, __nv_bfloat16>;
  template <typename Use, typename Element, typename Layout = void>
  using Fragment = nvcuda::wmma::fragment<Use, 16, 16, 16, Element, Layout>;
  using LayoutA = std::conditional_t<TransposesA, nvcuda::wmma::col_major, nvcuda::wmma::row_major>;
  static constexpr int kFragmentsM = kPortableTileM / 32;
  static constexpr int kFragmentsN = N / 32;
  // A patch is one row of a warp's fragments. Its quads are dealt to the lanes in row-major order.
  static constexpr int kPatchPitch = N / 2 + 4;
  static constexpr int kQuadsPerRow = N / 2 / kQuad;
  static constexpr int kQuadsPerLane = 16 * kQuadsPerRow / kWarpSize;

 public:
  __device__ WmmaMma() {
#pragma unroll
    for (int index = 0; index < kFragmentsM * kFragmentsN; ++index)
      nvcuda::wmma::fill_fragment(accumulators_[index / kFragmentsN][index % kFragmentsN], 0);
  }

  static __device__ __forceinline__ int row_of(int quad) {
    return first_row(quad / kQuadsPerLane) + in_patch(quad) / kQuadsPerRow;
  }
  static __device__ __forceinline__ int column_of(int quad) {
    return first_column() + in_patch(quad) % kQuadsPerRow * kQuad;
  }

  __device__ __forceinline__ void add(const PortableStage<T, N, TransposesA>& stage) {
#pragma unroll
    for (int k = 0; k < kTileK<T>; k += 16) {
      Fragment<nvcuda::wmma::matrix_a, Native, LayoutA> a[kFragmentsM];
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i) {
        const T* from = TransposesA ? &stage.a.elements[k][first_row(i)] : &stage.a.elements[first_row(i)][k];
        nvcuda::wmma::load_matrix_sync(a[i], reinterpret_cast<const Native*>(from), decltype(stage.a)::kPitch);
      }
#pragma unroll
      for (int j = 0; j < kFragmentsN; ++j) {
        Fragment<nvcuda::wmma::matrix_b, Native, nvcuda::wmma::row_major> b;
        const T* from = &stage.b.elements[k][first_column() + 16 * j];
        nvcuda::wmma::load_matrix_sync(b, reinterpret_cast<const Native*>(from), decltype(stage.b)::kPitch);
#pragma unroll
        for (int i = 0; i < kFragmentsM; ++i) nvcuda::wmma::mma_sync(accumulators_[i][j], a[i], b, accumulators_[i][j]);
      }
    }
  }

  // A fragment's layout is opaque, so each warp passes a patch at a time through `scratch`, the stages' memory.
  template <typename Body>
  __device__ __forceinline__ void for_each_quad(void* scratch, const Body& body) {
    auto& patch = static_cast<float (*)[16][kPatchPitch]>(scratch)[block_warp()];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i) {
#pragma unroll
      for (int j = 0; j < kFragmentsN; ++j)
        nvcuda::wmma::store_matrix_sync(&patch[0][16 * j], accumulators_[i][j], kPatchPitch,
                                        nvcuda::wmma::mem_row_major);
      __syncwarp();
#pragma unroll 2
      for (int quad = i * kQuadsPerLane; quad < (i + 1) * kQuadsPerLane; ++quad) {
        const float* from = &patch[in_patch(quad) / kQuadsPerRow][in_patch(quad) % kQuadsPerRow * kQuad];
        float values[kQuad];
        widen_pack(Pack<float, kQuad>::load(from), values);
        body(quad, values);
      }
      __syncwarp();
    }
  }

 private:
  static __device__ __forceinline__ int first_row(int i) { return block_warp() / 2 * 32 + 16 * i; }
  static __device__ __forceinline__ int first_column() { return block_warp() % 2 * (N / 2); }
  static __device__ __forceinline__ int in_patch(int quad) { return quad % kQuadsPerLane * kWarpSize + warp_lane(); }

  Fragment<nvcuda::wmma::accumulator, float> accumulators_[kFragmentsM][kFragmentsN];
};
#endif

template <typename T, int N, bool TransposesA>
using PortableMma =
    std::conditional_t<sizeof(T) == 2 && has_wmma(std::is_same_v<T, Half> ? DType::f16 : DType::bf16, FATOPS_ARCH),
                       WmmaMma<T, N, TransposesA>, SimtMma<T, N, TransposesA>>;

// The accumulators with their mainloop. Its stages fit the 48 KB of static shared memory that every image has.
// `for_each_quad(stages, body)` then calls `body(quad, values)`, and `row_of` and `column_of` place a quad in the tile.
template <typename T, int N, bool TransposesA>
class PortableGemm : public PortableMma<T, N, TransposesA> {
 public:
  static constexpr int kStages = FATOPS_ARCH >= kAsyncCopyArch && N < 128 ? 3 : 2;
  using Stages = PortableStage<T, N, TransposesA>[kStages];

  // Adds `steps` stages. `load(stage)` is called once for each, in order, ahead of its use.
  template <typename Load>
  __device__ __forceinline__ void mainloop(Stages& stages, int steps, Load&& load) {
    int loading = 0;
    int ready = 0;
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) {
        if constexpr (FATOPS_ARCH >= kAsyncCopyArch) ptx::wait_for_copies<kStages - 2>();
        __syncthreads();
      }
      if (step + kStages - 1 < steps) load(stages[loading]);
      if constexpr (FATOPS_ARCH >= kAsyncCopyArch) ptx::commit_copies();
      loading = loading + 1 == kStages ? 0 : loading + 1;
      if (step < 0) continue;
      this->add(stages[ready]);
      ready = ready + 1 == kStages ? 0 : ready + 1;
    }
  }
};

// Stores a quad into a row `width` wide, as far as it lies inside. `is_aligned` says that the row is whole, aligned
// quads.
template <typename T>
__device__ __forceinline__ void store_quad(T* row, int width, int column, bool is_aligned,
                                           const Accumulator<T> (&values)[kQuad]) {
  if (is_aligned) {
    if (column < width) store_narrowed(row + column, values);
    return;
  }
#pragma unroll
  for (int index = 0; index < kQuad; ++index) {
    if (column + index < width) row[column + index] = narrow<T>(values[index]);
  }
}

// Calls `body(Tag<T>{}, tile_n as a constant)` for a tile that a plan has chosen.
template <typename Body>
void with_portable_tile(DType dtype, int tile_n, Body&& body) {
  with_float_type(dtype, [&](auto type) {
    constexpr size_t kSize = sizeof(typename decltype(type)::Type);
    if constexpr (kSize == 2) {
      if (tile_n == 128) return body(type, std::integral_constant<int, 128>{});
    }
    if constexpr (kSize <= 4) {
      if (tile_n == 64) return body(type, std::integral_constant<int, 64>{});
    }
    body(type, std::integral_constant<int, 32>{});
  });
}

}  // namespace fatops::detail::convolution
