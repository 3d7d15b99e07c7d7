#include "core/checks.h"

#include <algorithm>
#include <cstdlib>

#include "core/layout.h"

namespace fatops::detail {

std::string shape_text(const int64_t* sizes, int rank) {
  std::string result = "[";
  for (int axis = 0; axis < rank; ++axis) {
    result += text(axis > 0 ? ", " : "", sizes[axis] == kAnySize ? "any" : to_text(sizes[axis]));
  }
  return result + "]";
}

Operand::Operand(const char* name, const View& view) : Operand(name, view, true) {}

Operand::Operand(const char* name, const View& view, bool checked) : name_(name), view_(view), checked_(checked) {
  if (!checked) return;
  if (!view.present()) reject(name, " must be an array, got none");
  if (view.rank > kMaxRank) reject(name, " must have at most ", kMaxRank, " axes, got ", view.rank);
  if (view.dtype < DType::f16 || view.dtype > DType::u8) reject(name, " must have a known dtype, got ", view.dtype);
  if (view.device != Device::cpu() && !(view.device.is_cuda() && view.device.index >= 0)) {
    reject(name, " must be on the CPU or a CUDA device, got kind ", static_cast<int>(view.device.kind), " with index ",
           view.device.index);
  }
  // Empty axes count as 1, so that no partial product of the sizes overflows either, even in a wider dtype.
  int64_t bytes = 64;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.sizes[axis] < 0) reject(name, " must have no negative size, got ", view.sizes[axis], " on axis ", axis);
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(view.sizes[axis], 1), &bytes)) {
      reject(name, " must have fewer than 2^57 elements, got shape ", shape_text(view));
    }
  }
  if (view.count() == 0) return;
  if (view.data == nullptr) reject(name, " must point to its ", view.count(), " elements, got a null pointer");
  if (!is_aligned(view.data, size_of(view.dtype))) {
    reject(name, " must be aligned to its ", size_of(view.dtype), "-byte elements, got an address that is not");
  }
}

const Operand& Operand::floating() const {
  if (checked_ && view_.dtype > DType::f64) {
    reject(name_, " must be float16, bfloat16, float32 or float64, got ", view_.dtype);
  }
  return *this;
}

const Operand& Operand::integer() const {
  if (checked_ && view_.dtype != DType::i32 && view_.dtype != DType::i64) {
    reject(name_, " must be int32 or int64, got ", view_.dtype);
  }
  return *this;
}

const Operand& Operand::dtype(DType expected) const {
  if (checked_ && view_.dtype != expected) reject(name_, " must be ", expected, ", got ", view_.dtype);
  return *this;
}

const Operand& Operand::rank(int expected, const char* axes) const {
  if (checked_ && view_.rank != expected) reject(name_, " must have shape ", axes, ", got ", shape_text(view_));
  return *this;
}

const Operand& Operand::shape(const int64_t* expected, int expected_rank) const {
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAnySize || wanted == size; };
  if (checked_ && (view_.rank != expected_rank || !std::equal(expected, expected + expected_rank, view_.sizes, fits))) {
    reject(name_, " must have shape ", shape_text(expected, expected_rank), ", got ", shape_text(view_));
  }
  return *this;
}

const Operand& Operand::shape(std::initializer_list<int64_t> expected) const {
  return shape(expected.begin(), static_cast<int>(expected.size()));
}

const Operand& Operand::shape_of(const View& other) const { return shape(other.sizes, other.rank); }

const Operand& Operand::on(Device expected) const {
  if (checked_ && view_.device != expected) reject(name_, " must be on ", expected, ", got ", view_.device);
  return *this;
}

const Operand& Operand::contiguous() const {
  if (checked_ && !is_contiguous(view_)) {
    reject(name_, " must be contiguous, got shape ", shape_text(view_), " with strides ",
           shape_text(view_.strides, view_.rank));
  }
  return *this;
}

const Operand& Operand::writable() const {
  // Whether each axis steps past all that follow it. The axes are usually in that order already.
  const auto is_nested = [&](const auto& axis_at) {
    int64_t extent = 0;
    for (int position = view_.rank - 1; position >= 0; --position) {
      const int axis = axis_at(position);
      if (view_.sizes[axis] == 1) continue;
      if (std::abs(view_.strides[axis]) <= extent) return false;
      extent += (view_.sizes[axis] - 1) * std::abs(view_.strides[axis]);
    }
    return true;
  };
  if (!checked_ || view_.count() == 0 || is_nested([](int position) { return position; })) return *this;
  const AxisOrder order = axes_by_stride(view_);
  if (!is_nested([&](int position) { return order[position]; })) {
    reject(name_, " must not overlap itself, got shape ", shape_text(view_), " with strides ",
           shape_text(view_.strides, view_.rank));
  }
  return *this;
}

void expect_in_range(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) reject(name, " must be between ", lowest, " and ", highest, ", got ", value);
}

}  // namespace fatops::detail
