// Decides whether a call with tensors may go straight to the kernels. It knows PyTorch only through what it is given.
#include "fast_call.h"
#include "module.h"

namespace fatops::python {
namespace {

// The arguments of `make_router`, in order. `fatops._backends.tracing` says what each is.
enum Part : uint8_t { kTensor, kParameter, kWatchers, kForwardMode, kLevel, kIsGradEnabled, kRequiresGrad, kIsNeg };

bool is_true(PyObject* answer) {
  const py::object held = owned(answer);
  return answer != Py_False && PyObject_IsTrue(answer) == 1;
}

// Looks at the first `floating` arguments, of which the first `differentiable` can be given a gradient. Returns whether
// the call must be recorded for autograd, or None if the short route is closed.
py::object route(py::handle parts, py::handle floating, py::handle differentiable, const py::tuple& arguments) {
  const auto part = [&](Part index) { return PyTuple_GET_ITEM(parts.ptr(), index); };
  PyObject* const* tensors = &PyTuple_GET_ITEM(arguments.ptr(), 0);
  const size_t count = std::min(as_size(floating), arguments.size());
  for (size_t index = 0; index < count; ++index) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensors[index]));
    if (tensors[index] != Py_None && type != part(kTensor) && type != part(kParameter)) return py::none();
  }
  for (const py::handle is_watching : py::reinterpret_borrow<py::tuple>(part(kWatchers))) {
    if (is_true(PyObject_CallObject(is_watching.ptr(), nullptr))) return py::none();
  }
  if (PyLong_AsLong(owned(PyObject_GetAttr(part(kForwardMode), part(kLevel))).ptr()) >= 0) return py::none();

  const bool is_grad_enabled = is_true(PyObject_CallObject(part(kIsGradEnabled), nullptr));
  bool records = false;
  for (size_t index = 0; index < count; ++index) {
    if (tensors[index] == Py_None) continue;
    if (is_true(PyObject_CallFunctionObjArgs(part(kIsNeg), tensors[index], nullptr))) return py::none();
    if (!is_grad_enabled || !is_true(PyObject_GetAttr(tensors[index], part(kRequiresGrad)))) continue;
    if (index >= as_size(differentiable)) return py::none();
    records = true;
  }
  return py::bool_(records);
}

}  // namespace

void bind_routes(py::module_& module) {
  module.def("make_router", [](const py::args& parts) {
    if (parts.size() != kIsNeg + 1) throw py::type_error("make_router takes eight arguments");
    return fast_function<route>("route", parts);
  });
}

}  // namespace fatops::python
