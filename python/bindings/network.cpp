// Loads and runs recorded networks.
#include "fatops/network.h"

#include <pybind11/stl.h>

#include <memory>
#include <string_view>

#include "allocating_call.h"
#include "module.h"

namespace fatops::python {
namespace {

NetworkFile in_memory(const py::bytes& contents) {
  const auto bytes = static_cast<std::string_view>(contents);
  return {nullptr, bytes.data(), bytes.size()};
}

py::tuple describe(const NetworkFile& file) {
  NetworkInfo info;
  raise_unless_ok(describe_network(file, &info));
  return py::make_tuple(info.dimension, info.channels, info.maps, info.outputs, info.weight_bytes);
}

class LoadedNetwork {
 public:
  // Onto the device of `like`.
  LoadedNetwork(py::handle backend, py::handle like, const py::bytes& contents) {
    AllocatingCall call(backend, like, "features", true);
    const NetworkFile file = in_memory(contents);
    Network* loaded = nullptr;
    call.run([&](const Allocator&, const Context& context) {
      return load_network(file, call.like().device, &loaded, &info_, context);
    });
    network_.reset(loaded, [](Network* network) { static_cast<void>(release_network(network)); });
  }

  // Each output's features, and the coordinates and table of its map, in one list.
  py::list run(py::handle backend, py::handle features, py::handle coordinates, py::handle report, py::handle count,
               const std::vector<int64_t>& capacity) const {
    AllocatingCall call(backend, features, "features", true);
    Frame frame{call.like(),
                call.view_of(coordinates, "coordinates"),
                call.view_of(report, "report"),
                {},
                call.view_of(count, "count")};
    if (!capacity.empty())
      frame.capacity = dense_view(capacity.data(), DType::i64, Device::cpu(), {static_cast<int64_t>(capacity.size())});
    std::vector<NetworkOutput> outputs(info_.outputs);
    call.run([&](const Allocator& allocator, const Context& context) {
      return run_network(network_.get(), frame, outputs.data(), info_.outputs, allocator, context);
    });
    py::list results;
    for (const NetworkOutput& output : outputs) {
      for (const View& view : {output.features, output.map.coordinates, output.map.table})
        results.append(call.array_of(view));
    }
    return results;
  }

 private:
  NetworkInfo info_;
  std::shared_ptr<Network> network_;
};

}  // namespace

void bind_network(py::module_& module) {
  module.def("describe_network", [](const py::bytes& contents) { return describe(in_memory(contents)); });
  module.def("describe_network_file", [](const std::string& path) { return describe({path.c_str()}); });
  py::class_<LoadedNetwork>(module, "Network", py::module_local())
      .def(py::init<py::handle, py::handle, const py::bytes&>())
      .def("run", &LoadedNetwork::run);
}

}  // namespace fatops::python
