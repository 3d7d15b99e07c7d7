// Each instruction runs over a tile of rows before the next begins, so its loop is long and has no branch.
#include "core/simd.h"
#include "core/threads.h"
#include "sparse_network/pointwise.h"

namespace fatops::detail::network {
namespace {

constexpr int kTile = 1024;  // Elements. Two tiles of fp64 fill half of a 32 KB L1 cache.
constexpr int64_t kElementsPerTask = 1 << 16;

struct Tile {
  int64_t first_row;
  int rows;
  int first_channel;
  int channels;
};

template <typename Real>
bool has_vectors(const Matrix& matrix, int channels) {
  return matrix.channel_stride == 1 && channels >= kLanes<Real> &&
         (matrix.elements.dtype == DType::f64) == std::is_same_v<Real, double>;
}

template <typename Real>
void load_tile(const Instruction& instruction, const Tile& tile, Real* to) {
  const Matrix& matrix = instruction.operand;
  for (int row = 0; row < tile.rows; ++row, to += tile.channels) {
    int64_t first = 0;
    const bool is_present = instruction.find_row(tile.first_row + row, first);
    first += tile.first_channel * matrix.channel_stride;
    if (!is_present || matrix.channel_stride == 0) {
      const Real value = is_present ? matrix.elements.load<Real>(first) : 0;
      for (int channel = 0; channel < tile.channels; ++channel) to[channel] = value;
    } else if (has_vectors<Real>(matrix, tile.channels)) {
      with_elements<Real>(matrix.elements, [&](const auto* from) { convert(from + first, to, tile.channels); });
    } else {
      for (int channel = 0; channel < tile.channels; ++channel)
        to[channel] = matrix.elements.load<Real>(first + channel * matrix.channel_stride);
    }
  }
}

template <typename Real>
void store_tile(const Matrix& matrix, const Tile& tile, const Real* from) {
  for (int row = 0; row < tile.rows; ++row, from += tile.channels) {
    const int64_t first = (tile.first_row + row) * matrix.row_stride + tile.first_channel * matrix.channel_stride;
    if (has_vectors<Real>(matrix, tile.channels)) {
      with_elements<Real>(matrix.elements, [&](auto* to) { convert(from, to + first, tile.channels); });
    } else {
      for (int channel = 0; channel < tile.channels; ++channel)
        matrix.elements.store(first + channel * matrix.channel_stride, from[channel]);
    }
  }
}

template <typename Real>
void run_rows(const Program& program, int64_t first_row, int rows) {
  Real values[kTile], operands[kTile] = {}, totals[kTile];
  for (int row = 0; row < rows; ++row) totals[row] = program.empty_fold<Real>();
  for (int first_channel = 0; first_channel < program.channels; first_channel += kTile) {
    const Tile tile{first_row, rows, first_channel, lesser(program.channels - first_channel, kTile)};
    const int count = tile.rows * tile.channels;
    load_tile(program.instructions[0], tile, values);
    for (int step = 1; step < program.length; ++step) {
      const Instruction& instruction = program.instructions[step];
      if (has_operand(instruction.function)) load_tile(instruction, tile, operands);
      with_function<Real>(instruction.function, [&](auto function) {
        for (int index = 0; index < count; ++index) values[index] = function(values[index], operands[index]);
      });
    }
    if (program.fold == Fold::none) {
      store_tile(program.result, tile, values);
      continue;
    }
    for (int row = 0; row < rows; ++row) {
      for (int channel = 0; channel < tile.channels; ++channel)
        totals[row] = program.folded(totals[row], values[row * tile.channels + channel]);
    }
  }
  if (program.fold != Fold::none) store_tile(program.result, {first_row, rows, 0, 1}, totals);
}

}  // namespace

template <>
void pointwise_cpu<kIsa>(const Program& program, const Call& call) {
  const int rows_per_tile = greater(kTile / program.channels, 1);
  const int64_t rows_per_task = ceil_div(kElementsPerTask, program.channels);
  parallel_ranges(call.threads(), program.rows, rows_per_task, [&](int64_t begin, int64_t end, int) {
    for (int64_t first = begin; first < end; first += rows_per_tile) {
      const auto rows = static_cast<int>(lesser<int64_t>(end - first, rows_per_tile));
      program.is_double ? run_rows<double>(program, first, rows) : run_rows<float>(program, first, rows);
    }
  });
}

}  // namespace fatops::detail::network
