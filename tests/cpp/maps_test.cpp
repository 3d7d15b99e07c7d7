#include <algorithm>
#include <set>

#include "fixture.h"
#include "points.h"

namespace fatops::tests {
namespace {

class Maps : public TargetTest {
 protected:
  std::vector<BuiltMap> build(const std::vector<MapRecipe>& recipes) {
    std::vector<BuiltMap> maps(recipes.size());
    run(build_coordinate_maps, recipes.data(), maps.data(), static_cast<int32_t>(maps.size()), memory.allocator());
    return maps;
  }

  static Tensor read(const View& view) {
    const Array host(view.dtype, Device::cpu(), {view.sizes, view.sizes + view.rank});
    check(copy_bytes(host.view().data, Device::cpu(), view.data, view.device, host.bytes()));
    return to_tensor(host);
  }

  ArrayAllocator memory;
};

TEST_P(Maps, AreTheSameBuiltTogetherAsOneByOne) {
  const Array points = to_array(random_points(700, 2, 30, 1), DType::i64, device());
  const Array two = host_table(Tensor({2}, {2, 2})), six = host_table(Tensor({2}, {6, 4})),
              shifts = cube_displacements(2, 3, 2);
  const std::vector<MapRecipe> recipes{{{points, {}, {}}, -1, true},
                                       {{{}, two, {}}, 0, true},
                                       {{{}, six, {}}, 1, true},
                                       {{{}, two, shifts}, 2, true},
                                       {{{}, six, {}}, 3, true}};
  const std::vector<BuiltMap> together = build(recipes);
  std::vector<OwnedCoordinateMap> singly;
  for (size_t index = 0; index < recipes.size(); ++index) {
    CoordinateSource source = recipes[index].source;
    if (recipes[index].parent >= 0) source.coordinates = singly[recipes[index].parent].coordinates;
    const OwnedCoordinateMap& expected = singly.emplace_back(run, source);
    EXPECT_EQ(read(together[index].map.coordinates).values, to_tensor(expected.coordinates).values);
    EXPECT_EQ(read(together[index].indices.unique_index).values, to_tensor(expected.unique_index).values);
    EXPECT_EQ(read(together[index].indices.inverse).values, to_tensor(expected.inverse).values);
    EXPECT_FALSE(together[index].map.count.present());
  }
}

TEST_P(Maps, ArePaddedToACapacityAndCountWhatOverflows) {
  const Array points = to_array(Tensor({5, 2}, {0, 1, 0, 4, 0, 1, 0, 5, 0, -1}), DType::i32, device());
  const Array two = host_table(Tensor({1}, {2}));
  const std::vector<BuiltMap> maps = build({{{points, {}, {}}, -1, true, 9}, {{{}, two, {}}, 0, false, 2}});
  EXPECT_EQ(read(maps[0].map.coordinates).values, (std::vector<double>{0, 1, 0, 4, 0, 5, 0, -1, -1, -1}));
  EXPECT_EQ(read(maps[0].indices.unique_index).values, (std::vector<double>{0, 1, 3, 4, -1}));
  EXPECT_EQ(read(maps[0].map.count).values, (std::vector<double>{4, -1}));
  EXPECT_EQ(read(maps[1].map.coordinates).values, (std::vector<double>{0, 0, 0, 4}));
  EXPECT_EQ(read(maps[1].map.count).values, (std::vector<double>{3, -1}));

  KernelMap kernel;
  const Array shifts = cube_displacements(1, 2);
  run(complete_kernel_map, KernelMapRecipe{maps[0].map, maps[0].map, shifts}, KernelMapParts{true, false, false},
      &kernel, memory.allocator());
  EXPECT_EQ(read(kernel.forward.neighbors).values, (std::vector<double>{0, -1, 1, 2, 2, -1, 3, -1, -1, -1}));
  const std::vector<double> order = read(kernel.forward.order).values;
  EXPECT_EQ(std::multiset<double>(order.begin(), order.end()), (std::multiset<double>{-1, 0, 1, 2, 3}));

  const std::vector<MapRecipe> mixed{{{points, {}, {}}}, {{{}, two, {}}, 0, false, 2}};
  BuiltMap unused[2];
  EXPECT_TRUE(is_rejected(build_coordinate_maps(mixed.data(), unused, 2, memory.allocator(), {}),
                          "every recipe must have a capacity"));
}

// A dense convolution's geometry: output u reads the inputs at u * stride - padding + tap.
TEST_P(Maps, TakeLevelsThatCountTheirOwnCellsWithinBounds) {
  const Tensor points = random_points(150, 2, 9, 3), stride({2}, {2, 3}), bounds({3}, {2, 4, 2});
  const Tensor taps = to_tensor(cube_displacements(2, 3));
  Tensor negated = taps;
  for (double& value : negated.values) value = -value;
  const Array given = to_array(points, DType::i32, device()), host_taps = host_table(taps),
              host_negated = host_table(negated);
  const Array host_stride = host_table(stride), host_bounds = host_table(bounds);
  MapRecipe down{{{}, host_stride, host_negated}, 0, true}, up{{{}, {}, host_taps}, 1};
  down.source.in_cells = down.source.by_batch = true;
  down.source.bounds = host_bounds;
  up.source.multiplier = host_stride;
  const std::vector<BuiltMap> maps = build({{{given, {}, {}}}, down, up});

  // Every cell within the bounds, on the finer grid, and the taps at which it finds an input.
  const Tensor fine = read(maps[0].map.coordinates), coarse = read(maps[1].map.coordinates);
  std::multiset<Point> expected, found;
  for (double batch = 0; batch < 2; ++batch) {  // NOLINT(bugprone-float-loop-counter): whole numbers.
    for (int cell = 0; cell < 8; ++cell) {
      const int x = cell / 2, y = cell % 2;
      const std::vector<double> reads =
          reference_neighbors(Tensor({1, 3}, {batch, 2.0 * x, 3.0 * y}), fine, taps).values;
      if (*std::max_element(reads.begin(), reads.end()) >= 0) expected.insert({batch, 1.0 * x, 1.0 * y});
    }
  }
  Tensor scaled = coarse;
  const Tensor firsts = read(maps[1].indices.unique_index), inverse = read(maps[1].indices.inverse);
  for (int64_t row = 0; row < coarse.sizes[0]; ++row) {
    found.insert(point_at(coarse, row));
    EXPECT_LE(coarse[3 * std::max<int64_t>(row - 1, 0)], coarse[3 * row]);
    EXPECT_EQ(inverse[static_cast<int64_t>(firsts[row])], row);
    for (int axis = 0; axis < 2; ++axis) scaled[3 * row + 1 + axis] *= stride[axis];
  }
  EXPECT_EQ(found, expected);
  const std::vector<double> reached = reference_neighbors(scaled, read(maps[2].map.coordinates), taps).values;
  EXPECT_EQ(std::set<double>(reached.begin(), reached.end()).size(),
            static_cast<size_t>(maps[2].map.coordinates.sizes[0]));
  EXPECT_GE(*std::min_element(reached.begin(), reached.end()), 0);

  KernelMap kernel;
  run(complete_kernel_map, KernelMapRecipe{maps[0].map, maps[1].map, host_taps, host_stride}, KernelMapParts{}, &kernel,
      memory.allocator());
  EXPECT_EQ(read(kernel.forward.neighbors).values, reference_neighbors(scaled, fine, taps).values);
  EXPECT_EQ(read(kernel.backward.neighbors).values, reference_neighbors(fine, scaled, negated).values);
}

TEST_P(Maps, BuildOnlyThePartsOfAKernelMapThatAreWantedAndMissing) {
  const OwnedCoordinateMap rows(run, {to_array(random_points(90, 3, 3, 1), DType::i32, device()), {}, {}});
  for (const int size : {3, 2}) {
    const Array shifts = cube_displacements(3, size);
    KernelMap kernel;
    run(complete_kernel_map, KernelMapRecipe{rows, rows, shifts}, KernelMapParts{true, false, false}, &kernel,
        memory.allocator());
    EXPECT_FALSE(kernel.backward.neighbors.present() || kernel.pairs.counts.present());
    const void* forward = kernel.forward.neighbors.data;
    run(complete_kernel_map, KernelMapRecipe{rows, rows, shifts}, KernelMapParts{}, &kernel, memory.allocator());
    EXPECT_EQ(kernel.forward.neighbors.data, forward);
    EXPECT_EQ(kernel.backward.mirrored, size == 3);
    EXPECT_EQ(kernel.backward.neighbors.data == forward, size == 3);
    EXPECT_EQ(read(kernel.pairs.counts)[size == 3 ? 13 : 0], rows.rows());
  }
}

FATOPS_TEST_ONE_DTYPE(Maps);

}  // namespace
}  // namespace fatops::tests
