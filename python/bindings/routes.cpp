// Decides whether a call with tensors may go straight to the kernels. It knows PyTorch only through what it is given.
#include "fast_call.h"
#include "module.h"

namespace fatops::python {
namespace {

// The arguments of `make_router`, in order. `fatops._backends.tracing` says what each is.
enum Part : uint8_t { kTensor, kParameter, kWatchers, kForwardMode, kLevel, kIsGradEnabled, kRequiresGrad, kIsNeg };

// A question is a Python function, or the address of a C++ one with its argument.
bool ask(PyObject* question) {
  if (!PyTuple_Check(question)) return is_true(PyObject_CallObject(question, nullptr));
  const auto function = reinterpret_cast<bool (*)(size_t)>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(question, 0)));
  return function(as_size(PyTuple_GET_ITEM(question, 1)));
}

// Looks at the first `floating` arguments, of which the first `differentiable` can be given a gradient. Returns whether
// the call must be recorded for autograd, or None if the short route is closed.
py::object route(py::handle parts, py::handle floating, py::handle differentiable, const py::tuple& arguments) {
  const auto part = [&](Part index) { return PyTuple_GET_ITEM(parts.ptr(), index); };
  PyObject* const* tensors = &PyTuple_GET_ITEM(arguments.ptr(), 0);
  const size_t count = std::min(as_size(floating), arguments.size()), with_gradients = as_size(differentiable);
  for (size_t index = 0; index < count; ++index) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensors[index]));
    if (tensors[index] != Py_None && type != part(kTensor) && type != part(kParameter)) return py::none();
  }
  for (const py::handle is_watching : py::reinterpret_borrow<py::tuple>(part(kWatchers))) {
    if (ask(is_watching.ptr())) return py::none();
  }
  if (PyLong_AsLong(owned(PyObject_GetAttr(part(kForwardMode), part(kLevel))).ptr()) >= 0) return py::none();

  const bool is_grad_enabled = ask(part(kIsGradEnabled));
  bool records = false;
  for (size_t index = 0; index < count; ++index) {
    if (tensors[index] == Py_None) continue;
    if (is_true(PyObject_CallFunctionObjArgs(part(kIsNeg), tensors[index], nullptr))) return py::none();
    if (!is_grad_enabled || (records && index < with_gradients)) continue;
    if (!is_true(PyObject_GetAttr(tensors[index], part(kRequiresGrad)))) continue;
    if (index >= with_gradients) return py::none();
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
