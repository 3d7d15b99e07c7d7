// One random problem, of any size from one element to more than 2^31. Each file of calls/ gives them to an operator.
#pragma once

#include <vector>

#include "draw.h"
#include "fatops/array.h"

namespace fatops::launches {

using Sizes = std::vector<int64_t>;
using tests::Draw;

struct Trial {
  explicit Trial(unsigned seed) : draw(seed) {}

  DType any_dtype() { return draw.one_of({DType::f16, DType::bf16, DType::f32, DType::f64}); }

  // Up to 2 ** `bits`, with each power of two about as likely.
  int64_t size(int bits) { return draw.size(1 << draw.between(0, bits)); }

  static Array array(const Sizes& sizes, DType element) { return {element, Device::cuda(), sizes}; }
  Array array(const Sizes& sizes) const { return array(sizes, dtype); }
  Array optional(const Sizes& sizes) { return draw.one_in(4) ? Array{} : array(sizes); }

  // [N, C, H, W], in this trial's order of axes.
  View planes(const Sizes& sizes) const {
    View view = array(sizes);
    if (!channels_last) return view;
    view.strides[1] = 1;
    view.strides[2] = sizes[1] * sizes[3];
    view.strides[3] = sizes[1];
    return view;
  }

  Sizes frame_sizes(int64_t channels) { return {size(3), channels, size(11), size(11)}; }

  Context any_context() {
    Context context;
    context.deterministic = draw.one_in(3);
    context.allow_tf32 = draw.one_in(2);
    return context;
  }

  Draw draw;
  DType dtype = any_dtype();
  bool channels_last = draw.one_in(4);
  Runner run{Device::cuda(), any_context()};
};

inline Array host_table(const Sizes& values, const Sizes& sizes) {
  return Array::from_host(values.data(), DType::i64, Device::cpu(), sizes);
}

// Define one at namespace scope, and the program calls `call` on thousands of trials.
struct Caller {
  explicit Caller(void (*function)(Trial&)) noexcept : call(function), previous(last) { last = this; }

  void (*call)(Trial&);
  const Caller* previous;
  static inline const Caller* last = nullptr;
};

}  // namespace fatops::launches
