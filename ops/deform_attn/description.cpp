#include "core/description.h"

#include "deform_attn/window.h"
#include "fatops/dcn.h"
#include "fatops/deform_attn.h"

namespace fatops::detail {
namespace {

// The operators differ in how many arrays of samples they have, and in what comes before those.
template <bool Fused, bool Backward>
struct Form {
  static constexpr size_t kFirst = !Backward ? 0 : Fused ? 2 : 1;  // After grad_output, and the fused form's output.
  static constexpr size_t kArrays = Fused ? 4 : 3;

  static DeformAttnInputs inputs_of(const Arguments& call) {
    const View* arrays = call.input_views + kFirst;
    const View &shapes = arrays[kArrays], &starts = arrays[kArrays + 1];
    const auto& [shapes_list, starts_list, points_per_level, discrete, box_scale, must_cover] = call.attributes<6>();
    return {arrays[0],
            shapes.present() ? shapes : shapes_list.rows(2),
            starts.present() ? starts : starts_list.list(),
            arrays[1],
            arrays[2],
            points_per_level.list(),
            Fused ? arrays[3] : View{},
            Fused ? box_scale.as<double>() : 0,
            discrete.as<bool>(),
            Fused && must_cover.as<bool>()};
  }

  static void infer(Arguments& call) {
    const View* arrays = call.input_views + kFirst;
    const View &value = arrays[0], &locations = arrays[1];
    const auto& [shapes_list, starts_list, points_per_level] = call.attributes<3>();
    Operand("value", value).rank(4, "[N, S, M, D]");
    const bool is_ragged = points_per_level.is_given();
    Operand(Fused ? "offsets" : "locations", locations)
        .rank(is_ragged ? 5 : 6, is_ragged ? "[N, Q, M, T, 2] with points_per_level" : "[N, Q, M, L, P, 2]");
    if constexpr (Backward) {
      std::transform(arrays, arrays + kArrays, call.output_views, result_like);
    } else {
      call.output_views[0] = result(value, {value.sizes[0], locations.sizes[1], value.sizes[2] * value.sizes[3]});
    }
  }

  static Status run(Arguments& call, const Context& context) {
    const auto& [grad_output, output] = call.inputs<2>();
    const auto& [first, second, third, fourth] = call.outputs<4>();
    if constexpr (!Backward) return ms_deformable_im2col(inputs_of(call), first, context);
    return ms_deformable_col2im(inputs_of(call), Fused ? output : View{}, grad_output, {first, second, third, fourth},
                                context);
  }
};

// DCNv4 packs its offsets and its mask into one array.
template <bool Packed, bool Backward>
struct DcnForm {
  static DcnOperands operands_of(const View* arrays) { return {arrays[0], arrays[1], Packed ? View{} : arrays[2]}; }

  static DcnParams params_of(const Arguments& call) {
    const auto& [kernel_size, stride, padding, dilation, groups, offset_scale, remove_center] = call.attributes<7>();
    return {{kernel_size.as(0), stride.as(0), padding.as(0), dilation.as(0)},
            {kernel_size.as(1), stride.as(1), padding.as(1), dilation.as(1)},
            groups.as(),
            offset_scale.as<double>(),
            remove_center.as<bool>()};
  }

  static void infer(Arguments& call) {
    if constexpr (Backward) {
      std::transform(call.input_views + 1, call.input_views + (Packed ? 3 : 4), call.output_views, result_like);
    } else {
      const View& input = call.input_views[0];
      Operand("input", input).rank(4, "[N, H, W, G * D]");
      // The offsets say how large the output is, so that a wrong padding cannot ask for memory before it is refused.
      const View& offset = call.input_views[1];
      Operand(Packed ? "offset_mask" : "offset", offset).rank(4, Packed ? "[N, Ho, Wo, P]" : "[N, Ho, Wo, G * K * 2]");
      call.output_views[0] = result(input, {input.sizes[0], offset.sizes[1], offset.sizes[2], input.sizes[3]});
    }
  }

  static Status run(Arguments& call, const Context& context) {
    const View* arrays = call.input_views;
    if constexpr (!Backward) return dcn(operands_of(arrays), params_of(call), call.output_views[0], context);
    return dcn_backward(operands_of(arrays + 1), params_of(call), arrays[0], operands_of(call.output_views), context);
  }

  static Description describe(const char* name, std::vector<fatops_operand> inputs,
                              std::vector<fatops_operand> outputs) {
    using deform_attn::kMaxKernelSize, deform_attn::kMaxWindowStep;
    return {name,
            std::move(inputs),
            {integers("kernel_size", 2, 3, 1, kMaxKernelSize), integers("stride", 2, 1, 1, kMaxWindowStep),
             integers("padding", 2, 1, 0, kMaxWindowStep), integers("dilation", 2, 1, 1, kMaxWindowStep),
             integer("groups", 1, 1, INT32_MAX), real("offset_scale", 1), boolean("remove_center")},
            std::move(outputs),
            infer,
            run};
  }
};

}  // namespace

Family describe_deform_attn() {
  // Each table of levels comes either as an array or as a flat list.
  const fatops_operand shapes = optional(table("spatial_shapes")), starts = optional(table("level_starts"));
  const std::vector attributes{integer_list("listed_spatial_shapes"), integer_list("listed_level_starts"),
                               integer_list("points_per_level"), boolean("discrete")};
  const std::vector fused_attributes = joined(attributes, {real("box_scale", 0.5), boolean("levels_cover_value")});
  const fatops_operand value = floats("value"), locations = floats("locations"), weights = floats("weights"),
                       offsets = floats("offsets"), logits = floats("logits"), references = floats("reference_points"),
                       output = floats("output"), grad_output = floats("grad_output");
  const fatops_operand input = floats("input"), offset = floats("offset"), mask = floats("mask"),
                       offset_mask = floats("offset_mask");
  const auto gradient = [](const char* name) { return optional(floats(name)); };
  return {
      Operator::deform_attn,
      "deform_attn",
      {{"deform_attn",
        {value, locations, weights, shapes, starts},
        attributes,
        {output},
        Form<false, false>::infer,
        Form<false, false>::run},
       {"deform_attn_backward",
        {grad_output, value, locations, weights, shapes, starts},
        attributes,
        {gradient("grad_value"), gradient("grad_locations"), gradient("grad_weights")},
        Form<false, true>::infer,
        Form<false, true>::run},
       {"deform_attn_fused",
        {value, offsets, logits, references, shapes, starts},
        fused_attributes,
        {output},
        Form<true, false>::infer,
        Form<true, false>::run},
       {"deform_attn_fused_backward",
        {grad_output, output, value, offsets, logits, references, shapes, starts},
        fused_attributes,
        {gradient("grad_value"), gradient("grad_offsets"), gradient("grad_logits"), gradient("grad_reference_points")},
        Form<true, true>::infer,
        Form<true, true>::run},
       DcnForm<false, false>::describe("dcnv3", {input, offset, mask}, {output}),
       DcnForm<false, true>::describe("dcnv3_backward", {grad_output, input, offset, mask},
                                      {gradient("grad_input"), gradient("grad_offset"), gradient("grad_mask")}),
       DcnForm<true, false>::describe("dcnv4", {input, offset_mask}, {output}),
       DcnForm<true, true>::describe("dcnv4_backward", {grad_output, input, offset_mask},
                                     {gradient("grad_input"), gradient("grad_offset_mask")})}};
}

}  // namespace fatops::detail
