#include "operands.h"

#include <string>

#include "fatops/dlpack.h"

namespace py = pybind11;

namespace fatops::python {
namespace {

// The start of DLPack's DLManagedTensor. Its layout is frozen, and stating it spares a source install the header.
struct CapsuleTensor {
  void* data;
  struct {
    int32_t device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
  } dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// The start of DLPack's exchange API, from version 1.2. It describes an array with no capsule and no allocation.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older;
  const void* other_functions[3];
  int (*describe)(void* array, CapsuleTensor* description);
};

const ExchangeApi* exchange_api = nullptr;
PyTypeObject* exchange_type = nullptr;

View from_exchange(const py::handle& array) {
  CapsuleTensor description{};
  if (exchange_api == nullptr || PyObject_TypeCheck(array.ptr(), exchange_type) == 0 ||
      exchange_api->describe(array.ptr(), &description) != 0) {
    PyErr_Clear();
    throw std::invalid_argument("must be an array that DLPack can describe, got " +
                                std::string(Py_TYPE(array.ptr())->tp_name));
  }
  return from_dlpack(description);
}

int64_t as_integer(const py::handle& value) {
  if (!PyLong_CheckExact(value.ptr())) return value.cast<int64_t>();
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) throw py::cast_error();
  return result;
}

DType dtype_named(const std::string& name) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8"};
  for (size_t index = 0; index < std::size(kNames); ++index) {
    if (name == kNames[index]) return static_cast<DType>(index);
  }
  throw std::invalid_argument("must be float16, bfloat16, float32, float64, int32, int64 or uint8, got " + name);
}

View from_description(const py::tuple& description) {
  const auto device = description[2].cast<int32_t>();
  const py::tuple shape = description[3];
  const py::tuple strides = description[4];
  if (shape.size() > kMaxRank)
    throw std::invalid_argument("must have at most 8 axes, got " + std::to_string(shape.size()));
  View view{PyLong_AsVoidPtr(description[0].ptr()), dtype_named(description[1].cast<std::string>()),
            device < 0 ? Device::cpu() : Device::cuda(device), static_cast<int32_t>(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view.sizes[axis] = shape[axis].cast<int64_t>();
    view.strides[axis] = strides[axis].cast<int64_t>();
  }
  return view;
}

}  // namespace

bool use_exchange_api(const py::type& type) {
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return false;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (api->major_version != 1 || api->minor_version < 2 || api->describe == nullptr) return false;
  exchange_api = api;
  exchange_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  return true;
}

View Operands::from_list(const py::list& rows) {
  std::vector<int64_t>& values = tables_.emplace_back();
  const bool nested = !rows.empty() && py::isinstance<py::list>(rows[0]);
  const auto columns = nested ? py::len(rows[0]) : 1;
  values.reserve(rows.size() * columns);
  for (const py::handle row : rows) {
    if (!nested) {
      values.push_back(as_integer(row));
      continue;
    }
    if (!py::isinstance<py::list>(row) || py::len(row) != columns)
      throw std::invalid_argument("must have rows of equal length, got " + std::string(py::repr(rows)));
    for (const py::handle value : py::reinterpret_borrow<py::list>(row)) values.push_back(as_integer(value));
  }
  const int64_t sizes[] = {static_cast<int64_t>(rows.size()), static_cast<int64_t>(columns)};
  return dense_view(values.data(), DType::i64, Device::cpu(), sizes, nested ? 2 : 1);
}

View Operands::next(const char* name) {
  const py::object item = items_[position_++];
  try {
    if (item.is_none()) return {};
    if (PyCapsule_IsValid(item.ptr(), "dltensor") != 0) {
      return from_dlpack(*static_cast<const CapsuleTensor*>(PyCapsule_GetPointer(item.ptr(), "dltensor")));
    }
    if (py::isinstance<py::list>(item)) return from_list(item);
    return py::isinstance<py::tuple>(item) ? from_description(item) : from_exchange(item);
  } catch (const std::invalid_argument& error) {
    throw py::value_error(std::string(name) + " " + error.what());
  } catch (const py::cast_error&) {
    throw py::value_error(std::string(name) + " must hold integers of at most 64 bits, got " +
                          std::string(py::repr(item)));
  }
}

}  // namespace fatops::python
