// How an operator describes itself: its operands, attributes, shape rule and entry point.
//
// Each operator's description.cpp fills these tables, ops/api/registry.cpp lists them, and the C API, Python and every
// other adapter work from them alone. The names are those that users write.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <vector>

#include "core/checks.h"
#include "fatops/c.h"
#include "fatops/image.h"

namespace fatops::detail {

constexpr size_t kMaxOperands = 12;
constexpr size_t kMaxAttributes = 10;

// The default of an attribute that the operator works out from the other arguments.
constexpr double kDerived = NAN;

constexpr fatops_operand floats(const char* name) { return {name, FATOPS_FLOATS, 0}; }
constexpr fatops_operand indices(const char* name) { return {name, FATOPS_INDICES, 0}; }
constexpr fatops_operand numbers(const char* name) { return {name, FATOPS_NUMBERS, 0}; }
constexpr fatops_operand table(const char* name) { return {name, FATOPS_TABLE, 0}; }
constexpr fatops_operand optional(fatops_operand operand) { return {operand.name, operand.kind, 1}; }

constexpr fatops_attribute integers(const char* name, int32_t length, double usual, int64_t lowest, int64_t highest) {
  return {name, FATOPS_INTEGER, length, usual, lowest, highest, nullptr};
}
constexpr fatops_attribute integer(const char* name, double usual, int64_t lowest, int64_t highest) {
  return integers(name, 1, usual, lowest, highest);
}
constexpr fatops_attribute integer_list(const char* name, int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX) {
  return integers(name, 0, kDerived, lowest, highest);
}
constexpr fatops_attribute real(const char* name, double usual) { return {name, FATOPS_REAL, 1, usual, 0, 0, nullptr}; }
constexpr fatops_attribute real_list(const char* name) { return {name, FATOPS_REAL, 0, kDerived, 0, 0, nullptr}; }
constexpr fatops_attribute boolean(const char* name) { return {name, FATOPS_BOOLEAN, 1, 0, 0, 1, nullptr}; }
constexpr fatops_attribute float_dtype(const char* name) {
  return {name, FATOPS_DTYPE, 1, kDerived, FATOPS_FLOAT16, FATOPS_FLOAT64, nullptr};
}
// The first choice is the default.
template <size_t Count>
constexpr fatops_attribute choice(const char* name, const char* const (&choices)[Count]) {
  return {name, FATOPS_CHOICE, 1, 0, 0, Count - 1, choices};
}

// An attribute in one call. Its length and range have been checked.
class Attribute {
 public:
  Attribute() = default;
  Attribute(const fatops_attribute& description, fatops_value value) : description_(&description), value_(value) {}

  bool is_given() const { return value_.count > 0; }

  // Item `position`, as a number, a bool or an enumerator.
  template <typename T = int32_t>
  T as(size_t position = 0) const {
    if (is_given()) position = position * value_.count / description_->length;
    if constexpr (std::is_floating_point_v<T>) {
      return is_given() ? static_cast<const double*>(value_.items)[position] : description_->default_value;
    } else {
      const double usual = std::isnan(description_->default_value) ? 0 : description_->default_value;
      return static_cast<T>(is_given() ? static_cast<const int64_t*>(value_.items)[position]
                                       : static_cast<int64_t>(usual));
    }
  }

  template <typename T>
  T value_or(T derived) const {
    return is_given() ? as<T>() : derived;
  }

  // A list as a host array, of one axis or in rows of `columns`. It is absent if the list is empty.
  View list() const;
  View rows(int64_t columns) const;

 private:
  const fatops_attribute* description_ = nullptr;
  fatops_value value_{};
};

// One call's arguments. The first `Count` of each kind come as an array, for a structured binding to name.
struct Arguments {
  View input_views[kMaxOperands];
  Attribute attribute_values[kMaxAttributes];
  View output_views[kMaxOperands];

  template <size_t Count>
  const auto& inputs() const {
    return *reinterpret_cast<const View(*)[Count]>(input_views);
  }
  template <size_t Count>
  const auto& attributes() const {
    return *reinterpret_cast<const Attribute(*)[Count]>(attribute_values);
  }
  template <size_t Count>
  auto& outputs() {
    return *reinterpret_cast<View(*)[Count]>(output_views);
  }
};

struct Description {
  const char* name;
  // The first input is required, and gives the device. Those that can have a gradient come before the others.
  std::vector<fatops_operand> inputs;
  std::vector<fatops_attribute> attributes;
  std::vector<fatops_operand> outputs;
  // Sets the outputs. It checks what it reads of the inputs, and leaves the rest to `run`.
  void (*infer)(Arguments&);
  // Calls the typed function.
  Status (*run)(Arguments&, const Context&);
  bool follows_tf32 = false;
};

struct Family {
  Operator op;
  const char* name;
  std::vector<Description> descriptions;
};

template <typename Item>
std::vector<Item> joined(std::vector<Item> first, std::initializer_list<Item> second) {
  first.insert(first.end(), second);
  return first;
}

// For shape rules: a row-major result on the device of `model`, by default in its dtype.
View result(const View& model, std::initializer_list<int64_t> sizes, DType dtype);
inline View result(const View& model, std::initializer_list<int64_t> sizes) {
  return result(model, sizes, model.dtype);
}
// The same in the shape of `model`. It is absent if that is.
View result_like(const View& model);

bool is_channels_last(const View& view);
// `image` [N, C, H, W], with the channels adjacent in memory if that is `wanted`.
View with_channels_last(View image, bool wanted);

}  // namespace fatops::detail
