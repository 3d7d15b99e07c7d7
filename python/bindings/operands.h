// Python's arrays as views.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "fatops/view.h"

namespace fatops::python {

// Lets one type of array be an operand as it is. Returns false if the type has no API that this module knows.
bool use_exchange_api(const pybind11::type& type);

// Hands out the operands of a call in order. Each is None, such an array, a DLPack capsule, a tuple
// (address, dtype name, CUDA device or -1, shape, strides in elements), or a list of ints or of equal lists of ints.
class Operands {
 public:
  explicit Operands(const pybind11::list& items) : items_(items) {}

  // `name` is for error messages.
  View next(const char* name);

 private:
  View from_list(const pybind11::list& rows);

  const pybind11::list& items_;
  size_t position_ = 0;
  std::vector<std::vector<int64_t>> tables_;
};

}  // namespace fatops::python
