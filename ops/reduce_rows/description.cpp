#include "core/description.h"

#include "fatops/reduce_rows.h"

namespace fatops::detail {
namespace {

constexpr const char* kReductions[] = {"sum", "mean", "max"};

// `links` points to the inputs weights, targets, starts and entries.
RowReduction reduction_of(const Arguments& call, const View* links) {
  const auto& [rows, scatter, reduction] = call.attributes<3>();
  return {{links[1], links[0], links[2], links[3]},
          scatter.as<bool>() ? Direction::scatter : Direction::gather,
          reduction.as<Reduction>()};
}

void infer_forward(Arguments& call) {
  const auto& [features] = call.inputs<1>();
  const auto& [rows, scatter, reduction] = call.attributes<3>();
  auto& [output, record] = call.outputs<2>();
  Operand("features", features).rank(2, "[rows, C]");
  output = result(features, {rows.as(), features.sizes[1]});
  record =
      result(features, {rows.as(), reduction.as<Reduction>() == Reduction::max ? features.sizes[1] : 1}, DType::i32);
}

Status run_forward(Arguments& call, const Context& context) {
  const auto& [features, channel_weights, links] = call.inputs<3>();
  const auto& [output, record] = call.outputs<2>();
  return reduce_rows(features, channel_weights, reduction_of(call, &links), output, record, context);
}

void infer_backward(Arguments& call) {
  const auto& [grad_output, features, channel_weights] = call.inputs<3>();
  const auto& [rows] = call.attributes<1>();
  auto& [grad_features, grad_channel_weights] = call.outputs<2>();
  Operand("grad_output", grad_output).rank(2, "[rows, C]");
  grad_features = result(grad_output, {rows.as(), grad_output.sizes[1]});
  grad_channel_weights = result_like(channel_weights);
}

Status run_backward(Arguments& call, const Context& context) {
  const auto& [grad_output, features, channel_weights, weights, targets, starts, entries, record] = call.inputs<8>();
  const auto& [grad_features, grad_channel_weights] = call.outputs<2>();
  return reduce_rows_backward(features, channel_weights, reduction_of(call, &weights), record, grad_output,
                              {grad_features, grad_channel_weights}, context);
}

void infer_groups(Arguments& call) {
  const auto& [targets] = call.inputs<1>();
  const auto& [target_rows] = call.attributes<1>();
  auto& [starts, entries] = call.outputs<2>();
  starts = result(targets, {target_rows.as<int64_t>() + 1}, DType::i32);
  entries = result(targets, {targets.count()}, DType::i32);
}

Status run_groups(Arguments& call, const Context& context) {
  const auto& [starts, entries] = call.outputs<2>();
  return group_links({call.input_views[0], {}, starts, entries}, context);
}

}  // namespace

Family describe_reduce_rows() {
  const std::initializer_list<fatops_operand> links = {optional(floats("channel_weights")), optional(floats("weights")),
                                                       indices("targets"), optional(indices("starts")),
                                                       optional(indices("entries"))};
  // `rows` is those of the result: the output, or the features' gradient.
  const std::vector attributes{integer("rows", 0, 0, INT32_MAX), boolean("scatter"), choice("reduction", kReductions)};
  const std::vector inputs = joined({floats("features")}, links);
  const fatops_operand output = floats("output"), record = indices("record");
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"reduce_rows", inputs, attributes, {output}, infer_forward, run_forward},
           {"reduce_rows_with_record", inputs, attributes, {output, record}, infer_forward, run_forward},
           {"reduce_rows_backward",
            joined(joined({floats("grad_output"), optional(floats("features"))}, links), {optional(record)}),
            attributes,
            {optional(floats("grad_features")), optional(floats("grad_channel_weights"))},
            infer_backward,
            run_backward},
           {"group_links",
            {indices("targets")},
            {integer("target_rows", 0, 0, kMaxLinks)},
            {indices("starts"), indices("entries")},
            infer_groups,
            run_groups}}};
}

}  // namespace fatops::detail
