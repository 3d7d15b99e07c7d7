#include "api/registry.h"

#include <exception>

namespace fatops::detail {

// One for each folder of ops/, in its description.cpp.
Family describe_deform_attn(), describe_bias_act(), describe_upfirdn2d(), describe_sparse_conv(),
    describe_coordinates(), describe_reduce_rows(), describe_normalize_rows(), describe_filtered_lrelu(),
    describe_flow_projection(), describe_filter_interpolation(), describe_correlation(), describe_boxes(),
    describe_points(), describe_deform_conv(), describe_modulated_conv2d();

namespace {

std::vector<Registered> register_all() {
  std::vector<Registered> all;
  for (const Family& family :
       {describe_deform_attn(), describe_bias_act(), describe_upfirdn2d(), describe_sparse_conv(),
        describe_coordinates(), describe_reduce_rows(), describe_normalize_rows(), describe_filtered_lrelu(),
        describe_flow_projection(), describe_filter_interpolation(), describe_correlation(), describe_boxes(),
        describe_points(), describe_deform_conv(), describe_modulated_conv2d()}) {
    for (const Description& each : family.descriptions) {
      if (std::max(each.inputs.size(), each.outputs.size()) > kMaxOperands || each.attributes.size() > kMaxAttributes) {
        std::terminate();  // A fault of the table, which the first test finds.
      }
      all.push_back(
          {{sizeof(fatops_operator), each.name, family.name, static_cast<int32_t>(family.op), each.follows_tf32 ? 1 : 0,
            nullptr, each.inputs.size(), nullptr, each.attributes.size(), nullptr, each.outputs.size()},
           each});
    }
  }
  for (auto& [exported, description] : all) {
    exported.inputs = description.inputs.data();
    exported.attributes = description.attributes.data();
    exported.outputs = description.outputs.data();
  }
  return all;
}

}  // namespace

const std::vector<Registered>& registry() {
  // Never destroyed: another thread may be in a call while the process exits.
  static const auto* const all = new std::vector<Registered>(register_all());
  return *all;
}

}  // namespace fatops::detail
