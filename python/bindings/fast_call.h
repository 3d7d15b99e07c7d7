// Functions that Python calls with no overload resolution and no conversion, which take pybind11 0.2 microseconds.
#pragma once

#include <pybind11/pybind11.h>

namespace fatops::python {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_true(PyObject* result) { return PyObject_IsTrue(owned(result).ptr()) == 1; }

inline size_t as_size(py::handle number) {
  const size_t size = PyLong_AsSize_t(number.ptr());
  if (size == SIZE_MAX) throw py::error_already_set();
  return size;
}

// `Function(state, first, second, arguments)` as a Python function of its last three parameters.
template <py::object (*Function)(py::handle, py::handle, py::handle, const py::tuple&)>
py::object fast_function(const char* name, py::handle state = nullptr) {
  constexpr auto kEntry = [](PyObject* self, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      if (count != 3 || !PyTuple_Check(given[2])) throw py::type_error("expected three arguments, the last a tuple");
      return Function(self, given[0], given[1], py::reinterpret_borrow<py::tuple>(given[2])).release().ptr();
    } catch (const std::exception&) {
      const py::cpp_function translate([failure = std::current_exception()] { std::rethrow_exception(failure); });
      return PyObject_CallObject(translate.ptr(), nullptr);
    }
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+kEntry)), METH_FASTCALL,
                            nullptr};
  return owned(PyCFunction_New(&method, state.ptr()));
}

}  // namespace fatops::python
