#include "sparse_network/map_cache.h"

#include <algorithm>

#include "coordinates/calls.h"
#include "core/checks.h"
#include "fatops/memory.h"

namespace fatops::detail::network {

MapCache::MapCache(Supplies& supplies, int most, bool is_padded)
    : supplies_(supplies), is_padded_(is_padded), counts_(supplies.array(DType::i32, {most, 2})) {
  entries_.reserve(most);
}

const BuiltMap& MapCache::add(const MapRecipe& recipe, bool is_result) {
  const auto index = static_cast<int64_t>(entries_.size());
  expect_in_range("a recipe's parent", recipe.parent, -1, index - 1);
  if (is_padded_ ? recipe.capacity < 0 : recipe.capacity != -1) {
    reject("every recipe must have a capacity of at least 0, or every one -1, got ", recipe.capacity, " in recipe ",
           index);
  }
  Entry entry{recipe, {}};
  CoordinateSource& source = entry.recipe.source;
  if (recipe.parent >= 0) {
    // Room for K times a bound would grow with every level. The CPU has nothing to wait for.
    const bool is_pending = static_cast<size_t>(recipe.parent) >= fetched_.size();
    if (is_pending && (source.displacements.present() || !supplies_.device().is_cuda())) settle();
    source.coordinates = (*this)[recipe.parent].map.coordinates;
    source.count = (*this)[recipe.parent].map.count;
  }
  const int64_t points = coordinates::count_points(source);
  Operand("coordinates", source.coordinates).on(supplies_.device());
  const int64_t room = is_padded_ ? std::min(points, recipe.capacity) : points;

  const auto array = [&](DType dtype, const std::vector<int64_t>& sizes) {
    return is_result ? supplies_.array(dtype, sizes) : supplies_.temporary(dtype, sizes);
  };
  BuiltMap& built = entry.built;
  built.map = {array(DType::i32, {room, source.coordinates.sizes[1]}),
               array(DType::i32, {coordinate_table_size(points)}),
               dense_view(some_rows(counts_, index, 1).data, DType::i32, supplies_.device(), {2})};
  if (recipe.wants_indices)
    built.indices = {supplies_.temporary(DType::i64, {room}), supplies_.temporary(DType::i64, {points})};
  supplies_.run([&](const Context& context) {
    return coordinates::build(supplies_.function(), source, built.map, built.indices, nullptr, context);
  });
  return entries_.emplace_back(entry).built;
}

void MapCache::settle() {
  const size_t first = fetched_.size();
  if (is_padded_ || first == entries_.size()) return;
  fetched_.resize(entries_.size());
  throw_unless_ok(copy_bytes(&fetched_[first], Device::cpu(), entries_[first].built.map.count.data, supplies_.device(),
                             (entries_.size() - first) * sizeof(fetched_[0]), supplies_.context().stream));
  for (size_t index = first; index < entries_.size(); ++index) {
    auto& [recipe, built] = entries_[index];
    const auto [rows, first_bad_point] = fetched_[index];
    if (first_bad_point >= 0) coordinates::reject_point(recipe.source, first_bad_point);
    built.map.coordinates.sizes[0] = std::clamp<int64_t>(rows, 0, built.map.coordinates.sizes[0]);
    built.map.count = {};
    if (!recipe.wants_indices) continue;
    built.indices.unique_index.sizes[0] = built.map.coordinates.sizes[0];
    if (recipe.parent >= 0 && !recipe.source.displacements.present())
      built.indices.inverse.sizes[0] = (*this)[recipe.parent].map.coordinates.sizes[0];
  }
}

}  // namespace fatops::detail::network
