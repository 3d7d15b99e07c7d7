// A node for each dense operator. Everything about it comes from the operator's description.
#include <algorithm>
#include <numeric>
#include <string_view>

#include "attributes.h"
#include "nodes.h"

namespace fatops::adapters {
namespace {

// The rule of `is_exported` in python/fatops/_backends/onnx_export.py, as far as a description shows it.
bool has_node(const fatops_operator& op) {
  const auto is_dense = [](const fatops_operand& one) { return one.kind == FATOPS_FLOATS || one.kind == FATOPS_TABLE; };
  const std::string_view name = op.name, family = op.family;
  return family != "sparse_conv" && family != "boxes" && name.find("_backward") == std::string_view::npos &&
         std::all_of(op.inputs, op.inputs + op.input_count, is_dense) &&
         std::all_of(op.outputs, op.outputs + op.output_count, is_dense);
}

Items items_of(const Api& api, const OrtKernelInfo* info, const fatops_attribute& attribute) {
  const char* name = attribute.name;
  Items items;
  auto& [integers, reals] = items;
  integers = read_items<int64_t>(api, api->KernelInfoGetAttributeArray_int64, info, name);
  if (int64_t integer = 0; api.succeeds(api->KernelInfoGetAttribute_int64(info, name, &integer))) integers = {integer};
  const std::vector<float> floats = read_items<float>(api, api->KernelInfoGetAttributeArray_float, info, name);
  reals.assign(floats.begin(), floats.end());
  if (float real = 0; api.succeeds(api->KernelInfoGetAttribute_float(info, name, &real))) reals = {real};
  const std::vector<char> text = read_items<char>(api, api->KernelInfoGetAttribute_string, info, name);

  const bool is_text = attribute.type == FATOPS_CHOICE || attribute.type == FATOPS_DTYPE;
  const std::string wanted = is_text ? "STRING" : attribute.type == FATOPS_REAL ? "FLOAT" : "INT";
  const std::string given = !text.empty() ? "STRING" : !reals.empty() ? "FLOAT" : integers.empty() ? wanted : "INT";
  if (given != wanted) throw std::invalid_argument(name + (" must be of type " + wanted) + ", got " + given);
  if (!text.empty()) integers = {position_of(attribute, text.data())};
  return items;
}

OrtCustomOpInputOutputCharacteristic presence_of(const fatops_operand& operand) {
  return operand.is_optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

// For one dtype of the first input, from which ONNX Runtime takes the outputs' types.
struct OperatorNode : NodeType<OperatorNode> {
  class Kernel;

  OperatorNode(const char* name, const fatops_operator& op, std::vector<size_t> operands, fatops_dtype dtype,
               const Settings& settings);

  const fatops_operand& input(size_t index) const { return op.inputs[operands[index]]; }

  const fatops_operator& op;
  std::vector<size_t> operands;  // Which input of the operator each input of the node is.
  fatops_dtype dtype;
};

class OperatorNode::Kernel {
 public:
  Kernel(const OperatorNode& type, const OrtKernelInfo* info) : type_(type) {
    for (size_t index = 0; index < type.op.attribute_count; ++index)
      items_.push_back(items_of(type.settings.api, info, type.op.attributes[index]));
    for (const Items& items : items_) values_.push_back(items.value());
  }

  void operator()(Run& run) const {
    const fatops_operator& op = type_.op;
    std::vector<fatops_view> inputs(type_.operands.size()), outputs(op.output_count);
    for (size_t index = 0; index < inputs.size(); ++index)
      inputs[type_.operands[index]] = run.input(index, type_.input(index).name);
    const fatops_arguments arguments{sizeof(arguments), inputs.data(),  inputs.size(), values_.data(),
                                     values_.size(),    outputs.data(), outputs.size()};
    check(fatops_infer(&op, &arguments));
    for (size_t index = 0; index < op.output_count; ++index)
      outputs[index] = run.output(index, op.outputs[index].name, outputs[index].sizes, outputs[index].rank);

    fatops_context context{};
    context.struct_size = sizeof(context);
    context.stream = run.stream();
    context.threads = type_.settings.threads;
    context.allocate = [](void* state, fatops_device, size_t bytes) {
      return static_cast<Run*>(state)->allocate(bytes);
    };
    context.state = &run;
    check(fatops_run(&op, &arguments, &context));
  }

 private:
  const OperatorNode& type_;
  std::vector<Items> items_;
  std::vector<fatops_value> values_;
};

OperatorNode::OperatorNode(const char* name, const fatops_operator& op, std::vector<size_t> operands,
                           fatops_dtype dtype, const Settings& settings)
    : NodeType(name, settings), op(op), operands(std::move(operands)), dtype(dtype) {
  GetInputTypeCount = [](auto* base) { return own(base).operands.size(); };
  GetOutputTypeCount = [](auto* base) { return own(base).op.output_count; };
  GetInputCharacteristic = [](auto* base, size_t index) { return presence_of(own(base).input(index)); };
  GetOutputCharacteristic = [](auto* base, size_t index) { return presence_of(own(base).op.outputs[index]); };
  // The library checks the other inputs' dtypes, and checks a table's values too if it is on the host.
  GetInputType = [](auto* base, size_t index) {
    return index == 0 ? kTypes[own(base).dtype] : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };
  GetInputMemoryType = [](auto* base, size_t index) {
    return own(base).input(index).kind == FATOPS_TABLE ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  // A further output is a sum or a scale, which has at least 32 bits.
  GetOutputType = [](auto* base, size_t index) {
    return kTypes[index == 0 ? own(base).dtype : std::max(own(base).dtype, FATOPS_FLOAT32)];
  };
}

void add_for_each_dtype(OrtCustomOpDomain* domain, const char* name, const fatops_operator& op,
                        const std::vector<size_t>& operands, const Settings& settings) {
  for (const fatops_dtype dtype : {FATOPS_FLOAT16, FATOPS_BFLOAT16, FATOPS_FLOAT32, FATOPS_FLOAT64})
    settings.api.check(settings.api->CustomOpDomain_Add(domain, new OperatorNode(name, op, operands, dtype, settings)));
}

}  // namespace

void add_operator_nodes(OrtCustomOpDomain* domain, const Settings& settings) {
  for (size_t index = 0; const fatops_operator* op = fatops_operator_at(index); ++index) {
    std::vector<size_t> operands(op->input_count);
    std::iota(operands.begin(), operands.end(), 0);
    if (has_node(*op)) add_for_each_dtype(domain, op->name, *op, operands, settings);
  }
}

// It has the two tables before the locations and weights.
void add_mmdeploy_attention(OrtCustomOpDomain* domain, const Settings& settings) {
  add_for_each_dtype(domain, "MMCVMultiScaleDeformableAttention", *fatops_find_operator("deform_attn"), {0, 3, 4, 1, 2},
                     settings);
}

}  // namespace fatops::adapters
