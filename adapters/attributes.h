// What the adapters share: an attribute's value in the form of the C API, and that API's failures as exceptions.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "fatops/c.h"

namespace fatops::adapters {

inline void check(fatops_code code) {
  if (code == FATOPS_INVALID_ARGUMENT) throw std::invalid_argument(fatops_last_error());
  if (code != FATOPS_OK) throw std::runtime_error(fatops_last_error());
}

// An attribute with no items takes its default.
struct Items {
  std::vector<int64_t> integers;
  std::vector<double> reals;

  fatops_value value() const {
    if (reals.empty()) return {integers.size(), integers.data()};
    return {reals.size(), reals.data()};
  }
};

// The value of a choice or a floating-point dtype that is given by name.
inline int64_t position_of(const fatops_attribute& attribute, const std::string& text) {
  constexpr const char* kFloatNames[] = {"float16", "bfloat16", "float32", "float64"};
  const bool is_dtype = attribute.type == FATOPS_DTYPE;
  const int64_t last = is_dtype ? int64_t{FATOPS_FLOAT64} : attribute.highest;
  std::string names;
  for (int64_t position = 0; position <= last; ++position) {
    const char* name = is_dtype ? kFloatNames[position] : attribute.choices[position];
    if (text == name) return position;
    names.append(name).append(", ");
  }
  throw std::invalid_argument(attribute.name + (" must be one of " + names) + "got '" + text + "'");
}

}  // namespace fatops::adapters
