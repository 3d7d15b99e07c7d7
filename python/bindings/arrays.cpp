#include "arrays.h"

#include <sys/mman.h>

#include <cstring>
#include <string>

#include "errors.h"
#include "fast_call.h"
#include "fatops/dlpack.h"
#include "module.h"

namespace fatops::python {
namespace {

// Looking an attribute up by a C string would hash it on every call.
struct Names {
  PyObject* array_type = PyUnicode_InternFromString("array_type");
  PyObject* describe = PyUnicode_InternFromString("describe");
  PyObject* dtypes = PyUnicode_InternFromString("dtypes");
  PyObject* resources = PyUnicode_InternFromString("resources");
  PyObject* allows_tf32 = PyUnicode_InternFromString("allows_tf32");
};
const Names* names = nullptr;

py::object tuple_of(const int64_t* values, int count) {
  py::object tuple = owned(PyTuple_New(count));
  for (int index = 0; index < count; ++index) PyTuple_SET_ITEM(tuple.ptr(), index, PyLong_FromLongLong(values[index]));
  return tuple;
}

// (address, dtype name, CUDA device or -1, shape, strides in elements).
View from_tuple(const py::tuple& description) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8"};
  const auto name = description[1].cast<std::string>();
  const auto* known = std::find(std::begin(kNames), std::end(kNames), name);
  if (known == std::end(kNames)) {
    throw std::invalid_argument("must be float16, bfloat16, float32, float64, int32, int64 or uint8, got " + name);
  }
  const auto device = description[2].cast<int32_t>();
  const py::tuple shape = description[3], strides = description[4];
  if (shape.size() > kMaxRank) {
    throw std::invalid_argument("must have at most 8 axes, got " + std::to_string(shape.size()));
  }
  View view{PyLong_AsVoidPtr(description[0].ptr()), static_cast<DType>(known - kNames),
            device < 0 ? Device::cpu() : Device::cuda(device), static_cast<int32_t>(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view.sizes[axis] = shape[axis].cast<int64_t>();
    view.strides[axis] = strides[axis].cast<int64_t>();
  }
  return view;
}

// DLPack's function that describes an array with no Python call and no allocation, if `capsule` holds its table.
Arrays::Exchange exchange_function([[maybe_unused]] py::handle capsule) {
#if DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 2
  constexpr const char* kExchangeCapsule = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kExchangeCapsule) != 0) {
    const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kExchangeCapsule));
    if (api->header.version.major == DLPACK_MAJOR_VERSION) return api->dltensor_from_py_object_no_sync;
  }
#endif
  return nullptr;
}

// Absent if the library cannot describe `array`.
View described(Arrays::Exchange exchange, py::handle describe, py::handle array) {
  if (exchange != nullptr) {
    DLTensor tensor;  // The exchange fills all of it.
    if (exchange(array.ptr(), &tensor) == 0) return from_dlpack(tensor);
  } else if (PyObject* result = PyObject_CallFunctionObjArgs(describe.ptr(), array.ptr(), nullptr)) {
    const py::object description = owned(result);
    if (PyTuple_Check(result)) return from_tuple(description);
    if (const void* managed = PyCapsule_GetPointer(result, "dltensor")) {
      return from_dlpack(static_cast<const DLManagedTensor*>(managed)->dl_tensor);
    }
  }
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
  PyErr_Clear();
  return {};
}

// As NumPy does for its own large arrays: faulting a fresh result in 4 KB at a time takes longer than computing it.
void prefer_huge_pages(const View& array) {
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto address = reinterpret_cast<uintptr_t>(array.data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + array.count() * size_of(array.dtype)) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace

Arrays::Arrays(py::handle backend)
    : backend_(backend),
      array_type_(owned(PyObject_GetAttr(backend.ptr(), names->array_type))),
      describe_(owned(PyObject_GetAttr(backend.ptr(), names->describe))),
      dtypes_(owned(PyObject_GetAttr(backend.ptr(), names->dtypes))),
      exchange_(exchange_function(describe_)) {}

fatops_view Arrays::view_of(py::handle array, const char* name) const {
  if (array.is_none()) return kAbsent;
  if (PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(array_type_.ptr())) == 0) {
    throw UnusualArgument(std::string(name) + " must be an array like the first, got " + Py_TYPE(array.ptr())->tp_name);
  }
  const View view = [&] {
    try {
      return described(exchange_, describe_, array);
    } catch (const std::invalid_argument& error) {
      throw py::value_error(std::string(name) + " " + error.what());
    }
  }();
  if (!view.present() || (view.data == nullptr && view.count() > 0)) {
    throw UnusualArgument(std::string(name) + " must be a dense array in the memory of the CPU or a CUDA device, got " +
                          backend_.attr("summary")(array).cast<std::string>());
  }
  fatops_view result;
  std::memcpy(&result, &view, sizeof(result));
  return result;
}

int Arrays::dtype_number(py::handle dtype) const {
  const Py_ssize_t number = PySequence_Index(dtypes_.ptr(), dtype.ptr());
  if (number < 0) PyErr_Clear();
  return static_cast<int>(number);
}

void Arrays::enter(py::handle like, const fatops_view& view, bool asks_for_tf32) {
  const bool is_cuda = view.device.kind == FATOPS_CUDA;
  const py::object device = owned(PyLong_FromLong(is_cuda ? view.device.index : -1));
  const py::tuple resources =
      owned(PyObject_CallMethodObjArgs(backend_.ptr(), names->resources, like.ptr(), device.ptr(), nullptr));
  allocator_ = resources[0];
  context_ = {sizeof(context_),
              PyLong_AsVoidPtr(resources[1].ptr()),
              static_cast<int32_t>(as_size(resources[2])),
              resources[3].ptr() == Py_True ? 1 : 0,
              0,
              allocate_workspace,
              nullptr,
              this};
  if (asks_for_tf32 && is_cuda && view.dtype == FATOPS_FLOAT32) {
    context_.allow_tf32 = owned(PyObject_CallMethodObjArgs(backend_.ptr(), names->allows_tf32, nullptr)).cast<bool>();
  }
}

py::object Arrays::allocate(fatops_view& view) const {
  const py::object sizes = tuple_of(view.sizes, view.rank), strides = tuple_of(view.strides, view.rank);
  py::object array = owned(PyObject_CallFunctionObjArgs(allocator_.ptr(), sizes.ptr(), strides.ptr(),
                                                        PyTuple_GetItem(dtypes_.ptr(), view.dtype), nullptr));
  const View made = described(exchange_, describe_, array);
  if (!made.device.is_cuda()) prefer_huge_pages(made);
  view.data = made.data;
  return array;
}

void* Arrays::allocate_workspace(void* state, fatops_device device, size_t bytes) {
  auto& self = *static_cast<Arrays*>(state);
  const py::gil_scoped_acquire locked;
  try {
    fatops_view view{nullptr, FATOPS_UINT8, device, 1, {static_cast<int64_t>(bytes)}, {1}};
    self.workspace_ = self.allocate(view);
    return view.data;
  } catch (...) {
    self.failure_ = std::current_exception();
    return nullptr;
  }
}

void Arrays::raise_unless_ok(fatops_code code) const {
  if (failure_) std::rethrow_exception(failure_);
  python::raise_unless_ok(code);
}

void bind_arrays(py::module_& module) {
  static const Names interned;
  names = &interned;
  module.def("reads_exchange_api", [](py::handle capsule) { return exchange_function(capsule) != nullptr; });
}

}  // namespace fatops::python
