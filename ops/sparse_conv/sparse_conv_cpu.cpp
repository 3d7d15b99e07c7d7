// One register-blocked product serves both the gather and the weight's gradient. Its B operand is packed in
// panels two vectors wide, and its A operand is read through a pointer per row, so gathered rows need no copy.
#include "core/simd.h"
#include "core/threads.h"
#include "sparse_conv/problem.h"

namespace fatops::detail::convolution {
namespace {

// Twelve sums, two panel vectors and a broadcast fit AVX2's sixteen registers.
constexpr int kRows = 6;
template <typename Real>
constexpr int64_t kPanel = 2 * kLanes<Real>;

constexpr int kPairBatch = 64;
constexpr int kShortestSlice = 4096;
// Long lists are cut into this many slices at most. It is not the thread count, so results do not depend on that.
constexpr int kMaxSlices = 8;

// sums[r][column : column + kPanel] += sum over d of a[r][d * a_stride] * panel[d][:]
template <typename Real, int Rows>
FATOPS_INLINE void add_product(const Real* const* a, int64_t a_stride, const Real* panel, int depth, Real* const* sums,
                               int64_t column) {
  Vector<Real> block[Rows][2];
  for (int row = 0; row < Rows; ++row) {
    block[row][0] = load(sums[row] + column);
    block[row][1] = load(sums[row] + column + kLanes<Real>);
  }
#pragma GCC unroll 4
  for (int64_t step = 0; step < depth; ++step) {
    const Vector<Real> low = load(panel + step * kPanel<Real>);
    const Vector<Real> high = load(panel + step * kPanel<Real> + kLanes<Real>);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Vector<Real> factor = splat(a[row][step * a_stride]);
      block[row][0] = multiply_add(factor, low, block[row][0]);
      block[row][1] = multiply_add(factor, high, block[row][1]);
    }
  }
  for (int row = 0; row < Rows; ++row) {
    store(sums[row] + column, block[row][0]);
    store(sums[row] + column + kLanes<Real>, block[row][1]);
  }
}

// Cuts `rows` into blocks, and calls `body(first row, rows as a constant)` on each.
template <typename Body>
FATOPS_INLINE void for_row_blocks(int rows, const Body& body) {
  int row = 0;
  // Two blocks of four hide the latency of a sum, and a block of two does not.
  for (; rows - row >= kRows && rows - row != 8; row += kRows) body(row, std::integral_constant<int, kRows>{});
  for (; rows - row >= 4; row += 4) body(row, std::integral_constant<int, 4>{});
  for (; rows - row >= 2; row += 2) body(row, std::integral_constant<int, 2>{});
  if (row < rows) body(row, std::integral_constant<int, 1>{});
}

// Rows are visited in an order that the processor cannot foresee.
template <typename Real>
FATOPS_INLINE void prefetch(const Real* row, int64_t width) {
  for (int64_t column = 0; column < width; column += 64 / sizeof(Real)) __builtin_prefetch(row + column, 0, 2);
}

// Puts one row of a matrix into its panels, padded with zeros.
template <typename Real>
void pack_row(const Real* row, int64_t columns, Real* panels, int64_t panel_depth, int64_t step) {
  for (int64_t column = 0; column < round_up(columns, kPanel<Real>); column += kLanes<Real>) {
    Real* to =
        panels + column / kPanel<Real> * kPanel<Real> * panel_depth + step * kPanel<Real> + column % kPanel<Real>;
    store(to, column < columns ? load(row + column, columns - column) : Vector<Real>{});
  }
}

// A tile is consecutive rows of the result. Its pairs are listed by offset, so no product has an absent row and the
// map's order, which serves the GPU, is not needed.
template <typename Real>
class Gather {
 public:
  Gather(const GatherProblem& problem, Call& call)
      : problem_(problem),
        width_(round_up<int64_t>(problem.n, kPanel<Real>)),
        tile_rows_(tile_rows(problem.m, width_, call.threads())),
        panels_(call.scratch<Real>(int64_t{problem.volume} * problem.k * width_)),
        padded_tiles_(call.scratch<Real>(width_ == problem.n ? 0 : width_ * tile_rows_ * call.threads())),
        lists_(call.scratch<Pair>(list_length() * call.threads())) {}

  void run(int threads) const {
    parallel_ranges(threads, int64_t{problem_.volume} * problem_.k, 1024, [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin; index < end; ++index) {
        pack_row(static_cast<const Real*>(problem_.b) + index * problem_.n, problem_.n,
                 panels_ + index / problem_.k * problem_.k * width_, problem_.k, index % problem_.k);
      }
    });
    parallel_ranges(threads, problem_.m, tile_rows_, [&](int64_t begin, int64_t end, int worker) {
      run_tile(begin, static_cast<int>(end - begin), worker);
    });
  }

 private:
  struct Pair {
    int32_t source;
    int32_t row;  // In the tile.
  };

  static constexpr int kOffsetsAtOnce = 32;
  static constexpr int kScanRows = 64;  // Their part of the table stays in the L1 cache.

  // A tile stays in the L2 cache, unless it would be too short to pay for reading the weights.
  static int tile_rows(int rows, int64_t width, int threads) {
    const auto in_cache = static_cast<int>((128 << 10) / greater<int64_t>(width * sizeof(Real), 128));
    return greater(lesser(greater(in_cache, 256), ceil_div(rows, 4 * threads)), kScanRows);
  }

  // Not a power of two, or the ends of the lists would share cache sets.
  int64_t list_pitch() const { return round_up(tile_rows_, 16) + 8; }
  int64_t list_length() const { return problem_.d ? list_pitch() * lesser(problem_.volume, kOffsetsAtOnce) : 0; }

  void run_tile(int64_t first, int count, int worker) const {
    // Sums build up in the result itself if its rows are whole panels.
    const Matrix tile = width_ == problem_.n
                            ? Matrix{problem_.d.row<Real>(first), problem_.d.pitch}
                            : Matrix{padded_tiles_ + width_ * tile_rows_ * worker, static_cast<int>(width_)};
    Pair* const lists = lists_ + list_length() * worker;
    const AnyFloats& bias = problem_.epilogue.bias;
    for (int64_t column = 0; column < width_; ++column)
      tile.row<Real>(0)[column] = bias && column < problem_.n ? bias.load<Real>(column) : 0;
    for (int row = 1; row < count; ++row) convert(tile.row<Real>(0), tile.row<Real>(row), width_);
    for (int begin = 0; begin < problem_.volume; begin += kOffsetsAtOnce) {
      const int offsets = lesser(kOffsetsAtOnce, problem_.volume - begin);
      int lengths[kOffsetsAtOnce] = {};
      if (problem_.neighbors != nullptr) {
        list_pairs(problem_.neighbors + first * problem_.volume + begin, count, offsets, lists, lengths);
      } else {
        for (int row = 0; row < count; ++row) lists[row] = {static_cast<int32_t>(first + row), row};
        lengths[0] = count;
      }
      for (int index = 0; index < offsets; ++index) {
        const int offset = problem_.mirrored ? problem_.volume - 1 - begin - index : begin + index;
        add_pairs(lists + index * list_pitch(), lengths[index], panels_ + offset * width_ * problem_.k, tile);
      }
    }
    const GemmEpilogue& epilogue = problem_.epilogue;
    if (width_ == problem_.n && !epilogue.residual && epilogue.activation == Activation::linear) return;
    for (int row = 0; row < count; ++row) finish_row(tile.row<Real>(row), first + row);
  }

  // The rest of the epilogue: `sums` began as the bias.
  void finish_row(const Real* sums, int64_t row) const {
    const GemmEpilogue epilogue = problem_.epilogue;
    Real* const to = problem_.d.row<Real>(row);
    const int64_t width = problem_.n;
    for (int64_t column = 0; column < width; column += kLanes<Real>) {
      Vector<Real> values = load(sums + column);
      if (epilogue.residual) values += load(epilogue.residual.row<const Real>(row) + column, width - column);
      store(to + column, epilogue.activate<Real>(values), width - column);
    }
  }

  // Without branches, since no processor can foresee which neighbours exist.
  void list_pairs(const int32_t* table, int rows, int offsets, Pair* lists, int* lengths) const {
    const int64_t volume = problem_.volume;
    const auto sources = static_cast<unsigned>(problem_.a_rows);
    for (int begin = 0; begin < rows; begin += kScanRows) {
      const int end = lesser(begin + kScanRows, rows);
      for (int offset = 0; offset < offsets; ++offset) {
        Pair* const list = lists + offset * list_pitch();
        int64_t length = lengths[offset];
        prefetch(table + end * volume + offset * kScanRows, kScanRows);
#pragma GCC unroll 4
        for (int row = begin; row < end; ++row) {
          const int32_t source = table[row * volume + offset];
          list[length] = {source, row};
          length += static_cast<unsigned>(source) < sources ? 1 : 0;
        }
        lengths[offset] = static_cast<int>(length);
      }
    }
  }

  void add_pairs(const Pair* pairs, int count, const Real* panels, const Matrix& tile) const {
    const int depth = problem_.k;
    const auto source = [&](int pair) { return problem_.a.row<const Real>(pairs[pair].source); };
    for (int pair = 0; pair < lesser(kRows, count); ++pair) prefetch(source(pair), depth);
    for_row_blocks(count, [&](int first, auto rows) {
      const Real* a[rows];
      Real* sums[rows];
      for (int row = 0; row < rows; ++row) {
        a[row] = source(first + row);
        sums[row] = tile.row<Real>(pairs[first + row].row);
        if (first + row + kRows < count) prefetch(source(first + row + kRows), depth);
      }
      for (int64_t column = 0; column < width_; column += kPanel<Real>) {
        add_product<Real, rows>(a, 1, panels + column * depth, depth, sums, column);
      }
    });
  }

  const GatherProblem& problem_;
  int64_t width_;
  int tile_rows_;
  Real* panels_;
  Real* padded_tiles_;
  Pair* lists_;
};

template <typename Real>
class WeightGradient {
 public:
  WeightGradient(const WeightProblem& problem, Call& call)
      : problem_(problem),
        width_(round_up<int64_t>(problem.out_channels, kPanel<Real>)),
        // Not a power of two, or the rows that a product reads down would share cache sets.
        pitch_(round_up<int64_t>(problem.in_channels, 32) + 16),
        matrix_(problem.grad_weight ? problem.in_channels * width_ : 0),
        slice_length_(greater(ceil_div(problem.capacity, kMaxSlices), kShortestSlice)),
        slices_(greater(ceil_div(problem.capacity, slice_length_), 1)),
        partials_(call.scratch<Real>(matrix_ * problem.volume * slices_)),
        batches_(call.scratch<Real>(matrix_ > 0 ? (pitch_ + width_) * kPairBatch * call.threads() : 0)) {}

  void run(int threads) const {
    parallel_tasks(threads, int64_t{problem_.volume} * slices_, [&](int64_t task, int worker) {
      sum_slice(static_cast<int>(task / slices_), static_cast<int>(task % slices_) * slice_length_,
                partials_ + task * matrix_, batches_ + (pitch_ + width_) * kPairBatch * worker);
    });
    parallel_tasks(threads, problem_.volume, [&](int64_t offset, int) {
      const int used = ceil_div(problem_.count(static_cast<int>(offset)), slice_length_);
      for (int64_t row = 0; row < problem_.in_channels; ++row) {
        for (int64_t column = 0; column < problem_.out_channels; ++column) {
          Real sum = 0;
          for (int slice = 0; slice < used; ++slice)
            sum += partials_[(offset * slices_ + slice) * matrix_ + row * width_ + column];
          problem_.grad_weight.store((offset * problem_.in_channels + row) * problem_.out_channels + column, sum);
        }
      }
    });
  }

 private:
  const Real* feature_row(int64_t row) const {
    return static_cast<const Real*>(problem_.features) + row * problem_.in_channels;
  }

  const Real* grad_row(int64_t row) const {
    return static_cast<const Real*>(problem_.grad) + row * problem_.out_channels;
  }

  void sum_slice(int offset, int begin, Real* partial, Real* features) const {
    const int end = lesser(begin + slice_length_, problem_.count(offset));
    if (begin < end) memset(partial, 0, matrix_ * sizeof(Real));
    Real* panels = features + pitch_ * kPairBatch;
    for (int first = begin; first < end; first += kPairBatch) {
      int pairs = 0;
      for (int pair = first; pair < lesser(first + kPairBatch, end); ++pair) {
        const int64_t input = problem_.inputs[int64_t{offset} * problem_.capacity + pair];
        const int64_t output = problem_.outputs[int64_t{offset} * problem_.capacity + pair];
        if (input < 0 || input >= problem_.feature_rows || output < 0 || output >= problem_.grad_rows) continue;
        convert(feature_row(input), features + pairs * pitch_, problem_.in_channels);
        pack_row(grad_row(output), problem_.out_channels, panels, kPairBatch, pairs++);
      }
      // The next batch is fetched a few rows at a time, behind the arithmetic.
      int fetched = first + kPairBatch;
      const int fetch_end = lesser(fetched + kPairBatch, end);
      const int per_block = ceil_div(kPairBatch, ceil_div(problem_.in_channels, kRows) * (width_ / kPanel<Real>));
      for (int64_t column = 0; column < width_; column += kPanel<Real>) {
        for_row_blocks(problem_.in_channels, [&](int channel, auto rows) {
          for (const int stop = lesser(fetched + per_block, fetch_end); fetched < stop; ++fetched) {
            const int64_t pair = int64_t{offset} * problem_.capacity + fetched;
            prefetch(feature_row(problem_.inputs[pair]), problem_.in_channels);
            prefetch(grad_row(problem_.outputs[pair]), problem_.out_channels);
          }
          const Real* a[rows];
          Real* sums[rows];
          for (int row = 0; row < rows; ++row) {
            a[row] = features + channel + row;
            sums[row] = partial + (channel + row) * width_;
          }
          add_product<Real, rows>(a, pitch_, panels + column * kPairBatch, pairs, sums, column);
        });
      }
    }
  }

  const WeightProblem& problem_;
  int64_t width_;
  int64_t pitch_;
  int64_t matrix_;
  int slice_length_;
  int slices_;
  Real* partials_;
  Real* batches_;
};

template <typename Real>
void sum_rows(const WeightProblem& problem, int threads) {
  constexpr int kColumns = 32;
  parallel_ranges(threads, problem.out_channels, kColumns, [&](int64_t begin, int64_t end, int) {
    double sums[kColumns] = {};
    for (int64_t row = 0; row < problem.grad_rows; ++row) {
      const Real* grad = static_cast<const Real*>(problem.grad) + row * problem.out_channels;
      for (int64_t column = begin; column < end; ++column) sums[column - begin] += grad[column];
    }
    for (int64_t column = begin; column < end; ++column) problem.grad_bias.store(column, sums[column - begin]);
  });
}

template <typename Real>
void run(const Problem& problem, Call& call) {
  const Gather<Real> gather(problem.gather, call);
  const WeightGradient<Real> weight_gradient(problem.weight, call);
  if (!call.start("register-blocked products")) return;
  if (problem.gather.d) gather.run(call.threads());
  if (problem.weight.grad_weight) weight_gradient.run(call.threads());
  if (problem.weight.grad_bias) sum_rows<Real>(problem.weight, call.threads());
}

}  // namespace

template <>
void convolve_cpu<kIsa>(const Problem& problem, Call& call) {
  with_accumulator_type(problem.dtype, [&](auto type) { run<typename decltype(type)::Type>(problem, call); });
}

}  // namespace fatops::detail::convolution
