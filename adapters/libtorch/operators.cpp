// Registers every described operator with libtorch as `fatops::<name>` when this library is loaded. docs/libtorch.md
// says how to use it.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "attributes.h"
#include "values.h"

namespace fatops::adapters {
namespace {

constexpr size_t kMostOperators = 128;

bool takes_wanted(const fatops_operator& op) {
  return std::any_of(op.outputs, op.outputs + op.output_count, [](const auto& output) { return output.is_optional; });
}

bool may_be_none(const fatops_attribute& attribute) { return !std::isfinite(attribute.default_value); }

// The rule of python/fatops/_backends/schema.py, since an exported model passes its arguments by that schema.
std::string schema_of(const fatops_operator& op) {
  constexpr const char* kTypes[] = {"SymInt", "float", "bool", "str", "ScalarType"};
  std::string parameters, results;
  const auto add = [](std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; };
  std::for_each_n(op.inputs, op.input_count, [&](const fatops_operand& input) {
    add(parameters, std::string(input.is_optional ? "Tensor? " : "Tensor ") + input.name);
  });
  std::for_each_n(op.attributes, op.attribute_count, [&](const fatops_attribute& attribute) {
    add(parameters, std::string(kTypes[attribute.type]) + (attribute.length == 1 ? "" : "[]") +
                        (may_be_none(attribute) ? "? " : " ") + attribute.name);
  });
  if (takes_wanted(op)) add(parameters, "bool[]? wanted");
  for (size_t index = 0; index < op.output_count; ++index) add(results, "Tensor");
  return op.name + ("(" + parameters) + ") -> (" + results + ")";
}

// An attribute as the stack held it.
struct Given {
  std::vector<uint64_t> numbers;
  std::vector<std::string> texts;
};

// A call's arguments. All are taken off the stack before any is checked, so an error leaks none.
struct Call {
  Call(const fatops_operator& op, const uint64_t* stack) : attributes(op.attribute_count) {
    const auto next = [&](bool is_optional) { return is_optional ? take_optional(*stack++) : *stack++; };
    std::for_each_n(op.inputs, op.input_count, [&](const fatops_operand& input) {
      inputs.push_back(take_tensor(next(input.is_optional != 0).value_or(0)));
    });
    for (size_t index = 0; index < op.attribute_count; ++index) {
      const fatops_attribute& attribute = op.attributes[index];
      const std::optional<uint64_t> value = next(may_be_none(attribute));
      if (!value) continue;
      for (const uint64_t item : attribute.length == 1 ? std::vector{*value} : take_list(*value)) {
        if (attribute.type == FATOPS_CHOICE) {
          attributes[index].texts.push_back(take_string(item));
        } else {
          attributes[index].numbers.push_back(item);
        }
      }
    }
    if (const std::optional<uint64_t> list = takes_wanted(op) ? next(true) : std::nullopt) wanted = take_list(*list);
  }

  bool wants(size_t output) const { return output >= wanted.size() || unpacked<bool>(wanted[output]); }

  std::vector<Tensor> inputs;
  std::vector<Given> attributes;
  std::vector<uint64_t> wanted;
};

Items items_of(const fatops_attribute& attribute, const Given& given) {
  Items items;
  for (const std::string& text : given.texts) items.integers.push_back(position_of(attribute, text));
  for (const uint64_t number : given.numbers) {
    switch (attribute.type) {
      case FATOPS_REAL: items.reals.push_back(unpacked<double>(number)); break;
      case FATOPS_BOOLEAN: items.integers.push_back(unpacked<bool>(number) ? 1 : 0); break;
      case FATOPS_DTYPE: items.integers.push_back(dtype_of(attribute.name, unpacked<int32_t>(number))); break;
      default: items.integers.push_back(unpacked<int64_t>(number));
    }
  }
  return items;
}

// A tensor on a GPU shows that libtorch_cuda.so is loaded.
void* current_stream(int32_t device) {
  static const auto getter = reinterpret_cast<decltype(&aoti_torch_get_current_cuda_stream)>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (getter == nullptr) throw std::runtime_error("fatops needs libtorch_cuda.so for tensors on a GPU");
  void* stream = nullptr;
  expect_success(getter(device, &stream), "give its current stream");
  return stream;
}

void* allocate_workspace(void* state, fatops_device device, size_t bytes) try {
  auto& blocks = *static_cast<std::vector<Tensor>*>(state);
  blocks.push_back(empty_like({nullptr, FATOPS_UINT8, device, 1, {static_cast<int64_t>(bytes)}, {1}}));
  return view_of("workspace", blocks.back()).data;
} catch (const std::exception&) {
  return nullptr;
}

// The interface cannot read libtorch's switches for determinism and TF32. So results always repeat, and TF32 is opt-in.
void run(const fatops_operator& op, const fatops_arguments& arguments) {
  static const char* const tf32 = std::getenv("FATOPS_ALLOW_TF32");
  uint32_t threads = 0;
  expect_success(torch_get_num_threads(&threads), "give its number of threads");
  std::vector<Tensor> workspace;
  fatops_context context{};
  context.struct_size = sizeof(context);
  context.threads = static_cast<int32_t>(threads);
  context.deterministic = 1;
  context.allow_tf32 = tf32 != nullptr && std::strcmp(tf32, "1") == 0 ? 1 : 0;
  context.allocate = allocate_workspace;
  context.state = &workspace;
  const fatops_device device = arguments.inputs[0].device;
  if (device.kind == FATOPS_CUDA) context.stream = current_stream(device.index);
  check(fatops_run(&op, &arguments, &context));
}

// The interface has no autograd, and libtorch would only warn as it left the gradient out.
void expect_no_gradient(const fatops_operator& op, const Call& call) {
  const auto is_real = [](const fatops_operand& output) { return output.kind == FATOPS_FLOATS; };
  if (std::none_of(op.outputs, op.outputs + op.output_count, is_real)) return;
  for (size_t index = 0; index < op.input_count; ++index) {
    if (!wants_gradient(call.inputs[index])) continue;
    throw std::invalid_argument(op.inputs[index].name + std::string(" requires a gradient, which fatops::") + op.name +
                                " cannot give in libtorch. Call it under c10::InferenceMode or torch::NoGradGuard");
  }
}

// An output that is absent or not wanted stays null.
std::vector<Tensor> results_of(const fatops_operator& op, const Call& call) {
  expect_no_gradient(op, call);
  std::vector<fatops_view> inputs(op.input_count), forms(op.output_count);
  std::vector<Items> items(op.attribute_count);
  std::vector<fatops_value> values(op.attribute_count);
  for (size_t index = 0; index < op.input_count; ++index)
    inputs[index] = view_of(op.inputs[index].name, call.inputs[index]);
  for (size_t index = 0; index < op.attribute_count; ++index) {
    items[index] = items_of(op.attributes[index], call.attributes[index]);
    values[index] = items[index].value();
  }
  fatops_arguments arguments{sizeof(arguments), inputs.data(), inputs.size(), values.data(),
                             values.size(),     forms.data(),  forms.size()};
  check(fatops_infer(&op, &arguments));

  std::vector<Tensor> results(op.output_count);
  std::vector<fatops_view> outputs(op.output_count);
  for (size_t index = 0; index < op.output_count; ++index) {
    const bool is_wanted = op.outputs[index].is_optional == 0 || call.wants(index);
    if (forms[index].rank >= 0 && is_wanted) results[index] = empty_like(forms[index]);
    outputs[index] = view_of(op.outputs[index].name, results[index]);
  }
  arguments.outputs = outputs.data();
  run(op, arguments);
  // An output whose size depends on the data may have fewer rows than it had room for.
  for (size_t index = 0; index < op.output_count; ++index) {
    if (outputs[index].rank > 0 && outputs[index].sizes[0] != forms[index].sizes[0])
      results[index] = viewed_as(results[index], outputs[index]);
  }
  return results;
}

using Message = std::array<char, 1200>;

[[gnu::noinline]] bool succeeds(size_t index, uint64_t* stack, Message& message) noexcept try {
  const fatops_operator& op = *fatops_operator_at(index);
  for (Tensor& result : results_of(op, Call(op, stack))) *stack++ = give_tensor(std::move(result));
  return true;
} catch (const std::exception& error) {
  std::snprintf(message.data(), message.size(), "%s", error.what());
  return false;
}

// This library has its own C++ runtime, whose exceptions must not leave it. So libtorch throws the error, through
// frames of ours that have nothing to clean up.
[[gnu::noinline]] void call_or_throw(size_t index, uint64_t* stack) {
  Message message;
  if (!succeeds(index, stack, message))
    aoti_torch_check(false, fatops_operator_at(index)->name, "fatops", 0, message.data());
}

// A kernel gets no state, so each operator needs a function of its own.
template <size_t... Index>
constexpr auto make_kernels(std::index_sequence<Index...>) {
  using Kernel = void (*)(uint64_t*, uint64_t, uint64_t);
  return std::array<Kernel, sizeof...(Index)>{
      [](uint64_t* stack, uint64_t, uint64_t) { call_or_throw(Index, stack); }...};
}

// A kernel with no dispatch key runs above autograd, where it can see that a gradient is wanted. A loader has no way to
// return an error, and throwing would end the process.
[[gnu::constructor]] void register_operators() noexcept try {
  static constexpr auto kKernels = make_kernels(std::make_index_sequence<kMostOperators>{});
  TorchLibraryOpaque* library = nullptr;
  expect_success(aoti_torch_library_init_def("fatops", "libfatops_torch.so", 0, &library),
                 "open the namespace fatops, which `import fatops` may have taken");
  for (size_t index = 0; const fatops_operator* op = fatops_operator_at(index); ++index) {
    expect_success(aoti_torch_library_def(library, schema_of(*op).c_str()), "define an operator");
    expect_success(torch_library_impl(library, op->name, kKernels.at(index), kTorchVersion), "register a kernel");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "libfatops_torch.so: %s\n", error.what());
}

}  // namespace
}  // namespace fatops::adapters
