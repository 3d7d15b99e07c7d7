// Any factors, taps and dtype. A block has a square of outputs, and goes through the samples behind it chunk by chunk.
// It has only the terms of the formula, so it also redoes what the fast kernels leave not finite.
#include "filtered_lrelu/kernels.cuh"

namespace fatops::detail::filtered {
namespace {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunkRows = 2 * kWarps;

// The samples that a block computes along an axis. They begin at a whole byte of pieces, and leave no gap to the next
// block's.
struct Span {
  int begin;
  int end;

  __device__ Span(const Axis& down, int first_output) {
    const int64_t origin = int64_t{first_output} * down.down - down.pad;
    const int64_t extent = round_up((kSide - 1) * down.down + greater(down.taps, down.down), 4);
    begin = static_cast<int>(lesser<int64_t>(greater<int64_t>(origin, 0), down.in)) / 4 * 4;
    end = static_cast<int>(lesser<int64_t>(greater<int64_t>(origin + extent, 0), down.in));
  }
};

template <typename Real>
__device__ Real upsample(const Stage& up, int64_t plane_offset, Real scale, Real bias, int row, int column) {
  const Reach rows(up.y, row), columns(up.x, column);
  Real sum = 0;
  // NaN stays NaN. Stopping at it keeps a training step that has overflowed throughout from being redone in full.
#pragma unroll 1
  for (int i = 0; i < rows.count && !isnan(sum); ++i) {
    const int64_t start = plane_offset + up.input.offset(0, 0, rows.first + i, columns.first);
#pragma unroll 1
    for (int j = 0; j < columns.count; ++j) {
      sum += (up.input.elements.load<Real>(start + j * up.input.column_stride) * scale + bias) *
             up.tap<Real>(rows.tap + i * up.y.up, columns.tap + j * up.x.up);
    }
  }
  return sum * static_cast<Real>(up.gain);
}

// The pieces of one plane. `write` is for a whole warp, which has 32 samples of a row from the start of a byte on.
// Where blocks overlap, they write the same bits.
template <PieceLayout Layout>
class Pieces;

template <>
class Pieces<PieceLayout::rows> {
 public:
  __device__ Pieces(const Problem& problem, int64_t plane)
      : bytes_(problem.pieces + plane * problem.piece_bytes), pitch_(problem.piece_pitch()) {}

  __device__ uint32_t read(int row, int column) const { return byte_of(row, column) >> column % 4 * 2; }

  __device__ void write(int row, int column, bool inside, uint32_t piece) const {
    uint32_t bits = piece << column % 4 * 2;
    bits |= __shfl_xor_sync(kWholeWarp, bits, 1);
    bits |= __shfl_xor_sync(kWholeWarp, bits, 2);
    if (inside && column % 4 == 0) byte_of(row, column) = static_cast<uint8_t>(bits);
  }

 private:
  __device__ uint8_t& byte_of(int row, int column) const { return bytes_[int64_t{row} * pitch_ + column / 4]; }

  uint8_t* bytes_;
  int pitch_;
};

template <>
class Pieces<PieceLayout::fragments> {
 public:
  __device__ Pieces(const Problem& problem, int64_t plane)
      : words_(reinterpret_cast<uint32_t*>(problem.pieces + plane * problem.piece_bytes)),
        tiles_across_(ceil_div(problem.up.x.out, kTileColumns)) {}

  __device__ uint32_t read(int row, int column) const {
    const uint32_t bits = *word_of(row, column) >> sign_bit(row, column);
    return (bits & 1) * kNegative | (bits >> kToClampBit & 1) * kClamped;
  }

  // A word also holds samples of other warps and blocks.
  __device__ void write(int row, int column, bool inside, uint32_t piece) const {
    if (!inside) return;
    const auto bits_of = [&](uint32_t of) {
      return (((of & kNegative) != 0 ? 1U : 0U) | ((of & kClamped) != 0 ? 1U << kToClampBit : 0U))
             << sign_bit(row, column);
    };
    if (piece != 0) atomicOr(word_of(row, column), bits_of(piece));
    if (piece != (kNegative | kClamped)) atomicAnd(word_of(row, column), ~bits_of(~piece));
  }

 private:
  static constexpr int kToClampBit = 16;

  __device__ uint32_t* word_of(int row, int column) const {
    const int64_t tile = int64_t{row / kTileRows} * tiles_across_ + column / kTileColumns;
    return words_ + (tile * kWarpSize + row % 8 * 4 + column % 8 / 2);
  }

  static __device__ int sign_bit(int row, int column) {
    const int pair = column % kTileColumns / 8 * 2 + row % kTileRows / 8;
    return column % 2 * 8 + pair;
  }

  uint32_t* words_;
  int tiles_across_;
};

FATOPS_INLINE int64_t squares_of_a_plane(const Stage& down) {
  return int64_t{ceil_div(down.x.out, kSide)} * ceil_div(down.y.out, kSide);
}

// A block's square, and one thread's output in it. `Index` can count the squares of all planes.
template <typename Index>
struct Square {
  Index plane, image, channel;
  int top, left, row, column;
  bool has_output;

  __device__ Square(const Stage& down, Index index) {
    const auto across = static_cast<Index>(ceil_div(down.x.out, kSide));
    const auto per_plane = static_cast<Index>(squares_of_a_plane(down));
    plane = index / per_plane;
    image = plane / static_cast<Index>(down.channels);
    channel = plane - image * static_cast<Index>(down.channels);
    top = static_cast<int>(index % per_plane / across) * kSide;
    left = static_cast<int>(index % per_plane % across) * kSide;
    row = top + block_thread() / kSide;
    column = left + block_thread() % kSide;
    has_output = row < down.y.out && column < down.x.out;
  }

  __device__ int64_t offset_in(const Planes& output) const { return output.offset(image, channel, row, column); }
};

// For the whole block. Returns the thread's output, or 0 unless it is `wanted`.
template <typename Real, PieceLayout Layout, typename Index>
__device__ __forceinline__ Real filter_square(const Problem& problem, const Square<Index>& square, bool wanted) {
  __shared__ Real chunk[kChunkRows][kWarpSize];
  const Stage& down = problem.down;
  const Reach rows(down.y, wanted ? square.row : 0), columns(down.x, wanted ? square.column : 0);
  const Span span_y(down.y, square.top), span_x(down.x, square.left);
  const int64_t input = problem.up.input.offset(square.image, square.channel, 0, 0);
  const auto bias = problem.bias_of<Real>(square.channel);
  const auto scale = Problem::scale_of<Real>(problem.input_scales, square.plane);
  const Pieces<Layout> pieces(problem, square.plane);

  Real sum = 0;
  for (int y0 = span_y.begin; y0 < span_y.end; y0 += kChunkRows) {
    for (int x0 = span_x.begin; x0 < span_x.end; x0 += kWarpSize) {
#pragma unroll 1
      for (int y = y0 + block_thread() / kWarpSize; y < y0 + kChunkRows; y += kWarps) {
        const int x = x0 + warp_lane();
        const bool inside = y < span_y.end && x < span_x.end;
        Real sample = inside ? upsample(problem.up, input, scale, bias, y, x) : 0;
        if (problem.mode != Mode::replay) {
          const uint32_t piece = problem.rectifier<Real>().activate(sample);
          if (problem.mode == Mode::record) pieces.write(y, x, inside, piece);
        } else if (inside) {
          problem.rectifier<Real>().replay(sample, pieces.read(y, x));
        }
        chunk[y - y0][x - x0] = sample;
      }
      __syncthreads();
      const int y_end = wanted ? lesser(rows.first + rows.count, y0 + kChunkRows) : 0;
      const int x_end = lesser(columns.first + columns.count, x0 + kWarpSize);
#pragma unroll 1
      for (int y = greater(rows.first, y0); y < y_end && !isnan(sum); ++y) {
#pragma unroll 1
        for (int x = greater(columns.first, x0); x < x_end; ++x) {
          sum += chunk[y - y0][x - x0] * down.tap<Real>(rows.tap + y - rows.first, columns.tap + x - columns.first);
        }
      }
      __syncthreads();
    }
  }
  return sum * static_cast<Real>(down.gain) * Problem::scale_of<Real>(problem.output_scales, square.plane);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads) general_kernel(const Problem problem, const PartialSums partial) {
  const Planes& output = problem.down.output;
  const Square<uint32_t> square(problem.down, blockIdx.x);
  const Real result = filter_square<Real, PieceLayout::rows>(problem, square, square.has_output);
  if (square.has_output) output.elements.store(square.offset_in(output), result);
  partial.add_warp(global_thread() / kWarpSize, result);
}

// Outputs that are finite keep their bits. Every sample that a fast kernel got wrong lies behind one that is not.
// Before sm_90 it would spill with the registers of four blocks.
template <PieceLayout Layout>
__global__ void __launch_bounds__(kThreads, FATOPS_ARCH < 90 ? 2 : kRedoBlocksPerSm)
    redo_kernel(const Problem problem, const int* saw_non_finite, uint64_t squares) {
  pdl_launch_dependents();
  pdl_wait();
  if (__ldcg(saw_non_finite) == 0) return;
  const Planes& output = problem.down.output;
  for (uint64_t index = blockIdx.x; index < squares; index += gridDim.x) {
    const Square<uint64_t> square(problem.down, index);
    const bool wanted = square.has_output && !isfinite(output.elements.load<float>(square.offset_in(output)));
    if (__syncthreads_or(wanted ? 1 : 0) == 0) continue;
    const auto result = filter_square<float, Layout>(problem, square, wanted);
    if (wanted) output.elements.store(square.offset_in(output), result);
  }
}

}  // namespace

void filter_in_general(const Problem& problem, Call& call) {
  const int64_t squares = squares_of_a_plane(problem.down);
  const PartialSums partial(problem, squares * kWarps, call);
  if (!call.start("general")) return;
  clear_spare_pieces(problem, call);
  fill_bytes(call, problem.down.output.elements.data, 0, problem.output_bytes_to_clear());
  with_accumulator_type(problem.up.dtype, [&](auto type) {
    launch(call, general_kernel<typename decltype(type)::Type>, {problem.planes() * squares, kThreads}, problem,
           partial);
  });
  partial.finish(problem, false, call);
}

void redo_non_finite(const Problem& problem, PieceLayout layout, const int* saw_non_finite, const Call& call) {
  const int64_t squares = problem.planes() * squares_of_a_plane(problem.down);
  const Grid grid{lesser(squares, int64_t{kRedoBlocksPerSm} * call.gpu().multiprocessors), kThreads};
  launch(call, layout == PieceLayout::rows ? redo_kernel<PieceLayout::rows> : redo_kernel<PieceLayout::fragments>,
         grid.with_pdl(), problem, saw_non_finite, squares);
}

}  // namespace fatops::detail::filtered
