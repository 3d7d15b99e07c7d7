// The library's failures as Python exceptions.
#pragma once

#include <pybind11/pybind11.h>

#include "fatops/c.h"
#include "fatops/status.h"

namespace fatops::python {

namespace py = pybind11;

struct NoImageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An argument that is not in one of the few forms that this module reads. Python converts it, or explains the mistake.
struct UnusualArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void raise(Code code, const char* message) {
  if (code == Code::no_image) throw NoImageError(message);
  if (code == Code::invalid_argument) throw py::value_error(message);
  PyErr_SetString(code == Code::out_of_memory ? PyExc_MemoryError : PyExc_RuntimeError, message);
  throw py::error_already_set();
}

inline void raise_unless_ok(const Status& status) {
  if (!status.ok()) raise(status.code, status.message);
}

inline void raise_unless_ok(fatops_code code) {
  if (code != FATOPS_OK) raise(static_cast<Code>(code), fatops_last_error());
}

}  // namespace fatops::python
