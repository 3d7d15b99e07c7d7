// The epilogue of the tensor-core gather, which goes from the accumulators straight to global memory.
#pragma once

#include "sparse_conv/non_finite.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {

// The column of the result that line `line` of B holds. A lane has only two columns of each fragment, so the loader
// permutes B's columns until a lane's pairs in neighbouring fragments make up one chunk. For 16-bit elements:
//
//     fragment             0     1     2     3
//     lanes with t = 0    0  1  2  3  4  5  6  7
//                t = 1    8  9 10 11 12 13 14 15     and so on, to column 31
template <typename T>
__device__ __forceinline__ int column_of_line(int line) {
  constexpr int kGroup = 4 * kPerVector<T>;
  const int fragment = line % kGroup / 8, t = line % 8 / 2;
  return line / kGroup * kGroup + t * kPerVector<T> + fragment * 2 + line % 2;
}

// The first `count` elements of a chunk, at an address that need not be aligned.
template <typename T>
__device__ __noinline__ Pack<T, kPerVector<T>> load_ragged(const T* from, int count) {
  T elements[kPerVector<T>];
#pragma unroll
  for (int index = 0; index < kPerVector<T>; ++index) elements[index] = index < count ? from[index] : T{};
  return bit_cast<Pack<T, kPerVector<T>>>(elements);
}

// The same for a store, in the widest words that `alignment` allows. A narrow layer can spend most of its time here.
template <typename T>
__device__ __noinline__ void store_ragged(T* to, Pack<T, kPerVector<T>> chunk, int count, int alignment) {
  const auto store_as = [&](auto word) {
    decltype(word) words[kChunkBytes / sizeof(word)];
    memcpy(words, &chunk, sizeof(chunk));
#pragma unroll
    for (int index = 0; index < kChunkBytes / int{sizeof(word)}; ++index) {
      if (index * int{sizeof(word) / sizeof(T)} < count) reinterpret_cast<decltype(word)*>(to)[index] = words[index];
    }
  };
  alignment == 8 ? store_as(uint2{}) : alignment == 4 ? store_as(uint32_t{}) : store_as(T{});
}

// Starts `columns` of a row of the residual on their way from memory.
template <typename T>
__device__ __forceinline__ void prefetch_residual(const GatherProblem& problem, int row, int first_column,
                                                  int columns) {
  if (!problem.epilogue.residual || row < 0) return;
  FATOPS_KEEP_LOOP
  for (int column = first_column; column < min(first_column + columns, problem.n);
       column += kLineBytes / int{sizeof(T)})
    ptx::prefetch_to_l2(problem.epilogue.residual.row<const T>(row) + column);
}

template <typename Mma>
class TensorEpilogue {
  using T = typename Mma::T;
  static constexpr int kPerChunk = kPerVector<T>;
  using Chunk = Pack<T, kPerChunk>;
  using Accumulators = decltype(Mma::accumulators);

 public:
  // `rows` has the result's row, or -1, for each of the accumulators'. `bias` starts at `first_column`.
  __device__ TensorEpilogue(const GatherProblem& problem, const int* rows, const float* bias, int first_column)
      : problem_(problem), rows_(rows), bias_(bias), first_column_(first_column) {}

  __device__ __forceinline__ void run(Accumulators& accumulators) const {
    NonFinite<sizeof(Accumulators) / sizeof(float)> non_finite(accumulators);
    if (problem_.epilogue.residual.is_in_chunks()) {
      // Not a constant load: the layer that writes the residual may still have been running when this one began.
      add_residual(accumulators,
                   [](const T* from, int /*count*/) { return Chunk{__ldcg(reinterpret_cast<const uint4*>(from))}; });
    } else if (problem_.epilogue.residual) {
      add_residual(accumulators, [](const T* from, int count) { return load_ragged(from, count); });
    }
    if (problem_.epilogue.bias) {
      for_each_chunk([&](int /*row*/, int column, int first) {
        float values[kPerChunk];
        widen_pack(Pack<float, kPerChunk>::load(bias_ + column), values);
#pragma unroll
        for (int index = 0; index < kPerChunk; ++index) element(accumulators, first, index) += values[index];
      });
    }
    if (problem_.epilogue.activation != Activation::linear) {
#pragma unroll
      for (float& sum : accumulators) sum = problem_.epilogue.template activate<float>(sum);
    }
    // Apart, so that the usual stores are a short run of code with no branch.
    if (problem_.d.is_in_chunks()) {
      store(accumulators, [](T* to, Chunk chunk, int /*count*/) { chunk.store(to); });
    } else {
      store(accumulators, [&](T* to, Chunk chunk, int count) { store_ragged(to, chunk, count, problem_.d.alignment); });
    }
    non_finite.for_each([&](int index) {
      const int fragment = index / 4;
      const int place = Mma::first_row() + fragment / Mma::kFragmentsN * 16 + index / 2 % 2 * 8 + warp_lane() / 4;
      const int line = Mma::first_column() + fragment % Mma::kFragmentsN * 8 + warp_lane() % 4 * 2 + index % 2;
      redo_element<T, true>(problem_, rows_[place], first_column_ + column_of_line<T>(line));
    });
  }

 private:
  // Element `index` of the chunk whose first accumulator is `first`: each fragment holds two.
  static __device__ __forceinline__ float& element(Accumulators& accumulators, int first, int index) {
    return accumulators[first + index / 2 * 4 + index % 2];
  }

  // Calls `body(row or -1, column in the tile, first accumulator)` for each chunk that this thread holds.
  template <typename Body>
  __device__ __forceinline__ void for_each_chunk(const Body& body) const {
#pragma unroll
    for (int half = 0; half < 2 * Mma::kFragmentsM; ++half) {
      const int row = rows_[Mma::first_row() + 8 * half + warp_lane() / 4];
#pragma unroll
      for (int j = 0; j < Mma::kFragmentsN; j += kPerChunk / 2) {
        body(row, Mma::first_column() + 8 * j + warp_lane() % 4 * kPerChunk,
             (half / 2 * Mma::kFragmentsN + j) * 4 + half % 2 * 2);
      }
    }
  }

  template <typename Value>
  __device__ __forceinline__ Value* address(const Matrix& matrix, int row, int column) const {
    return row_at(static_cast<Value*>(matrix.data) + first_column_ + column, row, matrix.pitch * int{sizeof(T)});
  }

  __device__ __forceinline__ int columns_from(int column) const { return problem_.n - first_column_ - column; }

  // A pass of its own, with no store between the loads, so that they are in flight together.
  template <typename Load>
  __device__ __forceinline__ void add_residual(Accumulators& accumulators, const Load& load) const {
    for_each_chunk([&](int row, int column, int first) {
      Chunk chunk{};
      if (row >= 0 && columns_from(column) > 0)
        chunk = load(address<const T>(problem_.epilogue.residual, row, column), columns_from(column));
      float values[kPerChunk];
      widen_pack(chunk, values);
#pragma unroll
      for (int index = 0; index < kPerChunk; ++index) element(accumulators, first, index) += values[index];
    });
  }

  template <typename Store>
  __device__ __forceinline__ void store(Accumulators& accumulators, const Store& store_chunk) const {
    for_each_chunk([&](int row, int column, int first) {
      float values[kPerChunk];
#pragma unroll
      for (int index = 0; index < kPerChunk; ++index) values[index] = element(accumulators, first, index);
      const Chunk chunk = narrow_pack<T>(values);
      T* to = address<T>(problem_.d, row, 0) + column;
      if (row >= 0 && columns_from(column) > 0) store_chunk(to, chunk, columns_from(column));
    });
  }

  const GatherProblem& problem_;
  const int* rows_;
  const float* bias_;
  int first_column_;
};

}  // namespace fatops::detail::convolution
