#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace fatops::tests {
namespace {

// The values are small multiples of 1/128, so this is exact here and in the kernels, and ties are common.
double squared_distance(const Tensor& a, int64_t row, const Tensor& b, int64_t other_row) {
  double sum = 0;
  for (int64_t axis = 0; axis < 3; ++axis) {
    const double offset = a[3 * row + axis] - b[3 * other_row + axis];
    sum += offset * offset;
  }
  return sum;
}

// In a cube, on a plane, or on so few places that most points have a twin.
Tensor random_cloud(Draw& draw, const Sizes& sizes) {
  const double reach = draw.one_of({2.0, 2.0, 1.0 / 64});
  Tensor cloud = random_tensor(sizes, draw.between(0, 1 << 20), -reach, reach);
  const bool is_flat = draw.one_in(3);
  for (int64_t index = 2; is_flat && index < cloud.count(); index += 3) cloud[index] = 1;
  if (cloud.count() > 3 && draw.one_in(3)) put_non_finite(cloud, draw.between(0, 100));
  return cloud;
}

class Points : public TargetTest {
 protected:
  void expect_furthest(const Tensor& points, int64_t picks) {
    const int64_t batch = points.sizes[0], count = points.sizes[1];
    Tensor expected({batch, picks});
    for (int64_t item = 0; item < batch; ++item) {
      std::vector<double> distances(count);
      for (int64_t row = 0; row < count; ++row) {
        distances[row] =
            std::isnan(squared_distance(points, item * count + row, points, item * count + row)) ? 0 : 1e10;
      }
      for (int64_t pick = item * picks + 1; pick < (item + 1) * picks; ++pick) {
        const int64_t last = item * count + static_cast<int64_t>(expected[pick - 1]);
        for (int64_t row = 0; row < count; ++row) {
          distances[row] = std::fmin(distances[row], squared_distance(points, item * count + row, points, last));
        }
        expected[pick] = static_cast<double>(std::max_element(distances.begin(), distances.end()) - distances.begin());
      }
    }
    const Operand result = output(expected.sizes, DType::i32);
    run(furthest_point_sample, input(points), result);
    EXPECT_EQ(to_tensor(result).values, expected.values);
  }
};

TEST_P(Points, SamplingMatchesOnRandomProblems) {
  for_each_trial({"teams"}, [&](Draw& draw) {
    const int count = draw.size(1200) + (draw.one_in(3) ? 2048 : 0);
    expect_furthest(random_cloud(draw, {draw.between(1, 2), count, 3}), draw.between(1, 45));
  });
}

TEST_P(Points, BallQueryMatchesOnRandomProblems) {
  for_each_trial({}, [&](Draw& draw) {
    const bool is_stacked = draw.one_in(2);
    const int64_t batch = draw.between(1, 3), neighbors = draw.size(70);
    const float radius = draw.one_of({0.0F, 0.03125F, 0.25F, 0.5F, 8.0F});
    Tensor point_counts({batch}), centre_counts({batch});
    Sizes point_sizes{0, 3}, centre_sizes{0, 3};
    for (int64_t item = 0; item < batch; ++item) {
      const bool is_own = is_stacked || item == 0;
      point_sizes[0] += point_counts[item] = is_own ? draw.size(5000) - 1 : point_counts[0];
      centre_sizes[0] += centre_counts[item] = is_own ? draw.size(20) - 1 : centre_counts[0];
    }
    if (!is_stacked)
      point_sizes = {batch, point_sizes[0] / batch, 3}, centre_sizes = {batch, centre_sizes[0] / batch, 3};
    const Tensor points = random_cloud(draw, point_sizes), centres = random_cloud(draw, centre_sizes);

    std::vector<double> expected;
    for (int64_t item = 0, start = 0, centre = 0; item < batch; start += point_counts[item++]) {
      for (const int64_t end = centre + centre_counts[item]; centre < end; ++centre) {
        std::vector<double> hits;
        for (int row = 0; row < point_counts[item]; ++row) {
          if (squared_distance(points, start + row, centres, centre) < radius * radius) hits.push_back(row);
        }
        hits.resize(neighbors, hits.empty() ? -1 : +hits[0]);
        expected.insert(expected.end(), hits.begin(), hits.end());
      }
    }
    centre_sizes.back() = neighbors;
    const Operand result = output(centre_sizes, DType::i32);
    const Operand counts[] = {input(point_counts, DType::i32), input(centre_counts, DType::i64)};
    run(ball_query, input(points), input(centres), is_stacked ? CloudCounts{counts[0], counts[1]} : CloudCounts{},
        radius, result);
    EXPECT_EQ(to_tensor(result).values, expected);
  });
}

FATOPS_TEST_EVERY_DTYPE(Points);

class PointsInFp32 : public Points {};

TEST_P(PointsInFp32, SamplesALargeCloud) { expect_furthest(random_tensor({1, 13000, 3}, 1), 60); }

TEST_P(PointsInFp32, BadCountsAreRefusedOnTheHostAndHarmlessOnAGpu) {
  const Operand rows = input(Tensor({3, 3})), result = output({3, 2}, DType::i32);
  const Operand many = input(Tensor({2}, {-5, 1e9}), DType::i32), few = input(Tensor({2}, {1, 1}), DType::i32);
  if (device().is_cuda()) {
    run(ball_query, rows, rows, CloudCounts{many, few}, 1.0F, result);
    EXPECT_EQ(to_tensor(result).values, (std::vector<double>{-1, -1, 0, 1, -1, -1}));
  } else {
    EXPECT_TRUE(
        is_rejected(ball_query(rows, rows, {many, few}, 1, result, {}), "point_counts must be between 0 and 3"));
    EXPECT_TRUE(is_rejected(ball_query(rows, rows, {few, few}, 1, result, {}), "must add up to the 3 rows, got 2"));
  }
}

TEST_P(PointsInFp32, NamesTheWrongArgument) {
  const Operand points = output({1, 4, 3}), picks = output({1, 2}, DType::i32), rows = output({1, 4, 2}, DType::i32);
  EXPECT_TRUE(is_rejected(furthest_point_sample(output({1, 4, 2}), picks, {}), "points must have shape [any, any, 3]"));
  EXPECT_TRUE(is_rejected(furthest_point_sample(output({1, 0, 3}), picks, {}), "points in a cloud must be between 1"));
  EXPECT_TRUE(
      is_rejected(ball_query(points, output({2, 4, 3}), {}, 1, rows, {}), "centres must have shape [1, any, 3]"));
  EXPECT_TRUE(is_rejected(ball_query(points, points, {}, -1, rows, {}), "radius must be finite and at least 0"));
}

FATOPS_TEST_ONE_DTYPE(PointsInFp32);

}  // namespace
}  // namespace fatops::tests
