// Registers every operator that fatops describes with libtorch, as `fatops::<name>`, so that exported models run.
// Compile this file into your program, against your own libtorch.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>
#include <torch/version.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <iterator>
#include <string>
#include <vector>

#include "fatops/c.h"

// From libtorch's stable C interface. Weak, so that one source serves CPU and CUDA builds and needs no CUDA header.
extern "C" __attribute__((weak)) int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace {

// In the order of `fatops_dtype`.
constexpr at::ScalarType kDtypes[] = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
                                      at::kInt,  at::kLong,     at::kByte};

bool takes_wanted(const fatops_operator& op) {
  return std::any_of(op.outputs, op.outputs + op.output_count, [](const auto& output) { return output.is_optional; });
}

// The rule of python/fatops/_backends/schema.py, since an exported model passes its arguments by that schema.
std::string schema_of(const fatops_operator& op) {
  constexpr const char* kTypes[] = {"SymInt", "float", "bool", "str", "ScalarType"};
  std::vector<std::string> parameters;
  for (const fatops_operand& input : c10::ArrayRef(op.inputs, op.input_count)) {
    parameters.push_back(c10::str("Tensor", input.is_optional ? "? " : " ", input.name));
  }
  for (const fatops_attribute& attribute : c10::ArrayRef(op.attributes, op.attribute_count)) {
    parameters.push_back(c10::str(kTypes[attribute.type], attribute.length == 1 ? "" : "[]",
                                  std::isfinite(attribute.default_value) ? " " : "? ", attribute.name));
  }
  if (takes_wanted(op)) parameters.emplace_back("bool[]? wanted");
  const std::string results = c10::Join(", ", std::vector<std::string>(op.output_count, "Tensor"));
  return c10::str(op.name, "(", c10::Join(", ", parameters), ") -> (", results, ")");
}

int32_t dtype_of(const char* name, at::ScalarType type) {
  const at::ScalarType* found = std::find(std::begin(kDtypes), std::end(kDtypes), type);
  TORCH_CHECK(found != std::end(kDtypes), name, " must be floating-point, int32, int64 or uint8, got ", type);
  return static_cast<int32_t>(found - kDtypes);
}

fatops_view view_of(const char* name, const at::Tensor& tensor) {
  fatops_view view{};
  view.rank = -1;
  if (!tensor.defined()) return view;
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), name, " must be on the CPU or a CUDA GPU, got ", tensor.device());
  TORCH_CHECK(tensor.sizes().size() <= std::size(view.sizes), name, " must have at most 8 axes, got ", tensor.dim());
  view.data = tensor.data_ptr();
  view.dtype = dtype_of(name, tensor.scalar_type());
  if (tensor.is_cuda()) view.device = {FATOPS_CUDA, static_cast<int32_t>(tensor.get_device())};
  view.rank = static_cast<int32_t>(tensor.dim());
  std::copy(tensor.sizes().begin(), tensor.sizes().end(), view.sizes);
  std::copy(tensor.strides().begin(), tensor.strides().end(), view.strides);
  return view;
}

// An attribute's items. None has no items, and so takes the default.
class Items {
 public:
  Items(const fatops_attribute& attribute, const c10::IValue& given) {
    if (given.isNone()) return;
    for (const c10::IValue& item : given.isList() ? given.toListRef() : c10::ArrayRef(&given, 1)) {
      switch (attribute.type) {
        case FATOPS_REAL: reals_.push_back(item.toDouble()); break;
        case FATOPS_CHOICE: integers_.push_back(position_of(attribute, item.toStringRef())); break;
        case FATOPS_DTYPE: integers_.push_back(dtype_of(attribute.name, item.toScalarType())); break;
        default: integers_.push_back(item.toScalar().toLong());
      }
    }
  }

  fatops_value value() const {
    if (reals_.empty()) return {integers_.size(), integers_.data()};
    return {reals_.size(), reals_.data()};
  }

 private:
  static int64_t position_of(const fatops_attribute& attribute, const std::string& choice) {
    const std::vector<std::string> all(attribute.choices, attribute.choices + attribute.highest + 1);
    const auto found = std::find(all.begin(), all.end(), choice);
    TORCH_CHECK(found != all.end(), attribute.name, " must be one of ", c10::Join(", ", all), ", got '", choice, "'");
    return found - all.begin();
  }

  std::vector<int64_t> integers_;
  std::vector<double> reals_;
};

bool allows_tf32() {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 210
  // Once the newer switch has been set, reading the older one throws.
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#else
  return at::globalContext().allowTF32CuBLAS();
#endif
}

// Runs on the device's current stream, under libtorch's settings, with workspace from its allocator.
void run(const fatops_operator& op, const fatops_arguments& arguments, at::Device device) {
  struct Workspace {
    at::Device device;
    at::Tensor bytes;
    std::exception_ptr failure;  // No exception may pass through the library.
  } workspace{device, {}, {}};

  fatops_context context{};
  context.struct_size = sizeof(context);
  context.threads = at::get_num_threads();
  context.deterministic = at::globalContext().deterministicAlgorithms();
  context.allow_tf32 = op.follows_tf32 && allows_tf32();
  context.state = &workspace;
  context.allocate = [](void* state, fatops_device, size_t bytes) -> void* {
    Workspace& own = *static_cast<Workspace*>(state);
    try {
      own.bytes = at::empty({static_cast<int64_t>(bytes)}, at::device(own.device).dtype(at::kByte));
      return own.bytes.data_ptr();
    } catch (...) {
      own.failure = std::current_exception();
      return nullptr;
    }
  };
  if (device.is_cuda()) {
    TORCH_CHECK(aoti_torch_get_current_cuda_stream != nullptr &&
                    aoti_torch_get_current_cuda_stream(device.index(), &context.stream) == 0,
                "fatops could not get libtorch's current CUDA stream");
  }
  const fatops_code code = fatops_run(&op, &arguments, &context);
  if (workspace.failure) std::rethrow_exception(workspace.failure);
  TORCH_CHECK(code == FATOPS_OK, fatops_last_error());
}

// `given` has the arguments of the operator's schema. An output that is absent or not wanted stays undefined.
std::vector<at::Tensor> call(const fatops_operator& op, c10::ArrayRef<c10::IValue> given) {
  std::vector<fatops_view> inputs, outputs(op.output_count);
  for (size_t index = 0; index < op.input_count; ++index) {
    inputs.push_back(view_of(op.inputs[index].name, given[index].isNone() ? at::Tensor() : given[index].toTensor()));
  }
  std::vector<Items> items;
  std::vector<fatops_value> values;
  for (size_t index = 0; index < op.attribute_count; ++index)
    items.emplace_back(op.attributes[index], given[op.input_count + index]);
  for (const Items& each : items) values.push_back(each.value());
  const fatops_arguments arguments{sizeof(arguments), inputs.data(),  inputs.size(), values.data(),
                                   values.size(),     outputs.data(), outputs.size()};
  TORCH_CHECK(fatops_infer(&op, &arguments) == FATOPS_OK, fatops_last_error());

  const at::Device device = given[0].toTensor().device();
  const bool has_wanted = takes_wanted(op) && !given.back().isNone();
  std::vector<at::Tensor> results(op.output_count);
  for (size_t index = 0; index < op.output_count; ++index) {
    const fatops_view shape = outputs[index];
    const bool is_wanted = !op.outputs[index].is_optional || !has_wanted || given.back().toListRef().at(index).toBool();
    if (shape.rank >= 0 && is_wanted) {
      results[index] =
          at::empty_strided(at::IntArrayRef(shape.sizes, shape.rank), at::IntArrayRef(shape.strides, shape.rank),
                            at::device(device).dtype(kDtypes[shape.dtype]));
    }
    outputs[index] = view_of(op.outputs[index].name, results[index]);
  }
  run(op, arguments, device);
  // An output whose size depends on the data may have fewer rows than it had room for.
  for (size_t index = 0; index < op.output_count; ++index) {
    const int64_t rows = outputs[index].sizes[0];
    if (outputs[index].rank > 0 && rows != results[index].size(0)) results[index] = results[index].narrow(0, 0, rows);
  }
  return results;
}

class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(const fatops_operator& op) : op_(op) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) const {
    const size_t count = op_.input_count + op_.attribute_count + (takes_wanted(op_) ? 1 : 0);
    const std::vector<at::Tensor> results = call(op_, torch::jit::last(*stack, count));
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  const fatops_operator& op_;
};

}  // namespace

TORCH_LIBRARY(fatops, library) {
  for (size_t index = 0; const fatops_operator* op = fatops_operator_at(index); ++index) {
    library.def(schema_of(*op).c_str());
    library.impl(op->name, c10::DispatchKey::CompositeExplicitAutograd,
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)));
    // A backward pass then raises, where it would otherwise leave gradients out.
    library.impl(op->name, c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  }
}
