#include "operand.h"

#include <algorithm>
#include <numeric>

namespace fatops::tests {
namespace {

constexpr int64_t kGuardBytes = 512;

// Innermost first.
std::vector<int> axis_order(int rank, Layout layout, Draw& draw) {
  std::vector<int> axes(rank);
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (layout == Layout::channels_last && rank > 2) std::rotate(axes.begin(), axes.end() - 2, axes.end() - 1);
  for (int last = rank - 1; layout == Layout::scattered && last > 0; --last) {
    std::swap(axes[last], axes[draw.between(0, last)]);
  }
  return axes;
}

}  // namespace

std::vector<uint8_t> bytes_of(const Array& array) {
  std::vector<uint8_t> bytes(array.bytes());
  check(copy_bytes(bytes.data(), Device::cpu(), array.view().data, array.view().device, bytes.size()));
  return bytes;
}

Operand::Operand(const Array& dense, Layout layout, Draw& draw) : view_(dense.view()) {
  const bool scatters = layout == Layout::scattered;
  int64_t first = scatters || layout == Layout::shifted ? draw.between(1, 7) : 0;
  int64_t stride = scatters && draw.one_in(4) ? 2 : 1;
  int64_t end = first;
  for (const int axis : axis_order(view_.rank, layout, draw)) {
    const int64_t size = std::max<int64_t>(view_.sizes[axis], 1);
    const bool backwards = scatters && draw.one_in(4);
    view_.strides[axis] = backwards ? -stride : stride;
    if (backwards) first += (size - 1) * stride;
    stride = stride * size + (scatters ? draw.between(0, 3) : 0);
  }
  end += stride;

  const int64_t element = size_of(view_.dtype);
  std::vector<uint8_t> bytes(end * element + 2 * kGuardBytes, kPoison);
  block_ = Array(DType::u8, view_.device, {static_cast<int64_t>(bytes.size())});
  view_.data = static_cast<char*>(block_.view().data) + kGuardBytes + first * element;
  const std::vector<uint8_t> elements = bytes_of(dense);
  auto from = elements.begin();
  for (const int64_t offset : run_offsets()) {
    std::copy_n(from, run_bytes(), bytes.begin() + offset);
    from += run_bytes();
  }
  check(copy_bytes(block_.view().data, view_.device, bytes.data(), Device::cpu(), bytes.size()));
}

std::vector<int64_t> Operand::run_offsets() const {
  std::vector<int64_t> offsets{static_cast<char*>(view_.data) - static_cast<char*>(block_.view().data)};
  for (int axis = 0; axis < view_.rank; ++axis) {
    const int64_t step = axis == view_.rank - 1 ? run_length() : 1;
    std::vector<int64_t> inner;
    for (const int64_t offset : offsets) {
      for (int64_t index = 0; index < view_.sizes[axis]; index += step) {
        inner.push_back(offset + index * view_.strides[axis] * size_of(view_.dtype));
      }
    }
    offsets = std::move(inner);
  }
  return offsets;
}

Array Operand::dense() const {
  if (!is_guarded()) return block_;
  const std::vector<uint8_t> bytes = bytes_of(block_);
  const Array result(view_.dtype, Device::cpu(), {view_.sizes, view_.sizes + view_.rank});
  auto* to = static_cast<uint8_t*>(result.view().data);
  for (const int64_t offset : run_offsets()) to = std::copy_n(bytes.begin() + offset, run_bytes(), to);
  return result;
}

bool Operand::guards_are_intact() const {
  if (!is_guarded()) return true;
  std::vector<uint8_t> bytes = bytes_of(block_);
  for (const int64_t offset : run_offsets()) std::fill_n(bytes.begin() + offset, run_bytes(), kPoison);
  return bytes == std::vector<uint8_t>(bytes.size(), kPoison);
}

}  // namespace fatops::tests
