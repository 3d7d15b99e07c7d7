#include "core/description.h"

#include "core/layout.h"
#include "core/numeric.h"
#include "fatops/normalize_rows.h"
#include "sparse_conv/layer.h"

namespace fatops::detail {
namespace {

constexpr const char* kActivations[] = {"linear", "relu", "lrelu"};

// Every operator here starts its attributes with `eps`, `activation` and `negative_slope`, and then perhaps `frozen`.
double epsilon_of(const Arguments& call) { return call.attribute_values[0].as<double>(); }

bool is_frozen(const Arguments& call) { return call.attribute_values[3].as<bool>(); }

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

// `arrays` are the weight, the bias, the running mean and variance, and the count of batches.
BatchNormLayer layer_of(const Arguments& call, const View* arrays) {
  const auto momentum = call.attribute_values[4].as<double>();
  return {arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], momentum, epsilon_of(call), is_frozen(call)};
}

Status run_batch(Arguments& call, const Context& context) {
  const auto& [features, residual] = call.inputs<2>();
  const auto& [output, statistics] = call.outputs<2>();
  return batch_norm_rows(features, layer_of(call, call.input_views + 2), epilogue_of(call, residual), statistics,
                         output, context);
}

// Runs two steps in one workspace, and neither unless both can.
template <typename First, typename Second>
Status in_turn(const Context& context, const First& first, const Second& second) {
  Context query = context;
  query.size_only = true;
  const Status later = second(query);
  if (!later.ok()) return later;
  const bool has_room = context.size_only || context.workspace_bytes >= later.workspace_bytes;
  Status status = first(has_room ? context : query);
  status.workspace_bytes = std::max(status.workspace_bytes, later.workspace_bytes);
  if (status.ok() && !has_room) status.code = Code::needs_workspace;
  return status.ok() && !context.size_only ? second(context) : status;
}

void infer_after_convolution(Arguments& call) {
  const View &features = call.input_views[0], &kernel = call.input_views[1], &neighbors = call.input_views[8];
  auto& [output, convolved, statistics] = call.outputs<3>();
  const View& rows = neighbors.present() ? neighbors : features;
  Operand("features", features).rank(2, "[rows, C_in]");
  Operand::optional("neighbors", neighbors).rank(2, "[output rows, K]");
  Operand("kernel", kernel)
      .rank(neighbors.present() ? 3 : 2, neighbors.present() ? "[K, C_in, C_out]" : "[C_in, C_out]");
  const int64_t channels = kernel.sizes[kernel.rank - 1];
  output = convolved = result(features, {rows.sizes[0], channels});
  statistics = result(features, {4, channels}, accumulator_dtype(features.dtype));
}

bool is_ready(const View& rows) { return !rows.present() || (is_contiguous(rows) && is_aligned(rows.data, 16)); }

// Without `convolved`, the norm works in place: each element is read and written by one thread.
Status run_after_convolution(Arguments& call, const Context& context) {
  const View* in = call.input_views;
  const View &features = in[0], &kernel = in[1], &output = call.output_views[0], &statistics = call.output_views[2];
  const View& convolved = call.output_views[1].present() ? call.output_views[1] : output;
  const NormEpilogue epilogue = epilogue_of(call, in[2]);
  const auto convolve = [&](const Context& given) {
    if (!in[8].present()) return linear_rows(features, kernel, {}, convolved, given);
    const KernelMap map{{in[8], in[9], call.attribute_values[5].as<bool>()}, {}, {}};
    return sparse_conv(features, kernel, {}, map, convolved, given);
  };
  const bool changes_nothing = is_frozen(call) && !statistics.present();
  const auto normalize = [&](const Context& given) {
    if (changes_nothing)
      return normalize_rows_fused(convolved, {in[5], in[6], in[3], in[4], epsilon_of(call)}, epilogue, output, given);
    return batch_norm_rows(convolved, layer_of(call, in + 3), epilogue, statistics, output, given);
  };
  // With no state to change and no array to stage, the norm needs no workspace, so it is not asked beforehand.
  if (changes_nothing && is_ready(convolved) && is_ready(output) && is_ready(epilogue.residual)) {
    Status status = convolve(context);
    if (!status.ok()) return status;
    const Status later = normalize(context);
    return later.ok() ? status : later;
  }
  return in_turn(context, convolve, normalize);
}

void infer_backward(Arguments& call) {
  const View& features = call.input_views[1];
  auto& [grad_features, grad_weight, grad_bias, grad_residual] = call.outputs<4>();
  Operand("features", features).rank(2, "[rows, C]");
  grad_features = grad_residual = result_like(features);
  grad_weight = grad_bias = result(features, {features.sizes[1]}, accumulator_dtype(features.dtype));
}

Status norm_backward(const Arguments& call, const View& grad_features, const Context& context) {
  const View *in = call.input_views, *out = call.output_views;
  const NormEpilogue epilogue = epilogue_of(call, {});
  const BatchNormSaved saved{
      in[1], unpacked(call, in[2]), is_frozen(call), epilogue.activation, epilogue.negative_slope, in[3]};
  return batch_norm_rows_backward(in[0], saved, {grad_features, out[1], out[2], out[3]}, context);
}

Status run_backward(Arguments& call, const Context& context) {
  return norm_backward(call, call.output_views[0], context);
}

void infer_through_convolution(Arguments& call) {
  infer_backward(call);
  call.output_views[4] = result_like(call.input_views[4]);
  call.output_views[5] = result_like(call.input_views[5]);
}

Status run_through_convolution(Arguments& call, const Context& context) {
  const View *in = call.input_views, *out = call.output_views;
  const View& grad_convolved = out[0].present() ? out[0] : in[1];
  View forward = in[7];  // The gradients read only the shape of that table.
  forward.sizes[0] = in[1].sizes[0];
  const KernelMap map{{forward, {}}, {in[7], in[8], call.attribute_values[4].as<bool>()}, {in[9], in[10], in[11]}};
  return in_turn(
      context, [&](const Context& given) { return norm_backward(call, grad_convolved, given); },
      [&](const Context& given) {
        return convolution::run_layer_backward(in[4], in[5], map, grad_convolved, in[6], {out[4], out[5], {}}, given);
      });
}

}  // namespace

Family describe_normalize_rows() {
  const std::vector<fatops_attribute> shared = {real("eps", 1e-5), choice("activation", kActivations),
                                                real("negative_slope", 0.01)};
  const fatops_operand features = floats("features"), statistics = floats("statistics"), output = floats("output");
  const fatops_operand weight = optional(floats("weight")), bias = optional(floats("bias"));
  const fatops_operand mean = floats("running_mean"), variance = floats("running_var");
  const fatops_operand residual = optional(floats("residual")), batches = optional(indices("batches"));
  const fatops_operand grad_output = floats("grad_output"), kernel = floats("kernel"), convolved = floats("convolved");
  const fatops_operand grad_features = optional(floats("grad_features")), grad_weight = optional(floats("grad_weight"));
  const fatops_operand grad_bias = optional(floats("grad_bias")), grad_residual = optional(floats("grad_residual"));
  const fatops_attribute frozen = boolean("frozen"), momentum = real("momentum", 0.1);
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"normalize_rows",
            {features, mean, variance, weight, bias, residual},
            shared,
            {output},
            infer_output,
            run_known},
           // Unless it is frozen, its last three inputs are updated in place.
           {"batch_norm_rows",
            {features, residual, weight, bias, optional(mean), optional(variance), batches},
            joined(shared, {frozen, momentum}),
            {optional(output), statistics},
            infer_batch,
            run_batch},
           // The output that a call of `batch_norm_rows` left out.
           {"batch_norm_rows_output", {features, statistics, residual}, shared, {output}, infer_output, run_packed},
           {"batch_norm_rows_backward",
            {grad_output, features, statistics, optional(output)},
            joined(shared, {frozen}),
            {grad_features, grad_weight, grad_bias, grad_residual},
            infer_backward,
            run_backward},
           // A sparse convolution, or with no table a dense product, and then `batch_norm_rows`, which saves a call.
           // Only a frozen norm can do without `statistics`.
           {"sparse_conv_batch_norm",
            {features, kernel, residual, weight, bias, optional(mean), optional(variance), batches,
             optional(indices("neighbors")), optional(indices("order"))},
            joined(shared, {frozen, momentum, boolean("mirrored")}),
            {output, optional(convolved), optional(statistics)},
            infer_after_convolution,
            run_after_convolution,
            true},
           // Without `grad_convolved`, that gradient overwrites `convolved`. `grad_shortcut` is added to
           // `grad_features`.
           {"sparse_conv_batch_norm_backward",
            {grad_output, convolved, statistics, optional(output), features, kernel, optional(floats("grad_shortcut")),
             indices("reverse_neighbors"), indices("reverse_order"), indices("pair_inputs"), indices("pair_outputs"),
             indices("pair_counts")},
            joined(shared, {frozen, boolean("reverse_mirrored")}),
            {optional(floats("grad_convolved")), grad_weight, grad_bias, grad_residual, grad_features,
             optional(floats("grad_kernel"))},
            infer_through_convolution,
            run_through_convolution,
            true}}};
}

}  // namespace fatops::detail
