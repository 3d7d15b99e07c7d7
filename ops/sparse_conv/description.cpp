#include "core/description.h"

#include "fatops/sparse_conv.h"

namespace fatops::detail {
namespace {

void infer_forward(Arguments& call) {
  const auto& [features, weight, bias, neighbors] = call.inputs<4>();
  Operand("weight", weight).rank(3, "[K, C_in, C_out]");
  Operand("neighbors", neighbors).rank(2, "[output rows, K]");
  call.output_views[0] = result(features, {neighbors.sizes[0], weight.sizes[2]});
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [features, weight, bias, neighbors, order] = call.inputs<5>();
  const auto& [mirrored] = call.attributes<1>();
  return sparse_conv(features, weight, bias, {{neighbors, order, mirrored.as<bool>()}, {}, {}}, call.output_views[0],
                     context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_output, features, weight] = call.inputs<3>();
  const auto& [reverse_mirrored, bias_dtype] = call.attributes<2>();
  auto& [grad_features, grad_weight, grad_bias] = call.outputs<3>();
  Operand("weight", weight).rank(3, "[K, C_in, C_out]");
  grad_features = result_like(features);
  grad_weight = result_like(weight);
  if (bias_dtype.is_given()) grad_bias = result(weight, {weight.sizes[2]}, bias_dtype.as<DType>());
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, features, weight, neighbors, reverse_neighbors, reverse_order, pair_inputs, pair_outputs,
               pair_counts] = call.inputs<9>();
  const auto& [reverse_mirrored] = call.attributes<1>();
  const auto& [grad_features, grad_weight, grad_bias] = call.outputs<3>();
  const KernelMap map{{neighbors, {}},
                      {reverse_neighbors, reverse_order, reverse_mirrored.as<bool>()},
                      {pair_inputs, pair_outputs, pair_counts}};
  return sparse_conv_backward(features, weight, map, grad_output, {grad_features, grad_weight, grad_bias}, context);
}

void infer_linear(Arguments& call) {
  const auto& [features, weight] = call.inputs<2>();
  Operand("features", features).rank(2, "[rows, C_in]");
  Operand("weight", weight).rank(2, "[C_in, C_out]");
  call.output_views[0] = result(features, {features.sizes[0], weight.sizes[1]});
}

Status run_linear(Arguments& call, const Context& context) {
  const auto& [features, weight, bias] = call.inputs<3>();
  return linear_rows(features, weight, {bias}, call.output_views[0], context);
}

}  // namespace

Family describe_sparse_conv() {
  // The forward pass does not read these. It takes them so that a framework's autograd can keep them.
  const std::initializer_list<fatops_operand> backward_map = {
      optional(indices("reverse_neighbors")), optional(indices("reverse_order")), optional(indices("pair_inputs")),
      optional(indices("pair_outputs")), optional(indices("pair_counts"))};
  const fatops_operand features = floats("features"), weight = floats("weight"), neighbors = indices("neighbors");
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"sparse_conv",
            joined({features, weight, optional(floats("bias")), neighbors, indices("order")}, backward_map),
            {boolean("mirrored"), boolean("reverse_mirrored")},
            {floats("output")},
            infer_forward,
            run_forward,
            true},
           // There is a `grad_bias` if `bias_dtype` is given.
           {"sparse_conv_backward",
            joined({floats("grad_output"), features, weight, neighbors}, backward_map),
            {boolean("reverse_mirrored"), float_dtype("bias_dtype")},
            {optional(floats("grad_features")), optional(floats("grad_weight")), optional(floats("grad_bias"))},
            infer_backward,
            run_backward,
            true},
           {"linear_rows",
            {features, weight, optional(floats("bias"))},
            {},
            {floats("output")},
            infer_linear,
            run_linear,
            true}}};
}

}  // namespace fatops::detail
