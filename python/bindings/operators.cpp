// Runs any operator from its description: reads the arguments, allocates the results, and calls the C API.
#include <cmath>
#include <memory_resource>
#include <string>
#include <string_view>
#include <vector>

#include "arrays.h"
#include "errors.h"
#include "fast_call.h"
#include "module.h"

namespace fatops::python {
namespace {

constexpr size_t kMostArguments = 12;  // Of each kind.

// The values of a call's attributes. Only immutable numbers and lists of them are read here.
class Attributes {
 public:
  Attributes(const fatops_operator& op, PyObject* const* given, size_t count, const Arrays& arrays) {
    numbers_.reserve(std::size(usual_room_));
    size_t ends[kMostArguments] = {};
    for (size_t index = 0; index < op.attribute_count; ++index) {
      const fatops_attribute& attribute = op.attributes[index];
      const size_t begin = numbers_.size();
      const bool is_read = index >= count || given[index] == Py_None || read(attribute, given[index], arrays);
      values_[index].count = numbers_.size() - begin;
      ends[index] = numbers_.size();
      if (!is_read) {
        PyErr_Clear();
        throw UnusualArgument(std::string(attribute.name) + " must be of another type or length, got " +
                              std::string(py::repr(given[index])));
      }
    }
    for (size_t index = 0; index < op.attribute_count; ++index) {
      values_[index].items = numbers_.data() + ends[index] - values_[index].count;
    }
  }

  const fatops_value* values() const { return values_; }

 private:
  union Number {
    int64_t integer;
    double real;
  };

  bool add(int64_t integer) {
    numbers_.push_back({integer});
    return true;
  }

  bool read(const fatops_attribute& attribute, PyObject* value, const Arrays& arrays) {
    if (attribute.type == FATOPS_BOOLEAN) return PyLong_Check(value) && add(PyObject_IsTrue(value));
    if (attribute.type == FATOPS_DTYPE) {
      const int number = arrays.dtype_number(value);
      return number >= 0 && number <= attribute.highest && add(number);
    }
    if (attribute.type == FATOPS_CHOICE) {
      for (int64_t number = 0; PyUnicode_Check(value) && number <= attribute.highest; ++number) {
        if (PyUnicode_CompareWithASCIIString(value, attribute.choices[number]) == 0) return add(number);
      }
      return false;
    }
    const size_t begin = numbers_.size();
    if (!read_numbers(attribute, value, attribute.length == 0 ? 2 : attribute.length > 1 ? 1 : 0)) return false;
    // A list of one item does not stand for a number.
    const size_t count = numbers_.size() - begin;
    return attribute.length <= 1 || !PySequence_Check(value) || (count > 1 && attribute.length % count == 0);
  }

  // A number, or lists of them nested up to `depth` deep.
  bool read_numbers(const fatops_attribute& attribute, PyObject* value, int depth) {
    if (PyList_Check(value) || PyTuple_Check(value)) {
      for (Py_ssize_t index = 0; depth > 0 && index < PySequence_Fast_GET_SIZE(value); ++index) {
        if (!read_numbers(attribute, PySequence_Fast_GET_ITEM(value, index), depth - 1)) return false;
      }
      return depth > 0;
    }
    if (attribute.type == FATOPS_REAL) {
      if (!PyFloat_Check(value) && !PyLong_Check(value)) return false;
      numbers_.emplace_back().real = PyFloat_AsDouble(value);
    } else {
      if (!PyIndex_Check(value) || PyMapping_Check(value) != 0) return false;  // An array of one integer has an index.
      add(PyNumber_AsSsize_t(value, PyExc_OverflowError));
    }
    return PyErr_Occurred() == nullptr;
  }

  Number usual_room_[32];
  std::pmr::monotonic_buffer_resource memory_{usual_room_, sizeof(usual_room_)};
  std::pmr::vector<Number> numbers_{&memory_};
  fatops_value values_[kMostArguments];
};

// `given` holds the inputs, then the attributes, then for each output whether it is wanted. None takes the default.
class Invocation {
 public:
  Invocation(py::handle backend, size_t index, const py::tuple& given)
      : op_(*fatops_operator_at(index)),
        given_(&PyTuple_GET_ITEM(given.ptr(), 0)),
        count_(std::max(given.size(), op_.input_count)),
        backend_(backend),
        arrays_(backend),
        attributes_(op_, given_ + op_.input_count, count_ - op_.input_count, arrays_),
        arguments_{sizeof(arguments_),  inputs_,  op_.input_count, attributes_.values(),
                   op_.attribute_count, outputs_, op_.output_count} {
    for (size_t input = 0; input < op_.input_count; ++input) {
      const py::handle array = input < given.size() ? given_[input] : Py_None;
      if (array.is_none() && op_.inputs[input].is_optional == 0) {
        throw UnusualArgument(std::string(op_.inputs[input].name) + " must be an array, got None");
      }
      inputs_[input] = arrays_.view_of(array, op_.inputs[input].name);
    }
  }

  // Returns the number of elements in the results.
  double infer() {
    raise_unless_ok(fatops_infer(&op_, &arguments_));
    const size_t last = op_.input_count + op_.attribute_count;
    const py::handle wanted = last < count_ ? given_[last] : Py_None;
    double elements = 0;
    for (size_t index = 0; index < op_.output_count; ++index) {
      fatops_view& output = outputs_[index];
      if (op_.outputs[index].is_optional != 0 && !wanted.is_none() &&
          !is_true(PySequence_GetItem(wanted.ptr(), static_cast<Py_ssize_t>(index)))) {
        output = kAbsent;
      }
      double product = 1;
      for (int axis = 0; axis < output.rank; ++axis) product *= static_cast<double>(output.sizes[axis]);
      elements += product;
    }
    return elements;
  }

  void check() const {
    if (const fatops_code code = fatops_check(&op_, &arguments_); code != FATOPS_NO_IMAGE) raise_unless_ok(code);
  }

  void write_into(const py::tuple& results) {
    for (size_t index = 0; index < op_.output_count; ++index) {
      outputs_[index] = arrays_.view_of(results[index], op_.outputs[index].name);
    }
    enter();
    run();
  }

  // The result, or a tuple of them with None for those that are absent.
  py::object results() {
    // A mistaken argument can ask for any amount of memory. Beside a result this large, checking first costs nothing.
    constexpr double kLargeResult = 1 << 24;
    if (infer() > kLargeResult) check();
    enter();
    py::object arrays[kMostArguments];
    int64_t rows[kMostArguments] = {};
    for (size_t index = 0; index < op_.output_count; ++index) {
      arrays[index] = outputs_[index].rank < 0 ? py::none() : arrays_.allocate(outputs_[index]);
      rows[index] = outputs_[index].sizes[0];
    }
    run();
    for (size_t index = 0; index < op_.output_count; ++index) {
      const int64_t written = outputs_[index].sizes[0];
      if (written != rows[index]) arrays[index] = arrays[index][py::slice(0, written, 1)];
    }
    if (op_.output_count == 1) return arrays[0];
    py::tuple all(op_.output_count);
    for (size_t index = 0; index < op_.output_count; ++index) all[index] = std::move(arrays[index]);
    return all;
  }

 private:
  // A library may have one TF32 switch for matrix products and another for dense convolutions.
  void enter() {
    const bool is_convolution = op_.follows_tf32 != 0 && std::string_view(op_.family) == "deform_conv";
    arrays_.enter(given_[0], inputs_[0], op_.follows_tf32 != 0 && !is_convolution);
    context_ = arrays_.context();
    if (is_convolution && inputs_[0].device.kind == FATOPS_CUDA && inputs_[0].dtype == FATOPS_FLOAT32) {
      context_.allow_tf32 = backend_.attr("allows_convolution_tf32")().cast<bool>() ? 1 : 0;
    }
  }

  void run() {
    const fatops_code code = [&] {
      const py::gil_scoped_release unlocked;
      return fatops_run(&op_, &arguments_, &context_);
    }();
    arrays_.raise_unless_ok(code);
  }

  const fatops_operator& op_;
  PyObject* const* given_;
  size_t count_;
  py::handle backend_;
  Arrays arrays_;
  fatops_context context_{};
  Attributes attributes_;
  fatops_view inputs_[kMostArguments];
  fatops_view outputs_[kMostArguments];
  fatops_arguments arguments_;
};

py::object run(py::handle /*state*/, py::handle backend, py::handle index, const py::tuple& given) {
  return Invocation(backend, as_size(index), given).results();
}

py::list list_operands(const fatops_operand* operands, size_t count) {
  constexpr const char* kKinds[] = {"floats", "indices", "numbers", "table"};
  py::list all;
  for (const fatops_operand* each = operands; each != operands + count; ++each) {
    all.append(py::make_tuple(each->name, kKinds[each->kind], each->is_optional != 0));
  }
  return all;
}

// Each is (name, family, inputs, attributes, outputs), with the fields of `fatops._backends.description`.
py::list list_operators() {
  constexpr const char* kTypes[] = {"integer", "real", "boolean", "choice", "dtype"};
  py::list all;
  for (size_t index = 0; const fatops_operator* op = fatops_operator_at(index); ++index) {
    py::list attributes;
    for (const fatops_attribute* each = op->attributes; each != op->attributes + op->attribute_count; ++each) {
      py::list choices;
      for (int64_t number = 0; each->choices != nullptr && number <= each->highest; ++number) {
        choices.append(each->choices[number]);
      }
      attributes.append(py::make_tuple(each->name, kTypes[each->type], each->length, each->default_value, each->lowest,
                                       each->highest, py::tuple(choices)));
    }
    all.append(py::make_tuple(op->name, op->family, list_operands(op->inputs, op->input_count), attributes,
                              list_operands(op->outputs, op->output_count)));
  }
  return all;
}

}  // namespace

void bind_operators(py::module_& module) {
  module.def("operators", list_operators);
  module.attr("run") = fast_function<run>("run");
  module.def("run_into", [](py::handle backend, size_t index, const py::tuple& given, const py::tuple& results) {
    Invocation(backend, index, given).write_into(results);
  });
  module.def("check", [](py::handle backend, size_t index, const py::tuple& given) {
    Invocation invocation(backend, index, given);
    invocation.infer();
    invocation.check();
  });
}

}  // namespace fatops::python
