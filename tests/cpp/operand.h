// The arrays that tests hand to the library: dense ones, or ones laid out at random among guard bytes.
#pragma once

#include <algorithm>
#include <vector>

#include "draw.h"
#include "fatops/array.h"

namespace fatops::tests {

// NaN in each floating-point dtype, so that an element that is never written shows, and so does a guard that is read.
constexpr uint8_t kPoison = 0xFF;

enum class Layout : int {
  row_major,
  shifted,        // Row-major, at an address that only the element's size divides.
  channels_last,  // Axis 1 is the innermost.
  scattered,      // The axes in any order and direction, with gaps.
};

class Operand {
 public:
  Operand() = default;
  Operand(const Array& dense) : block_(dense), view_(dense.view()) {}

  // A copy of `dense` on its device, with guard bytes before, after and between its elements.
  Operand(const Array& dense, Layout layout, Draw& draw);

  const View& view() const { return view_; }
  operator const View&() const { return view_; }

  // The elements in row-major order.
  Array dense() const;

  bool guards_are_intact() const;

 private:
  bool is_guarded() const { return view_.data != block_.view().data; }
  // Elements are copied a run at a time: a whole row if it is contiguous, as a workspace of many megabytes is.
  int64_t run_length() const {
    return view_.rank > 0 && view_.strides[view_.rank - 1] == 1 ? std::max<int64_t>(view_.sizes[view_.rank - 1], 1) : 1;
  }
  int64_t run_bytes() const { return run_length() * size_of(view_.dtype); }
  std::vector<int64_t> run_offsets() const;

  Array block_;
  View view_;
};

// The bytes of a dense array of any dtype.
std::vector<uint8_t> bytes_of(const Array& array);

}  // namespace fatops::tests
