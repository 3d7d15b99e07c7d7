#include "fatops/points.h"

#include "core/checks.h"
#include "points/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::points;

void check_rows(const char* name, const View& view, bool is_stacked) {
  const Operand operand(name, view);
  if (is_stacked) {
    operand.floating().rank(2, "[N, 3] when there are counts").shape({kAnySize, 3});
  } else {
    operand.floating().rank(3, "[B, N, 3]").shape({kAnySize, kAnySize, 3});
  }
  expect_in_range(text("the number of ", name).c_str(), view.count() / 3, 0, kMaxPoints);
}

const Point* as_points(Call& call, const View& view) { return static_cast<Point*>(call.input(view, DType::f32).data); }

void check_counts(const char* name, const View& counts, int64_t batch, const View& rows) {
  Operand(name, counts).integer().rank(1, "[B]").shape({batch}).on(rows.device);
  if (counts.device.is_cuda()) return;
  int64_t sum = 0;
  for (int64_t item = 0; item < batch; ++item) {
    const int64_t count = Counts{counts.data, counts.dtype == DType::i64}[item * counts.strides[0]];
    expect_in_range(name, count, 0, rows.sizes[0]);
    sum += count;
  }
  if (sum != rows.sizes[0]) reject(name, " must add up to the ", rows.sizes[0], " rows, got ", sum);
}

Clouds clouds_of(Call& call, const View& rows, const View& counts) {
  const Point* data = as_points(call, rows);
  return {data, static_cast<int>(rows.count() / 3), {call.input(counts).data, counts.dtype == DType::i64}};
}

}  // namespace

Status furthest_point_sample(const View& points, const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    check_rows("points", points, false);
    const int64_t batch = points.sizes[0], count = points.sizes[1];
    Operand("output", output).dtype(DType::i32).shape({batch, kAnySize}).on(points.device).writable();
    expect_in_range("the number of clouds", batch, 0, kMaxClouds);
    expect_in_range("the number of picks", output.sizes[1], 0, kMaxPoints);
    expect_in_range("the number of points in a cloud", count, output.count() > 0 ? 1 : 0, kMaxSampled);

    Call call(function, Operator::points, points, context);
    const Sampling problem{as_points(call, points), output.count() > 0 ? static_cast<int>(batch) : 0,
                           static_cast<int>(count), static_cast<int>(output.sizes[1]),
                           static_cast<int32_t*>(call.output(output).data)};
    return call.run([&](auto isa) { sample_cpu<isa>(problem, call); }, [&] { sample_cuda(problem, call); });
  });
}

Status ball_query(const View& points, const View& centres, const CloudCounts& counts, float radius, const View& output,
                  const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const bool is_stacked = counts.points.present() || counts.centres.present();
    check_rows("points", points, is_stacked);
    check_rows("centres", centres, is_stacked);
    Operand("centres", centres).on(points.device);
    const int64_t batch = is_stacked ? counts.points.sizes[0] : points.sizes[0];
    expect_in_range("the number of clouds", batch, 0, kMaxClouds);
    const Operand result("output", output);
    if (is_stacked) {
      check_counts("point_counts", counts.points, batch, points);
      check_counts("centre_counts", counts.centres, batch, centres);
      if (batch == 0 && centres.count() > 0) reject("centre_counts must have a count for each cloud, got none");
      result.shape({centres.sizes[0], kAnySize});
    } else {
      Operand("centres", centres).shape({batch, kAnySize, 3});
      result.shape({batch, centres.sizes[1], kAnySize});
    }
    result.dtype(DType::i32).on(points.device).writable();
    const int64_t neighbors = output.sizes[output.rank - 1];
    expect_in_range("neighbors", neighbors, 0, kMaxPoints);
    if (!(radius >= 0 && radius <= FLT_MAX)) reject("radius must be finite and at least 0, got ", radius);

    Call call(function, Operator::points, points, context);
    const BallQuery problem{clouds_of(call, points, counts.points),
                            clouds_of(call, centres, counts.centres),
                            static_cast<int>(batch),
                            radius,
                            static_cast<int>(neighbors),
                            static_cast<int32_t*>(call.output(output).data)};
    return call.run([&](auto isa) { query_cpu<isa>(problem, call); }, [&] { query_cuda(problem, call); });
  });
}

}  // namespace fatops
