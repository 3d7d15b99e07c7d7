#include "core/description.h"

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
        Form<true, true>::run}}};
}

}  // namespace fatops::detail
