#include "core/description.h"

#include "fatops/points.h"
#include "points/problem.h"

namespace fatops::detail {
namespace {

using points::kMaxPoints;

void infer_sample(Arguments& call) {
  const auto& [points] = call.inputs<1>();
  const auto& [picks] = call.attributes<1>();
  Operand("points", points).rank(3, "[B, N, 3]");
  call.output_views[0] = result(points, {points.sizes[0], picks.as()}, DType::i32);
}

Status run_sample(Arguments& call, const Context& context) {
  return furthest_point_sample(call.input_views[0], call.output_views[0], context);
}

void infer_query(Arguments& call) {
  const auto& [points, centres, point_counts, centre_counts] = call.inputs<4>();
  const auto& [radius, neighbors] = call.attributes<2>();
  if (point_counts.present() || centre_counts.present()) {
    Operand("centres", centres).rank(2, "[M, 3] when there are counts");
    call.output_views[0] = result(points, {centres.sizes[0], neighbors.as()}, DType::i32);
  } else {
    Operand("centres", centres).rank(3, "[B, M, 3]");
    call.output_views[0] = result(points, {centres.sizes[0], centres.sizes[1], neighbors.as()}, DType::i32);
  }
}

Status run_query(Arguments& call, const Context& context) {
  const auto& [points, centres, point_counts, centre_counts] = call.inputs<4>();
  const auto& [radius] = call.attributes<1>();
  return ball_query(points, centres, {point_counts, centre_counts}, radius.as<float>(), call.output_views[0], context);
}

}  // namespace

Family describe_points() {
  return {
      Operator::points,
      "points",
      {{"furthest_point_sample",
        {floats("points")},
        {integer("picks", 1, 0, kMaxPoints)},
        {indices("output")},
        infer_sample,
        run_sample},
       {"ball_query",
        {floats("points"), floats("centres"), optional(indices("point_counts")), optional(indices("centre_counts"))},
        {real("radius", 1), integer("neighbors", 1, 0, kMaxPoints)},
        {indices("output")},
        infer_query,
        run_query}}};
}

}  // namespace fatops::detail
