// Argument checks. Each failure names the argument, what was expected and what came.
#pragma once

#include <initializer_list>
#include <string>

#include "base/error.h"

namespace fatops::detail {

// In an expected shape, an axis of any size.
constexpr int64_t kAnySize = -1;

std::string shape_text(const int64_t* sizes, int rank);
inline std::string shape_text(const View& view) { return shape_text(view.sizes, view.rank); }

// A chain of checks on one operand:  Operand("bias", bias).floating().shape({channels}).on(x.device);
class Operand {
 public:
  // Requires a present view that describes addressable memory.
  Operand(const char* name, const View& view);

  // Every check on it passes if the view is absent.
  static Operand optional(const char* name, const View& view) { return {name, view, view.present()}; }

  const Operand& floating() const;
  const Operand& integer() const;
  const Operand& dtype(DType expected) const;
  // `axes` names the expected axes, such as "[N, C, H, W]".
  const Operand& rank(int expected, const char* axes) const;
  const Operand& shape(std::initializer_list<int64_t> expected) const;
  const Operand& shape_of(const View& other) const;
  const Operand& on(Device expected) const;
  const Operand& contiguous() const;
  // No two indices may name the same element.
  const Operand& writable() const;
  // The shape, dtype and device of `other`.
  const Operand& like(const View& other) const { return shape_of(other).dtype(other.dtype).on(other.device); }

 private:
  Operand(const char* name, const View& view, bool checked);
  const Operand& shape(const int64_t* expected, int expected_rank) const;

  const char* name_;
  const View& view_;
  bool checked_;
};

void expect_in_range(const char* name, int64_t value, int64_t lowest, int64_t highest);

}  // namespace fatops::detail
