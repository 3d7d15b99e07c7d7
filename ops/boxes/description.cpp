#include "core/description.h"

#include "fatops/boxes.h"

namespace fatops::detail {
namespace {

constexpr const char* kMeasures[] = {"iou", "iof", "area"};

void infer_overlap(Arguments& call) {
  const auto& [a, b] = call.inputs<2>();
  const auto& [measure, paired] = call.attributes<2>();
  Operand("a", a).rank(2, "[N, 5 or 7]");
  Operand("b", b).rank(2, "[M, 5 or 7]");
  call.output_views[0] = paired.as<bool>() ? result(a, {a.sizes[0]}) : result(a, {a.sizes[0], b.sizes[0]});
}

Status run_overlap(Arguments& call, const Context& context) {
  const auto& [a, b] = call.inputs<2>();
  const auto& [measure, paired] = call.attributes<2>();
  return box_overlap(a, b, {measure.as<OverlapMeasure>(), paired.as<bool>()}, call.output_views[0], context);
}

void infer_nms(Arguments& call) {
  const auto& [boxes] = call.inputs<1>();
  auto& [keep, count] = call.outputs<2>();
  Operand("boxes", boxes).rank(2, "[N, 4, 5 or 7]");
  keep = result(boxes, {boxes.sizes[0]}, DType::i64);
  count = result(boxes, {1}, DType::i64);
}

Status run_nms(Arguments& call, const Context& context) {
  const auto& [boxes, scores] = call.inputs<2>();
  const auto& [threshold, ignore_angle] = call.attributes<2>();
  const auto& [keep, count] = call.outputs<2>();
  return nms(boxes, scores, {threshold.as<float>(), ignore_angle.as<bool>()}, keep, count, context);
}

template <bool IsMask>
void infer_containment(Arguments& call) {
  const auto& [points, boxes] = call.inputs<2>();
  Operand("points", points).rank(3, "[B, N, 3]");
  Operand("boxes", boxes).rank(3, "[B, T, 7]");
  call.output_views[0] = IsMask ? result(points, {points.sizes[0], boxes.sizes[1], points.sizes[1]}, DType::i32)
                                : result(points, {points.sizes[0], points.sizes[1]}, DType::i32);
}

template <auto Function>
Status run_containment(Arguments& call, const Context& context) {
  const auto& [points, boxes] = call.inputs<2>();
  const auto& [margin, z_is_bottom] = call.attributes<2>();
  return Function(points, boxes, {margin.as<float>(), z_is_bottom.as<bool>()}, call.output_views[0], context);
}

}  // namespace

Family describe_boxes() {
  const std::vector operands{floats("points"), floats("boxes")};
  const std::vector attributes{real("margin", 0), boolean("z_is_bottom")};
  const std::vector outputs{indices("output")};
  return {
      Operator::boxes,
      "boxes",
      {{"box_overlap",
        {floats("a"), floats("b")},
        {choice("measure", kMeasures), boolean("paired")},
        {floats("output")},
        infer_overlap,
        run_overlap},
       {"nms",
        {floats("boxes"), optional(floats("scores"))},
        {real("threshold", 0.5), boolean("ignore_angle")},
        {indices("keep"), indices("count")},
        infer_nms,
        run_nms},
       {"points_in_boxes", operands, attributes, outputs, infer_containment<false>, run_containment<points_in_boxes>},
       {"points_in_boxes_mask", operands, attributes, outputs, infer_containment<true>,
        run_containment<points_in_boxes_mask>}}};
}

}  // namespace fatops::detail
