// One array library's arrays, for the length of a call. The library is a `fatops._backends.base.Backend`.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include "fatops/c.h"

namespace fatops::python {

constexpr fatops_view kAbsent{nullptr, FATOPS_FLOAT32, {}, -1, {}, {}};

class Arrays {
 public:
  using Exchange = int (*)(void*, DLTensor*);

  explicit Arrays(pybind11::handle backend);

  // The view of `array`, which is absent for None. `name` is for errors.
  fatops_view view_of(pybind11::handle array, const char* name) const;

  // The `fatops_dtype` of one of the library's dtypes, or -1.
  int dtype_number(pybind11::handle dtype) const;

  // Takes the library's allocator, stream and settings for the device of `like`, which `view` describes.
  void enter(pybind11::handle like, const fatops_view& view, bool asks_for_tf32);

  // A new array with the sizes, strides and dtype of `view`, whose `data` this sets. It needs `enter`.
  pybind11::object allocate(fatops_view& view) const;

  // Its workspace is an array of the library's. It needs `enter`, and may be used without the GIL.
  const fatops_context& context() const { return context_; }

  // Raises the library's own error if an allocation of workspace has failed, and otherwise that of `code`.
  void raise_unless_ok(fatops_code code) const;

 private:
  static void* allocate_workspace(void* state, fatops_device device, size_t bytes);

  pybind11::handle backend_;
  pybind11::object array_type_;
  pybind11::object describe_;
  pybind11::object dtypes_;
  Exchange exchange_;
  pybind11::object allocator_;
  pybind11::object workspace_;
  std::exception_ptr failure_;
  fatops_context context_{};
};

}  // namespace fatops::python
