#include "core/description.h"

#include "core/numeric.h"
#include "fatops/normalize_rows.h"
#include "fatops/sparse_conv.h"

namespace fatops::detail {
namespace {

constexpr const char* kActivations[] = {"linear", "relu", "lrelu"};

// Every operator here starts its attributes with `eps`, `activation` and `negative_slope`.
double epsilon_of(const Arguments& call) { return call.attribute_values[0].as<double>(); }

NormEpilogue epilogue_of(const Arguments& call, const View& residual) {
  return {residual, call.attribute_values[1].as<Activation>(), call.attribute_values[2].as<double>()};
}

ChannelStatistics unpacked(const Arguments& call, const View& statistics) {
  Operand("statistics", statistics).floating().shape({4, kAnySize});
  return unpack_statistics(statistics, epsilon_of(call));
}

void infer_output(Arguments& call) { call.output_views[0] = result_like(call.input_views[0]); }

Status run_known(Arguments& call, const Context& context) {
  const auto& [features, mean, variance, weight, bias, residual] = call.inputs<6>();
  return normalize_rows_fused(features, {mean, variance, weight, bias, epsilon_of(call)}, epilogue_of(call, residual),
                              call.output_views[0], context);
}

Status run_packed(Arguments& call, const Context& context) {
  const auto& [features, statistics, residual] = call.inputs<3>();
  return normalize_rows_fused(features, unpacked(call, statistics), epilogue_of(call, residual), call.output_views[0],
                              context);
}

void infer_batch(Arguments& call) {
  const View& features = call.input_views[0];
  Operand("features", features).rank(2, "[rows, C]");
  call.output_views[0] = result_like(features);
  call.output_views[1] = result(features, {4, features.sizes[1]}, accumulator_dtype(features.dtype));
}

Status run_batch(Arguments& call, const Context& context) {
  const auto& [features, weight, bias, residual, mean, variance, batches] = call.inputs<7>();
  const auto& [output, statistics] = call.outputs<2>();
  const BatchNormLayer layer{weight,          bias, mean, variance, batches, call.attribute_values[3].as<double>(),
                             epsilon_of(call)};
  return batch_norm_rows(features, layer, epilogue_of(call, residual), statistics, output, context);
}

void infer_after_convolution(Arguments& call) {
  const View &features = call.input_views[0], &kernel = call.input_views[1], &neighbors = call.input_views[8];
  auto& [output, convolved, statistics] = call.outputs<3>();
  Operand("kernel", kernel).rank(3, "[K, C_in, C_out]");
  Operand("neighbors", neighbors).rank(2, "[output rows, K]");
  output = convolved = result(features, {neighbors.sizes[0], kernel.sizes[2]});
  if (call.attribute_values[4].as<bool>())
    statistics = result(features, {4, kernel.sizes[2]}, accumulator_dtype(features.dtype));
}

// Without `convolved`, the norm works in place: each element is read and written by one thread.
Status run_after_convolution(Arguments& call, const Context& context) {
  const auto& in = call.input_views;
  const View &features = in[0], &kernel = in[1], &weight = in[2], &bias = in[3], &mean = in[5], &variance = in[6];
  const View &output = call.output_views[0], &statistics = call.output_views[2];
  const View& convolved = call.output_views[1].present() ? call.output_views[1] : output;
  const NormEpilogue epilogue = epilogue_of(call, in[4]);
  const auto normalize = [&](const Context& given) {
    if (!call.attribute_values[4].as<bool>())
      return normalize_rows_fused(convolved, {mean, variance, weight, bias, epsilon_of(call)}, epilogue, output, given);
    const BatchNormLayer layer{weight,          bias, mean, variance, in[7], call.attribute_values[3].as<double>(),
                               epsilon_of(call)};
    return batch_norm_rows(convolved, layer, epilogue, statistics, output, given);
  };

  // Nothing may run unless both can.
  Context query = context;
  query.size_only = true;
  const Status norm = normalize(query);
  if (!norm.ok()) return norm;
  const bool has_room = context.size_only || (context.workspace_bytes >= norm.workspace_bytes);
  const KernelMap map{{in[8], in[9], call.attribute_values[5].as<bool>()}, {}, {}};
  Status status = sparse_conv(features, kernel, {}, map, convolved, has_room ? context : query);
  status.workspace_bytes = std::max(status.workspace_bytes, norm.workspace_bytes);
  if (status.ok() && !has_room) status.code = Code::needs_workspace;
  return status.ok() && !context.size_only ? normalize(context) : status;
}

void infer_backward(Arguments& call) {
  const View& features = call.input_views[1];
  auto& [grad_features, grad_weight, grad_bias, grad_residual] = call.outputs<4>();
  Operand("features", features).rank(2, "[rows, C]");
  grad_features = grad_residual = result_like(features);
  grad_weight = grad_bias = result(features, {features.sizes[1]}, accumulator_dtype(features.dtype));
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, features, statistics, output] = call.inputs<4>();
  const auto& [grad_features, grad_weight, grad_bias, grad_residual] = call.outputs<4>();
  const NormEpilogue epilogue = epilogue_of(call, {});
  const BatchNormSaved saved{features,
                             unpacked(call, statistics),
                             call.attribute_values[3].as<bool>(),
                             epilogue.activation,
                             epilogue.negative_slope,
                             output};
  return batch_norm_rows_backward(grad_output, saved, {grad_features, grad_weight, grad_bias, grad_residual}, context);
}

}  // namespace

Family describe_normalize_rows() {
  const std::vector<fatops_attribute> shared = {real("eps", 1e-5), choice("activation", kActivations),
                                                real("negative_slope", 0.01)};
  const fatops_operand features = floats("features"), statistics = floats("statistics"), output = floats("output");
  const fatops_operand weight = optional(floats("weight")), bias = optional(floats("bias"));
  const fatops_operand mean = floats("running_mean"), variance = floats("running_var");
  const fatops_operand residual = optional(floats("residual"));
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"normalize_rows",
            {features, mean, variance, weight, bias, residual},
            shared,
            {output},
            infer_output,
            run_known},
           // Its last three inputs are updated in place.
           {"batch_norm_rows",
            {features, weight, bias, residual, optional(mean), optional(variance), optional(indices("batches"))},
            joined(shared, {real("momentum", 0.1)}),
            {optional(output), statistics},
            infer_batch,
            run_batch},
           // The output that a call of `batch_norm_rows` left out.
           {"batch_norm_rows_output", {features, statistics, residual}, shared, {output}, infer_output, run_packed},
           // A sparse convolution and then either of the first two, which saves a call. It needs `statistics` if
           // `from_batch`.
           {"sparse_conv_batch_norm",
            {features, floats("kernel"), weight, bias, residual, optional(mean), optional(variance),
             optional(indices("batches")), indices("neighbors"), indices("order")},
            joined(shared, {real("momentum", 0.1), boolean("from_batch"), boolean("mirrored")}),
            {output, optional(floats("convolved")), optional(statistics)},
            infer_after_convolution,
            run_after_convolution,
            true},
           {"batch_norm_rows_backward",
            {floats("grad_output"), features, statistics, optional(output)},
            joined(shared, {boolean("from_batch")}),
            {optional(floats("grad_features")), optional(floats("grad_weight")), optional(floats("grad_bias")),
             optional(floats("grad_residual"))},
            infer_backward,
            run_backward}}};
}

}  // namespace fatops::detail
