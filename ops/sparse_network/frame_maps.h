// The part of a frame that depends only on its coordinates and may wait for the GPU: its maps, and its faults.
#pragma once

#include "sparse_network/graph.h"
#include "sparse_network/map_cache.h"
#include "sparse_network/output_jobs.h"

namespace fatops::detail::network {

// A graph's list as a host array: [size], or [size / columns, columns]. Absent if it is empty.
View host_list(const Integers& values);
View host_rows(const Integers& values, int64_t columns);

// Runs one of output_jobs.h for each index below `count`.
template <typename Job>
void for_each(const Job& job, int64_t count, const Call& call, Device device) {
  if (!device.is_cuda()) {
    for (int64_t index = 0; index < count; ++index) job(index);
  } else if constexpr (kHasCuda) {
    for_each_cuda(job, count, call);
  }
}

class FrameMaps {
 public:
  // Builds them all, and queues the report. `call` is for the small jobs.
  FrameMaps(const Graph& graph, const Frame& frame, Supplies& supplies, const Call& call);

  // For `kPoints`, the input's coordinates and count with no table.
  const CoordinateMap& operator[](int map) const { return map == kPoints ? points_ : cache_[map].map; }
  int64_t rows(int map) const { return (*this)[map].coordinates.sizes[0]; }
  coordinates::RowsInUse rows_in_use(int map) const;
  const View& firsts(int map) const { return cache_[map].indices.unique_index; }
  DenseGrid grid_of(const ToDense& step) const;

 private:
  MapRecipe recipe_of(int index, const Frame& frame) const;
  template <typename Body>
  void for_dense_steps_on(int map, const Body& body) const;
  void write_report(const View& report, const Call& call) const;

  const Graph& graph_;
  CoordinateMap points_;
  std::vector<double> unit_voxel_;
  MapCache cache_;
};

}  // namespace fatops::detail::network
