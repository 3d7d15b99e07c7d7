// Binds coordinate maps and the operators over them.
#include "call.h"
#include "fatops/coordinates.h"
#include "fatops/normalize_rows.h"
#include "fatops/reduce_rows.h"
#include "fatops/sparse_conv.h"

namespace fatops::python {
namespace {

template <typename Function>
auto allowing_tf32(bool allowed, Function function) {
  return [=](const auto&... arguments) {
    std::tuple copies{arguments...};
    std::get<Context>(copies).allow_tf32 = allowed;
    return std::apply(function, copies);
  };
}

void bind_coordinates(py::module_& module) {
  module.def("coordinate_table_size", coordinate_table_size);
  module.def("build_coordinate_map", [](const py::list& items, const Resources& resources, uintptr_t rows_address,
                                        const std::vector<double>& voxel_size) {
    Operands in(items);
    const auto axes = static_cast<int64_t>(voxel_size.size());
    const CoordinateSource source{in.next("coordinates"), in.next("cell"), in.next("displacements"),
                                  axes > 0 ? dense_view(voxel_size.data(), DType::f64, Device::cpu(), {axes}) : View{},
                                  in.next("keep")};
    const CoordinateMap map{in.next("unique coordinates"), in.next("table")};
    const CoordinateIndices indices{in.next("unique_index"), in.next("inverse")};
    return call(resources, build_coordinate_map, source, map, indices, reinterpret_cast<int64_t*>(rows_address));
  });
  module.def("locate_points", [](const py::list& items, const Resources& resources) {
    Operands in(items);
    const View points = in.next("points");
    const CoordinateMap map{in.next("map coordinates"), in.next("table")};
    const View views[] = {in.next("cell"), in.next("rows"), in.next("weights")};
    return call(resources, locate_points, points, map, views[0], views[1], views[2]);
  });
  module.def("find_neighbors", [](const py::list& items, const Resources& resources) {
    Operands in(items);
    const View coordinates = in.next("coordinates");
    const CoordinateMap map{in.next("map coordinates"), in.next("table")};
    const View displacements = in.next("displacements");
    return call(resources, find_neighbors, coordinates, map, displacements,
                NeighborTable{in.next("neighbors"), in.next("order")});
  });
  module.def("list_pairs", [](const py::list& items, const Resources& resources) {
    Operands in(items);
    const View neighbors = in.next("neighbors");
    return call(resources, list_pairs, neighbors, PairLists{in.next("inputs"), in.next("outputs"), in.next("counts")});
  });
}

void bind_sparse_conv(py::module_& module) {
  module.def("sparse_conv", [](const py::list& items, const Resources& resources, bool mirrored, bool tf32) {
    Operands in(items);
    const View views[] = {in.next("features"), in.next("weight"), in.next("bias")};
    const KernelMap map{{in.next("neighbors"), in.next("order"), mirrored}, {}, {}};
    return call(resources, allowing_tf32(tf32, sparse_conv), views[0], views[1], views[2], map, in.next("output"));
  });
  module.def(
      "sparse_conv_backward", [](const py::list& items, const Resources& resources, bool reverse_mirrored, bool tf32) {
        Operands in(items);
        const View views[] = {in.next("grad_output"), in.next("features"), in.next("weight")};
        const KernelMap map{{in.next("neighbors"), {}},
                            {in.next("reverse neighbors"), in.next("reverse order"), reverse_mirrored},
                            {in.next("pair inputs"), in.next("pair outputs"), in.next("pair counts")}};
        const SparseConvGradients gradients{in.next("grad_features"), in.next("grad_weight"), in.next("grad_bias")};
        return call(resources, allowing_tf32(tf32, sparse_conv_backward), views[1], views[2], map, views[0], gradients);
      });
}

RowReduction next_reduction(Operands& in, bool scatter, int32_t reduction) {
  return {{in.next("targets"), in.next("weights"), in.next("starts"), in.next("entries")},
          scatter ? Direction::scatter : Direction::gather,
          static_cast<Reduction>(reduction)};
}

void bind_reduce_rows(py::module_& module) {
  module.def("group_links", [](const py::list& items, const Resources& resources) {
    Operands in(items);
    return call(resources, group_links, RowLinks{in.next("targets"), {}, in.next("starts"), in.next("entries")});
  });
  module.def("reduce_rows", [](const py::list& items, const Resources& resources, bool scatter, int32_t reduction) {
    Operands in(items);
    const View inputs[] = {in.next("features"), in.next("channel_weights")};
    const RowReduction how = next_reduction(in, scatter, reduction);
    const View outputs[] = {in.next("output"), in.next("record")};
    return call(resources, reduce_rows, inputs[0], inputs[1], how, outputs[0], outputs[1]);
  });
  module.def("reduce_rows_backward", [](const py::list& items, const Resources& resources, bool scatter,
                                        int32_t reduction) {
    Operands in(items);
    const View views[] = {in.next("grad_output"), in.next("features"), in.next("channel_weights"), in.next("record")};
    const RowReduction how = next_reduction(in, scatter, reduction);
    const ReduceRowsGradients gradients{in.next("grad_features"), in.next("grad_channel_weights")};
    return call(resources, reduce_rows_backward, views[1], views[2], how, views[3], views[0], gradients);
  });
}

void bind_normalize_rows(py::module_& module) {
  module.def("normalize_rows", [](const py::list& items, const Resources& resources, double epsilon) {
    Operands in(items);
    const View features = in.next("features");
    const ChannelStatistics statistics{in.next("running_mean"), in.next("running_var"), in.next("weight"),
                                       in.next("bias"), epsilon};
    return call(resources, normalize_rows, features, statistics, in.next("output"));
  });
}

}  // namespace

void bind_sparse(py::module_& module) {
  bind_coordinates(module);
  bind_sparse_conv(module);
  bind_reduce_rows(module);
  bind_normalize_rows(module);
}

}  // namespace fatops::python
