#include <algorithm>
#include <cmath>
#include <numeric>

#include "fixture.h"
#include "points.h"

namespace fatops::tests {
namespace {

// The unique points in order of first occurrence.
void expect_map_of(const Tensor& points, const OwnedCoordinateMap& map) {
  std::map<Point, double> rows;
  Tensor unique({0, points.sizes[1]}), first(Sizes{0}), inverse({points.sizes[0]});
  for (int64_t index = 0; index < points.sizes[0]; ++index) {
    const auto [entry, is_new] = rows.emplace(point_at(points, index), rows.size());
    inverse[index] = entry->second;
    if (!is_new) continue;
    unique.values.insert(unique.values.end(), entry->first.begin(), entry->first.end());
    first.values.push_back(static_cast<double>(index));
    unique.sizes[0] = ++first.sizes[0];
  }
  EXPECT_TRUE(is_close(map.coordinates, unique));
  EXPECT_TRUE(is_close(map.unique_index, first));
  EXPECT_TRUE(is_close(map.inverse, inverse));
}

// Rows by the rank of their neighbour mask, whose highest bits are the longest displacements, and then by their number.
std::vector<int32_t> in_gray_code_order(const Tensor& neighbors, const Tensor& displacements) {
  const int64_t rows = neighbors.sizes[0], volume = neighbors.sizes[1], axes = displacements.sizes[1];
  std::vector<std::pair<double, int64_t>> by_length(volume);
  for (int64_t index = 0; index < displacements.count(); ++index) {
    by_length[index / axes].first += volume <= 32 ? std::abs(displacements[index]) : 0;
    by_length[index / axes].second = index / axes;
  }
  std::sort(by_length.begin(), by_length.end());
  std::vector<uint32_t> ranks(rows);
  for (int64_t row = 0; row < rows; ++row) {
    uint32_t mask = 0;
    for (int64_t bit = 0; bit < volume; ++bit)
      mask |= neighbors[row * volume + by_length[bit].second] < 0 ? 0 : 1U << bit % 32;
    for (; mask != 0; mask >>= 1) ranks[row] ^= mask;
  }
  std::vector<int32_t> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return ranks[a] < ranks[b]; });
  return order;
}

class Coordinates : public TargetTest {
 protected:
  OwnedCoordinateMap map_of(const Tensor& points, const Array& cell = {}, const Array& displacements = {}) {
    return {run, {to_array(points, DType::i32, device()), cell, displacements}};
  }

  void expect_neighbors(const OwnedCoordinateMap& from, const OwnedCoordinateMap& to, const Array& displacements) {
    const int64_t rows = from.rows(), volume = displacements.view().sizes[0], capacity = to.rows();
    const Operand neighbors = output({rows, volume}, DType::i32), order = output({rows}, DType::i32);
    run(find_neighbors, from.coordinates, to, displacements, NeighborTable{neighbors, order});
    const Tensor expected =
        reference_neighbors(to_tensor(from.coordinates), to_tensor(to.coordinates), to_tensor(displacements));
    EXPECT_TRUE(is_close(neighbors, expected));
    EXPECT_EQ(order.dense().to_host<int32_t>(), in_gray_code_order(expected, to_tensor(displacements)));

    const Operand inputs = output({volume, capacity}, DType::i32), outputs = output({volume, capacity}, DType::i32);
    const Operand counts = output({volume}, DType::i32);
    run(list_pairs, neighbors, PairLists{inputs, outputs, counts});
    const Tensor got_inputs = to_tensor(inputs), got_outputs = to_tensor(outputs), got_counts = to_tensor(counts);
    for (int64_t offset = 0; offset < volume; ++offset) {
      int64_t count = 0;
      for (int64_t row = 0; row < rows; ++row) {
        if (expected[row * volume + offset] < 0) continue;
        ASSERT_EQ(got_inputs[offset * capacity + count], expected[row * volume + offset]) << "offset " << offset;
        ASSERT_EQ(got_outputs[offset * capacity + count], row) << "offset " << offset;
        ++count;
      }
      EXPECT_EQ(got_counts[offset], count) << "offset " << offset;
    }
  }
};

TEST_P(Coordinates, KeepsTheFirstOfEachPointInAnyDimension) {
  for (const int64_t dimension : {1, 2, 3, 4, 7}) {
    for (const int64_t count : {0, 1, 5000}) {
      SCOPED_TRACE(testing::Message() << count << " points in dimension " << dimension);
      const Tensor points = random_points(count, dimension, 6, 1);
      expect_map_of(points, map_of(points));
    }
  }
}

TEST_P(Coordinates, TakesStridedInt64Points) {
  const Tensor points = random_points(300, 3, 4, 1);
  const Array columns = to_array(reversed_axes(points), DType::i64, device());
  expect_map_of(points, OwnedCoordinateMap(run, {reversed_axes(columns), {}, {}}));
}

TEST_P(Coordinates, AStridedMapRoundsDownAndLeavesTheBatchAlone) {
  const Tensor points = random_points(2000, 3, 12, 1);
  const Point cell{1, 2, 3, 4};
  Tensor rounded = points;
  for (int64_t index = 0; index < points.count(); ++index) {
    rounded[index] = std::floor(points[index] / cell[index % 4]) * cell[index % 4];
  }
  expect_map_of(rounded, map_of(points, host_table({{3}, {2, 3, 4}})));
}

TEST_P(Coordinates, AGeneratedMapDropsTheSumsBetweenCells) {
  const OwnedCoordinateMap map = map_of({{2, 2}, {0, -1, 0, 1}}, host_table({{1}, {2}}), cube_displacements(1, 3));
  EXPECT_TRUE(is_close(map.coordinates, {{3, 2}, {0, -2, 0, 0, 0, 2}}));
  EXPECT_TRUE(is_close(map.inverse, {{6}, {0, -1, 1, 1, -1, 2}}));
}

TEST_P(Coordinates, APrunedMapKeepsTheOrder) {
  const Array points = to_array({{4, 2}, {0, 7, 0, 5, 1, 3, 0, 1}}, DType::i32, device());
  const uint8_t flags[] = {1, 0, 2, 1};
  const Array dense = Array::from_host(flags, DType::u8, device(), {4});
  Draw draw(0);
  for (const Operand& keep : {Operand(dense), Operand(dense, Layout::shifted, draw)}) {
    const OwnedCoordinateMap map(run, {points, {}, {}, {}, keep});
    EXPECT_TRUE(is_close(map.coordinates, {{3, 2}, {0, 7, 1, 3, 0, 1}}));
    EXPECT_TRUE(is_close(map.inverse, {{4}, {0, -1, 1, 2}}));
  }
}

TEST_P(Coordinates, VoxelisesRealPointsButNotTheirBatch) {
  const Array size = to_array({{2}, {0.5, 2}}, DType::f64, Device::cpu());
  for (const DType type : {DType::f16, DType::f32, DType::f64}) {
    const Array points = to_array({{3, 3}, {1, -0.25, 3.5, 1, 1.25, -4, 1, -0.5, 2}}, type, device());
    const OwnedCoordinateMap map(run, {points, {}, {}, size});
    EXPECT_TRUE(is_close(map.coordinates, {{2, 3}, {1, -1, 1, 1, 2, -2}}));
    EXPECT_TRUE(is_close(map.inverse, {{3}, {0, 1, 0}}));
  }
  EXPECT_THROW(OwnedCoordinateMap(run, {output({1, 3}), {}, {}, size}), Exception);
}

TEST_P(Coordinates, LocatesCellsAndWeighsTheirCorners) {
  const OwnedCoordinateMap map = map_of({{4, 3}, {0, -2, 0, 0, 0, 0, 0, 0, 4, 1, 0, 0}});
  const Operand points = input({{3, 3}, {0, -0.5, 1, 0.75, 1, 3, 0, 0x1p31, 0}});
  const Operand cells = output({3, 1}, DType::i32), corners = output({3, 4}, DType::i32), weights = output({3, 4});
  run(locate_points, points, map, host_table({{2}, {2, 4}}), cells, View{});
  EXPECT_TRUE(is_close(cells, {{3, 1}, {0, 3, -1}}));
  run(locate_points, points, map, host_table({{2}, {0, 0}}), cells, View{});
  EXPECT_TRUE(is_close(cells, {{3, 1}, {1, 3, -1}}));
  run(locate_points, points, map, host_table({{2}, {2, 4}}), corners, weights);
  EXPECT_TRUE(is_close(corners, {{3, 4}, {0, 1, -1, 2, 3, -1, -1, -1, -1, -1, -1, -1}}));
  EXPECT_TRUE(is_close(weights, {{3, 4}, {0.1875, 0.5625, 0, 0.1875, 0.125, 0, 0, 0, 0, 0, 0, 0}}));
}

TEST_P(Coordinates, NothingWrapsRoundTheEndsOfInt32) {
  const OwnedCoordinateMap map = map_of({{2, 2}, {0, INT32_MAX, 0, INT32_MIN}});
  const Operand neighbors = output({2, 3}, DType::i32), order = output({2}, DType::i32);
  run(find_neighbors, map.coordinates, map, cube_displacements(1, 3), NeighborTable{neighbors, order});
  EXPECT_TRUE(is_close(neighbors, {{2, 3}, {-1, 0, -1, -1, 1, -1}}));
}

TEST_P(Coordinates, FindsNeighborsAndListsTheirPairs) {
  expect_neighbors(map_of(random_points(1500, 3, 7, 1)), map_of(random_points(900, 3, 7, 2)), cube_displacements(3, 3));
}

// A GPU sorts 4096 rows in a block. Most of these have one of a few masks.
TEST_P(Coordinates, OrdersTheRowsOfSeveralBlocks) {
  const OwnedCoordinateMap map = map_of(random_points(13000, 3, 25, 1));
  expect_neighbors(map, map, cube_displacements(3, 3));
}

// The ends of int32 cut bricks in two, and are 2 apart modulo 2 ^ 32.
TEST_P(Coordinates, ALongSearchMatchesAtTheEndsOfInt32) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU indexes bricks";
  Tensor points = random_points(6300, 3, 20, 1);
  const double ends[] = {0, INT32_MAX - 1, 0, 0, 0, INT32_MIN, 0, 0, 0, INT32_MIN + 2, 0, 0};
  std::copy(std::begin(ends), std::end(ends), points.values.begin());
  const OwnedCoordinateMap map = map_of(points);
  ASSERT_GT(map.rows() * 343, 1 << 21);
  expect_neighbors(map, map, cube_displacements(3, 7, 2));
}

// The widths are the most that two bricks cover, that a block has room for, and that a byte can count; and one more.
TEST_P(Coordinates, FindsNeighborsInWindowsOfAnyShapeAndPlace) {
  Draw draw(0);
  for (const Sizes& widths : {Sizes{1, 1, 1}, Sizes{5, 5, 5}, Sizes{6, 6, 6}, Sizes{14, 2, 9}, Sizes{25, 25, 25},
                              Sizes{26, 25, 25}, Sizes{2, 253, 1}, Sizes{2, 254, 1}}) {
    for (const int centre : {0, INT32_MIN + 8, INT32_MAX - 8}) {
      SCOPED_TRACE(testing::PrintToString(widths) + " round " + std::to_string(centre));
      const int steps[] = {1, draw.between(1, 3), draw.one_of({1, 2, 5})};
      const int below = centre > 0 ? static_cast<int>(widths[1]) - 2 : 2;
      Tensor points = random_points(300, 3, 8, static_cast<int>(widths[0])),
             displacements({widths[1] > 9 ? 400 : 70, 3});
      for (int64_t row = 0; row < points.sizes[0]; ++row) points[4 * row + 2] += centre;
      for (int index = 0; index < displacements.count(); ++index) {
        const int axis = index % 3, last = static_cast<int>(widths[axis]) - 1;
        const int place = index < 3 ? 0 : index < 6 ? last : draw.between(0, last);
        displacements[index] = (place - (axis == 1 ? below : 1 + axis)) * steps[axis];
      }
      const OwnedCoordinateMap map = map_of(points);
      for_each_variant({"few_lookups"}, [&] { expect_neighbors(map, map, host_table(displacements)); });
    }
  }
}

TEST_P(Coordinates, RowsThatTheTableLacksAreNobodysNeighbors) {
  const OwnedCoordinateMap map = map_of({{2, 4}, {-1, -1, -1, 0, -1, -1, -1, 0}});
  const Array padded = to_array({{3, 4}, {-1, -1, -1, 0, -1, -1, -1, -1, -1, -1, -1, 0}}, DType::i32, device());
  Tensor expected({1, 27});
  std::fill(expected.values.begin(), expected.values.end(), -1);
  expected[13] = 0;
  for_each_variant({"few_lookups"}, [&] {
    const Operand neighbors = output({1, 27}, DType::i32), order = output({1}, DType::i32);
    run(find_neighbors, map.coordinates, CoordinateMap{padded, map.table}, cube_displacements(3, 3),
        NeighborTable{neighbors, order});
    EXPECT_TRUE(is_close(neighbors, expected));
  });
}

TEST_P(Coordinates, MatchesOnRandomProblems) {
  for_each_trial({"few_lookups"}, [&](Draw& draw) {
    const int dimension = draw.one_of({1, 2, 3, 3, 3, 4}), radius = draw.size(200 / (dimension * dimension));
    const Tensor points = random_points(draw.size(1500), dimension, radius, 1);
    const OwnedCoordinateMap map(run, {input(points, draw.one_of({DType::i32, DType::i64})), {}, {}});
    expect_map_of(points, map);
    const OwnedCoordinateMap other = map_of(random_points(draw.size(1500), dimension, radius, 2));
    const int size = dimension == 3 ? draw.one_of({1, 2, 3, 3, 4, 6, 7}) : draw.one_of({1, 2, 3, 3});
    expect_neighbors(map, other, cube_displacements(dimension, size, draw.between(1, 3)));
  });
}

TEST_P(Coordinates, RefusesPointsBeyondInt32AndNegativeCells) {
  const auto error_of = [&](const CoordinateSource& source) -> std::string {
    try {
      return "no error, and rows: " + std::to_string(OwnedCoordinateMap(run, source).rows());
    } catch (const Exception& error) {
      EXPECT_EQ(error.code(), Code::invalid_argument);
      return error.what();
    }
  };
  const Array far = to_array({{1, 2}, {0, 0x1p31}}, DType::i64, device());
  EXPECT_TRUE(mentions(error_of({far, {}, {}}), {"coordinates", "int32"}));
  EXPECT_TRUE(mentions(error_of({far, host_table({{1}, {-1}}), {}}), {"cell", "got -1"}));
}

FATOPS_TEST_ONE_DTYPE(Coordinates);

TEST(CubeDisplacements, CentresOddSizesAndRunsTheFirstAxisFastest) {
  EXPECT_TRUE(is_close(cube_displacements(1, 3, 2), {{3, 1}, {-2, 0, 2}}));
  EXPECT_TRUE(is_close(cube_displacements(2, 2), {{4, 2}, {0, 0, 1, 0, 0, 1, 1, 1}}));
  EXPECT_THROW(cube_displacements(0, 3), std::invalid_argument);
  EXPECT_THROW(cube_displacements(64, 3), std::invalid_argument);
}

}  // namespace
}  // namespace fatops::tests
