#include <cmath>
#include <complex>
#include <numeric>

#include "fixture.h"

namespace fatops::tests {
namespace {

using Polygon = std::vector<std::complex<double>>;

const double* row_of(const Tensor& boxes, int64_t index) { return boxes.values.data() + index * boxes.sizes.back(); }

// Counter-clockwise, or empty for a box that overlaps nothing.
Polygon outline(const Tensor& boxes, int64_t index, bool ignore_angle = false) {
  const int64_t columns = boxes.sizes[1];
  const double* row = row_of(boxes, index);
  std::complex<double> centre(row[0], row[1]), half(row[columns / 2] / 2, row[columns / 2 + 1] / 2);
  if (columns == 4) half -= centre / 2.0, centre += half;
  const double angle = columns == 4 || ignore_angle ? 0 : row[columns - 1];
  if (!(half.real() > 0 && half.imag() > 0) || !std::isfinite(std::norm(centre) + std::norm(half) + angle)) return {};
  Polygon corners{std::conj(half), half, -std::conj(half), -half};
  for (auto& corner : corners) corner = centre + corner * std::polar(1.0, angle);
  return corners;
}

double area_of(const Polygon& polygon) {
  double twice = 0;
  for (size_t index = 2; index < polygon.size(); ++index) {
    twice += (std::conj(polygon[index - 1] - polygon[0]) * (polygon[index] - polygon[0])).imag();
  }
  return twice / 2;
}

// Clips `a` with each side of `b`.
double overlap_of(const Polygon& a, const Polygon& b, OverlapMeasure measure) {
  if (a.empty() || b.empty()) return 0;
  Polygon clipped = a;
  for (size_t side = 0; side < 4; ++side) {
    const auto height = [&](auto point) { return ((point - b[side]) * std::conj(b[(side + 1) % 4] - b[side])).imag(); };
    Polygon inside;
    for (size_t index = 0; index < clipped.size(); ++index) {
      const auto from = clipped[index], to = clipped[(index + 1) % clipped.size()];
      if (height(from) >= 0) inside.push_back(from);
      if ((height(from) >= 0) != (height(to) >= 0)) {
        inside.push_back(from + (to - from) * height(from) / (height(from) - height(to)));
      }
    }
    clipped = inside;
  }
  const double shared = area_of(clipped);
  if (measure == OverlapMeasure::area) return shared;
  return shared / (measure == OverlapMeasure::iof ? area_of(a) : area_of(a) + area_of(b) - shared);
}

// Values that every dtype holds. Some boxes share a centre, a side or an angle with the one before, and some are empty.
Tensor random_boxes(Draw& draw, Sizes sizes, double longest_side) {
  Tensor boxes = random_tensor(sizes, draw.between(0, 1 << 20));
  const int64_t columns = sizes.back();
  for (int64_t index = 0; index < boxes.count(); ++index) {
    const int64_t column = index % columns;
    const bool is_side = column >= columns / 2 && column < columns - 1;
    const double side = draw.between(2, static_cast<int>(longest_side * 64)) / 64.0;
    if (is_side) boxes[index] = side;
    if (columns == 4 && column >= 2) boxes[index] = std::min(boxes[index - 2] + side, 2.0);
    if (index >= columns && draw.one_in(4)) boxes[index] = boxes[index - columns];
    if (draw.one_in(300)) boxes[index] = draw.one_of<double>({0, -1, NAN, INFINITY});
  }
  return boxes;
}

class Boxes : public TargetTest {
 protected:
  // The verdicts on pairs within rounding of the threshold could go either way, so the result is checked, not compared.
  void expect_greedy(const Tensor& boxes, const Tensor* scores, const NmsParams& params) {
    const int64_t size = boxes.sizes[0];
    const Operand keep = output({size}, DType::i64), count = output({1}, DType::i64);
    const Operand given_scores = scores != nullptr ? input(*scores) : Operand{};
    run(nms, input(boxes), given_scores, params, keep, count);
    std::vector<int64_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    const auto rank = [&](int64_t index) {
      return std::isnan((*scores)[index]) ? std::pair{1, 0.0} : std::pair{0, (*scores)[index]};
    };
    if (scores != nullptr)
      std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return rank(a) > rank(b); });

    const Tensor got = to_tensor(keep);
    std::vector<Polygon> kept;
    for (const int64_t index : order) {
      const Polygon own = outline(boxes, index, params.ignore_angle);
      double most = 0;
      for (const Polygon& other : kept) most = std::max(most, overlap_of(own, other, OverlapMeasure::iou));
      const bool is_kept = got[static_cast<int64_t>(kept.size())] == static_cast<double>(index);
      ASSERT_LE((is_kept ? 1 : -1) * (most - params.threshold), 1e-5) << "box " << index << " has an IoU of " << most;
      if (is_kept) kept.push_back(own);
    }
    EXPECT_EQ(to_tensor(count)[0], kept.size());
    EXPECT_EQ(std::count(got.values.begin(), got.values.end(), -1), size - static_cast<int64_t>(kept.size()));
  }
};

TEST_P(Boxes, OverlapMatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const BoxOverlapParams params{draw.one_of({OverlapMeasure::iou, OverlapMeasure::iof, OverlapMeasure::area}),
                                  draw.one_in(4)};
    const int64_t rows = draw.size(140), columns = params.paired ? rows : draw.size(70);
    const Tensor a = random_boxes(draw, {rows, draw.one_of({5, 7})}, 2);
    const Tensor b = draw.one_in(4) && rows == columns ? a : random_boxes(draw, {columns, draw.one_of({5, 7})}, 2);
    Tensor expected(params.paired ? Sizes{rows} : Sizes{rows, columns});
    for (int64_t pair = 0; pair < expected.count(); ++pair) {
      expected[pair] =
          overlap_of(outline(a, params.paired ? pair : pair / columns), outline(b, pair % columns), params.measure);
    }
    const Operand result = output(expected.sizes);
    run(box_overlap, input(a), input(b), params, result);
    // Small overlaps keep the absolute error of the corners, which `is_close` has no allowance for.
    const double rounding = size_of(dtype()) == 2 ? 0x1p-8 : 0;
    const Tensor got = to_tensor(result);
    for (int64_t pair = 0; pair < got.count(); ++pair) {
      ASSERT_NEAR(got[pair], expected[pair], 1e-5 + rounding * expected[pair]) << "pair " << pair;
    }
  });
}

TEST_P(Boxes, NmsMatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const int64_t size = draw.size(draw.one_in(8) ? 700 : 200);
    Tensor scores = random_tensor({size}, draw.between(0, 1000));
    if (size > 3 && draw.one_in(2)) put_non_finite(scores, 1);
    const NmsParams params{draw.one_of({0.0F, 0.01F, 0.1F, 0.3F}), draw.one_in(3)};
    expect_greedy(random_boxes(draw, {size, draw.one_of({4, 5, 7})}, 2), draw.one_in(3) ? nullptr : &scores, params);
  });
}

TEST_P(Boxes, PointsInBoxesMatchOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const int64_t batch = draw.between(1, 3), count = draw.size(draw.one_in(4) ? 2500 : 200);
    const int64_t box_count = draw.size(count > 200 ? 8 : 150);
    const PointsInBoxesParams params{draw.one_of({0.0F, 0.01F}), draw.one_in(2)};
    const Tensor points = random_tensor({batch, count, 3}, 1), boxes = random_boxes(draw, {batch, box_count, 7}, 2);
    const Operand mask = output({batch, box_count, count}, DType::i32), first = output({batch, count}, DType::i32);
    run(points_in_boxes_mask, input(points), input(boxes), params, mask);
    run(points_in_boxes, input(points), input(boxes), params, first);
    const Tensor got = to_tensor(mask);
    Tensor owners({batch, count}, std::vector<double>(batch * count, -1));
    for (int64_t index = got.count() - 1; index >= 0; --index) {
      const int64_t at = index / count / box_count * count + index % count;
      const double *box = row_of(boxes, index / count), *point = row_of(points, at);
      const double dx = point[0] - box[0], dy = point[1] - box[1], cos = std::cos(box[6]), sin = std::sin(box[6]);
      const double spare_u = box[3] / 2 + params.margin - std::abs(dx * cos + dy * sin);
      const double spare_v = box[4] / 2 + params.margin - std::abs(dy * cos - dx * sin);
      const bool is_level = std::abs(point[2] - box[2] - (params.z_is_bottom ? box[5] / 2 : 0)) <= box[5] / 2;
      const double slack = got[index] == 1 ? -1e-6 : 1e-6;
      ASSERT_EQ(got[index], is_level && spare_u > slack && spare_v > slack) << "at " << index;
      if (got[index] == 1) owners[at] = static_cast<double>(index / count % box_count);
    }
    EXPECT_EQ(to_tensor(first).values, owners.values);
  });
}

FATOPS_TEST_EVERY_DTYPE(Boxes);

class BoxesInFp32 : public Boxes {};

TEST_P(BoxesInFp32, NmsFollowsAChainThroughSeveralBands) {
  // Each box overlaps only its neighbours, so every verdict depends on all those before it. The first box is alone.
  constexpr int64_t kSize = 4200;
  Tensor boxes({kSize, 5}), expected({kSize}, std::vector<double>(kSize, -1));
  for (int64_t index = 0; index < kSize; ++index) {
    const bool is_chained = index < 70 || index % 512 > 490 || index % 512 < 20;
    const double row[] = {static_cast<double>(index), index > 0 && is_chained ? 0.0 : 3.0 * (1 + index % 2), 1.5, 1, 0};
    std::copy_n(row, 5, &boxes[5 * index]);
  }
  int64_t kept = 0;
  for (int64_t index = 0; index < kSize; ++index) {
    const bool follows_kept = kept > 0 && expected[kept - 1] == static_cast<double>(index - 1);
    if (!follows_kept || boxes[5 * index + 1] != boxes[5 * index - 4]) expected[kept++] = static_cast<double>(index);
  }
  const Operand keep = output({kSize}, DType::i64), count = output({1}, DType::i64);
  run(nms, input(boxes), View{}, NmsParams{0.1F}, keep, count);
  EXPECT_EQ(to_tensor(keep).values, expected.values);
  EXPECT_EQ(to_tensor(count)[0], kept);
}

TEST_P(BoxesInFp32, TakesNoBoxes) {
  expect_greedy(Tensor({0, 5}), nullptr, {});
  run(box_overlap, output({3, 5}), output({0, 7}), BoxOverlapParams{}, output({3, 0}));
  const Operand first = output({1, 2}, DType::i32);
  run(points_in_boxes, input(Tensor({1, 2, 3})), output({1, 0, 7}), PointsInBoxesParams{}, first);
  EXPECT_EQ(to_tensor(first).values, std::vector<double>(2, -1));
}

TEST_P(BoxesInFp32, NamesTheWrongArgument) {
  const Operand boxes = output({3, 5}), keep = output({3}, DType::i64), count = output({1}, DType::i64);
  EXPECT_TRUE(is_rejected(box_overlap(boxes, output({3, 4}), {}, boxes, {}), "b must have shape [N, 5 or 7], got"));
  EXPECT_TRUE(is_rejected(box_overlap(boxes, boxes, {}, boxes, {}), "output must have shape [3, 3], got [3, 5]"));
  EXPECT_TRUE(is_rejected(nms(boxes, output({2}), {}, keep, count, {}), "scores must have shape [3], got [2]"));
  EXPECT_TRUE(is_rejected(nms(boxes, {}, {NAN}, keep, count, {}), "threshold must be at least 0"));
  EXPECT_TRUE(is_rejected(points_in_boxes(output({1, 2, 3}), output({2, 1, 7}), {}, keep, {}),
                          "boxes must have shape [1, any, 7], got [2, 1, 7]"));
}

FATOPS_TEST_ONE_DTYPE(BoxesInFp32);

}  // namespace
}  // namespace fatops::tests
