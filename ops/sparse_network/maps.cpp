#include "fatops/maps.h"

#include <algorithm>

#include "coordinates/calls.h"
#include "core/checks.h"
#include "sparse_network/map_cache.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::network;

int64_t rows_of(const char* name, const CoordinateMap& map) {
  Operand(name, map.coordinates).dtype(DType::i32).rank(2, "[rows, 1 + D]");
  expect_in_range("the number of points", map.coordinates.sizes[0], 0, kMaxPoints);
  expect_in_range("the columns of a map", map.coordinates.sizes[1], 2, coordinates::kMaxColumns);
  return map.coordinates.sizes[0];
}

// Whether the forward table, read from its last column to its first, is the backward one.
bool is_own_mirror(const KernelMapRecipe& recipe) {
  if (recipe.stride.present() || recipe.input.table.data != recipe.output.table.data ||
      recipe.input.coordinates.sizes[0] != recipe.output.coordinates.sizes[0])
    return false;
  const auto* values = static_cast<const int64_t*>(recipe.displacements.data);
  const int64_t volume = recipe.displacements.sizes[0], axes = recipe.displacements.sizes[1];
  for (int64_t index = 0; index < volume * axes; ++index) {
    if (values[index] != -values[(volume - 1 - index / axes) * axes + index % axes]) return false;
  }
  return true;
}

void find_tables(const KernelMapRecipe& recipe, bool forward, bool backward, KernelMap& map, Supplies& supplies) {
  std::vector<coordinates::Search> searches;
  int64_t rows = 0;
  const auto add = [&](const CoordinateMap& from, const CoordinateMap& among, bool reversed) {
    const View neighbors = supplies.array(DType::i32, {from.coordinates.sizes[0], recipe.displacements.sizes[0]});
    searches.push_back({from.coordinates, from.count, among, recipe.displacements, recipe.stride, reversed, neighbors});
    rows += from.coordinates.sizes[0];
  };
  if (forward) add(recipe.output, recipe.input, false);
  if (backward) add(recipe.input, recipe.output, true);
  if (searches.empty()) return;
  const View orders = supplies.array(DType::i32, {rows});
  supplies.run(
      [&](const Context& context) { return coordinates::search(supplies.function(), searches, orders, context); });
  int64_t first = 0;
  for (const coordinates::Search& search : searches) {
    NeighborTable& table = search.reversed ? map.backward : map.forward;
    table = NeighborTable{search.neighbors, some_rows(orders, first, search.neighbors.sizes[0])};
    first += search.neighbors.sizes[0];
  }
}

}  // namespace

Status build_coordinate_maps(const MapRecipe* recipes, BuiltMap* maps, int32_t count, const Allocator& allocator,
                             const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    expect_in_range("count", count, 0, 1 << 16);
    if (count == 0) return;
    if (recipes == nullptr || maps == nullptr) reject("recipes and maps must point to ", count, " of each, got null");
    coordinates::count_points(recipes[0].source);
    Supplies supplies(function, recipes[0].source.coordinates.device, allocator, context);
    MapCache cache(supplies, count, recipes[0].capacity >= 0);
    for (int32_t index = 0; index < count; ++index) cache.add(recipes[index], true);
    cache.settle();
    for (int32_t index = 0; index < count; ++index) maps[index] = cache[index];
  });
}

Status complete_kernel_map(const KernelMapRecipe& recipe, const KernelMapParts& wanted, KernelMap* map,
                           const Allocator& allocator, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    if (map == nullptr) reject("map must point to a KernelMap, got null");
    const int64_t capacity = std::min(rows_of("input", recipe.input), rows_of("output", recipe.output));
    const int64_t volume =
        coordinates::count_displacements(recipe.displacements, static_cast<int>(recipe.input.coordinates.sizes[1]));
    Supplies supplies(function, recipe.input.coordinates.device, allocator, context);

    KernelMap result = *map;
    const bool lacks_backward = wanted.backward && !result.backward.neighbors.present();
    const bool lacks_pairs = wanted.pairs && !result.pairs.counts.present();
    const bool mirrors = lacks_backward && is_own_mirror(recipe);
    const bool lacks_forward = (wanted.forward || lacks_pairs || mirrors) && !result.forward.neighbors.present();
    find_tables(recipe, lacks_forward, lacks_backward && !mirrors, result, supplies);
    if (mirrors) result.backward = NeighborTable{result.forward.neighbors, result.forward.order, true};
    if (lacks_pairs) {
      result.pairs = {supplies.array(DType::i32, {volume, capacity}), supplies.array(DType::i32, {volume, capacity}),
                      supplies.array(DType::i32, {volume})};
      supplies.run([&](const Context& inner) { return list_pairs(result.forward.neighbors, result.pairs, inner); });
    }
    *map = result;
  });
}

}  // namespace fatops
