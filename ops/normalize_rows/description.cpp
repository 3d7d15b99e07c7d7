#include "core/description.h"

#include "fatops/normalize_rows.h"

namespace fatops::detail {
namespace {

void infer(Arguments& call) { call.output_views[0] = result_like(call.input_views[0]); }

Status run(Arguments& call, const Context& context) {
  const auto& [features, mean, variance, weight, bias] = call.inputs<5>();
  const auto& [eps] = call.attributes<1>();
  return normalize_rows(features, {mean, variance, weight, bias, eps.as<double>()}, call.output_views[0], context);
}

}  // namespace

Family describe_normalize_rows() {
  return {Operator::sparse_conv,
          "sparse_conv",
          {{"normalize_rows",
            {floats("features"), floats("running_mean"), floats("running_var"), optional(floats("weight")),
             optional(floats("bias"))},
            {real("eps", 1e-5)},
            {floats("output")},
            infer,
            run}}};
}

}  // namespace fatops::detail
