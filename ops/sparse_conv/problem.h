// Checked sparse convolutions with operands of one dtype.
// An index that lies outside its array counts as absent, so a damaged map cannot reach outside the operands.
#pragma once

#include "core/call.h"
#include "fatops/sparse_conv.h"

namespace fatops::detail::convolution {

// A chunk is the widest access of a thread.
constexpr int kChunkBytes = 16;

// A row-major matrix, which may be a range of the columns of a wider one.
struct Matrix {
  void* data = nullptr;
  int pitch = 0;      // Elements from one row to the next; under 2^31 bytes.
  int alignment = 0;  // Every row starts and ends at a multiple of so many bytes, up to a chunk.

  FATOPS_INLINE explicit operator bool() const { return data != nullptr; }
  FATOPS_INLINE bool is_in_chunks() const { return alignment == kChunkBytes; }

  template <typename T>
  FATOPS_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * pitch;
  }
};

// d = activation(sum + residual + bias)
struct GemmEpilogue {
  AnyFloats bias;
  Matrix residual;
  Activation activation = Activation::linear;
  double negative_slope = 0;

  FATOPS_INLINE bool is_empty() const { return !bias && !residual && activation == Activation::linear; }

  // `Value` is `Real` or a vector of it. NaN passes through. ReLU is no slope of 0, which would turn -inf into NaN.
  template <typename Real, typename Value>
  FATOPS_INLINE Value activate(Value value) const {
    if (activation == Activation::linear) return value;
    if (activation == Activation::relu) return value < 0 ? Value{} : value;
    return value < 0 ? value * static_cast<Real>(negative_slope) : value;
  }

  // One element at a time, for cold paths.
  template <typename T>
  FATOPS_INLINE T apply(Accumulator<T> sum, int64_t row, int column) const {
    if (residual) sum += widen(residual.row<T>(row)[column]);
    if (bias) sum += bias.load<Accumulator<T>>(column);
    return narrow<T>(activate<Accumulator<T>>(sum));
  }
};

// An implicit GEMM:  d[r] = epilogue(sum over offsets j of a[neighbors[r, j]] @ b[j]).  M counts the rows of the
// result, N its channels, and the GEMM's K runs over `volume` offsets of `k` channels each. With the reverse table and
// transposed weights this is also the features' gradient, and with no table it is a dense product.
struct GatherProblem {
  int m;
  int n;
  int k;
  int volume;
  int a_rows;
  Matrix a;
  const void* b;             // Each kernel says in what form.
  const int32_t* neighbors;  // Null if each row's only neighbour is the row of the same number.
  const int32_t* order;      // Null if `neighbors` is.
  bool mirrored;
  GemmEpilogue epilogue;
  Matrix d;  // Absent if not wanted.

  // The row at a position of the sorted order, or -1.
  FATOPS_INLINE int sorted_row(int64_t position) const {
    if (position >= m) return -1;
    const int32_t row = order != nullptr ? order[position] : static_cast<int32_t>(position);
    return static_cast<unsigned>(row) < static_cast<unsigned>(m) ? row : -1;
  }

  FATOPS_INLINE int neighbor(int row, int offset) const {
    if (row < 0 || neighbors == nullptr) return row;
    const int32_t index = neighbors[int64_t{row} * volume + (mirrored ? volume - 1 - offset : offset)];
    return static_cast<unsigned>(index) < static_cast<unsigned>(a_rows) ? index : -1;
  }
};

// grad_weight[j] = sum over pairs (i, o) of offset j of transpose(features[i]) @ grad[o]; grad_bias sums grad's rows.
// As a GEMM, M counts the input channels, N the output channels, and K the pairs. The operands are contiguous.
struct WeightProblem {
  DType dtype;
  int feature_rows;
  int grad_rows;
  int volume;
  int in_channels;
  int out_channels;
  const void* features;
  const void* grad;
  const int32_t* inputs;
  const int32_t* outputs;
  const int32_t* counts;
  int capacity;
  AnyFloats grad_weight;
  AnyFloats grad_bias;

  FATOPS_INLINE int count(int offset) const { return lesser(greater(counts[offset], 0), capacity); }
};

struct Problem {
  DType dtype;
  GatherProblem gather;
  WeightProblem weight;
  View b;  // As given, [volume, k, n]. Each GPU kernel sets `gather.b` to the form that it reads.
  int expected_m = 0;
  int32_t* schedule = nullptr;  // `SparseConvSchedule::tiles`.
  bool follows_layer = false;   // These two are as in `Layer`.
  int64_t max_partial_bytes = INT64_MAX;
};

// The CPU kernels take operands in the accumulator type.
template <Isa>
void convolve_cpu(const Problem& problem, Call& call);
void convolve_cuda(const Problem& problem, Call& call);

// Reads only the table of `problem`.
void schedule_cuda(const GatherProblem& problem, int32_t* words, Call& call);

}  // namespace fatops::detail::convolution
