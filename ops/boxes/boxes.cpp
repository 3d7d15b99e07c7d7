#include "fatops/boxes.h"

#include "boxes/problem.h"
#include "core/checks.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::boxes;

void check_boxes(const char* name, const View& view, bool may_be_upright) {
  const char* form = may_be_upright ? "[N, 4, 5 or 7]" : "[N, 5 or 7]";
  Operand(name, view).floating().rank(2, form);
  const int64_t columns = view.sizes[1];
  if (columns != 5 && columns != 7 && (columns != 4 || !may_be_upright)) {
    reject(name, " must have shape ", form, ", got ", shape_text(view));
  }
}

const float* as_floats(Call& call, const View& view) { return static_cast<float*>(call.input(view, DType::f32).data); }

BoxRows box_rows(Call& call, const View& view) {
  return {as_floats(call, view), static_cast<int>(view.sizes[view.rank - 1])};
}

Status contain(const char* function, const View& points, const View& boxes, const PointsInBoxesParams& params,
               bool is_mask, const View& output, const Context& context) {
  Operand("points", points).floating().rank(3, "[B, N, 3]").shape({kAnySize, kAnySize, 3});
  const int64_t batch = points.sizes[0], point_count = points.sizes[1];
  Operand("boxes", boxes).floating().rank(3, "[B, T, 7]").shape({batch, kAnySize, 7}).on(points.device);
  const int64_t box_count = boxes.sizes[1];
  expect_in_range("the number of boxes", box_count, 0, 1 << 30);
  if (!is_finite(params.margin)) reject("margin must be finite, got ", params.margin);
  const Operand result("output", output);
  is_mask ? result.shape({batch, box_count, point_count}) : result.shape({batch, point_count});
  result.dtype(DType::i32).on(points.device).writable();

  Call call(function, Operator::boxes, points, context);
  const Containment problem{as_floats(call, points),
                            box_rows(call, boxes),
                            batch,
                            point_count,
                            static_cast<int>(box_count),
                            params,
                            is_mask,
                            static_cast<int32_t*>(call.output(output).data)};
  return call.run([&](auto isa) { contain_cpu<isa>(problem, call); }, [&] { contain_cuda(problem, call); });
}

}  // namespace

Status box_overlap(const View& a, const View& b, const BoxOverlapParams& params, const View& output,
                   const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    check_boxes("a", a, false);
    check_boxes("b", b, false);
    Operand("b", b).shape({params.paired ? a.sizes[0] : kAnySize, kAnySize}).on(a.device);
    expect_in_range("measure", static_cast<int>(params.measure), 0, static_cast<int>(OverlapMeasure::area));
    const Operand result("output", output);
    params.paired ? result.shape({a.sizes[0]}) : result.shape({a.sizes[0], b.sizes[0]});
    result.floating().on(a.device).writable();

    Call call(function, Operator::boxes, a, context);
    const Overlaps problem{box_rows(call, a),
                           box_rows(call, b),
                           output.count(),
                           params.paired ? 1 : b.sizes[0],
                           params,
                           any_floats(call.output(output))};
    return call.run([&](auto isa) { overlap_cpu<isa>(problem, call); }, [&] { overlap_cuda(problem, call); });
  });
}

Status nms(const View& boxes, const View& scores, const NmsParams& params, const View& keep, const View& count,
           const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    check_boxes("boxes", boxes, true);
    const int64_t size = boxes.sizes[0];
    expect_in_range("the number of boxes", size, 0, kMaxNmsBoxes);
    Operand::optional("scores", scores).floating().shape({size}).on(boxes.device);
    if (!(params.threshold >= 0)) reject("threshold must be at least 0, got ", params.threshold);
    Operand("keep", keep).dtype(DType::i64).shape({size}).on(boxes.device).writable();
    Operand("count", count).dtype(DType::i64).shape({1}).on(boxes.device);

    Call call(function, Operator::boxes, boxes, context);
    const bool is_rotated = boxes.sizes[1] != 4 && !params.ignore_angle;
    const Suppression problem{box_rows(call, boxes),
                              scores.present() ? as_floats(call, scores) : nullptr,
                              static_cast<int>(size),
                              params.threshold,
                              is_rotated,
                              static_cast<int64_t*>(call.output(keep).data),
                              static_cast<int64_t*>(count.data),
                              call.scratch<int32_t>(size),
                              call.scratch<Bounds>(size),
                              call.scratch<Rectangle>(is_rotated ? size : 0)};
    return call.run([&](auto isa) { suppress_cpu<isa>(problem, call); }, [&] { suppress_cuda(problem, call); });
  });
}

Status points_in_boxes(const View& points, const View& boxes, const PointsInBoxesParams& params, const View& output,
                       const Context& context) {
  return guarded(__func__,
                 [&, function = __func__] { return contain(function, points, boxes, params, false, output, context); });
}

Status points_in_boxes_mask(const View& points, const View& boxes, const PointsInBoxesParams& params,
                            const View& output, const Context& context) {
  return guarded(__func__,
                 [&, function = __func__] { return contain(function, points, boxes, params, true, output, context); });
}

}  // namespace fatops
