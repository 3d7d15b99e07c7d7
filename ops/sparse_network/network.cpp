#include "sparse_network/network.h"

#include <algorithm>

#include "core/checks.h"
#include "fatops/memory.h"
#include "fatops/sparse_conv.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::network;

constexpr int64_t kWeightAlignment = 256;

NetworkInfo info_of(const Graph& graph) {
  NetworkInfo info{graph.dimension, static_cast<int32_t>(graph.values[kInputFeatures].channels), graph.coordinate_dtype,
                   static_cast<int32_t>(graph.maps.size()), static_cast<int32_t>(graph.outputs.size())};
  for (const Constant& constant : graph.constants)
    info.weight_bytes += round_up(constant.tensor.bytes, kWeightAlignment);
  return info;
}

std::shared_ptr<void> memory_on(Device device, int64_t bytes) {
  void* data = nullptr;
  throw_unless_ok(allocate(device, bytes, &data));
  return {data, [device](void* memory) { static_cast<void>(release(device, memory)); }};
}

// One tensor at a time, so that the file is never in memory as a whole.
void load_constants(const SafetensorsFile& file, Network& network, const Context& context) {
  const Device device = network.device;
  int64_t largest = 0;
  for (const Constant& constant : network.graph.constants) largest = std::max(largest, constant.tensor.bytes);
  network.memory = memory_on(device, info_of(network.graph).weight_bytes);
  const auto on_host = memory_on(Device::cpu(), largest);
  const auto unpacked = device.is_cuda() ? memory_on(device, largest) : on_host;
  auto* next = static_cast<char*>(network.memory.get());
  for (const auto& [tensor, is_weight] : network.graph.constants) {
    file.read(tensor, on_host.get());
    View& view =
        network.constants.emplace_back(dense_view(is_weight ? unpacked.get() : next, tensor.dtype, device,
                                                  tensor.shape.data(), static_cast<int32_t>(tensor.shape.size())));
    if (view.data != on_host.get())
      throw_unless_ok(copy_bytes(view.data, device, on_host.get(), Device::cpu(), tensor.bytes, context.stream));
    if (is_weight) throw_unless_ok(pack_sparse_conv_weight(View(view), tensor.dtype, next, &view, context));
    next += round_up(tensor.bytes, kWeightAlignment);
  }
  throw_unless_ok(synchronize(device, context.stream));
}

void check_frame(const Network& network, const Frame& frame) {
  const Graph& graph = network.graph;
  const auto maps = static_cast<int64_t>(graph.maps.size());
  const Operand coordinates("coordinates", frame.coordinates);
  graph.coordinate_dtype == DType::i32 ? coordinates.integer() : coordinates.dtype(graph.coordinate_dtype);
  coordinates.shape({kAnySize, 1 + graph.dimension}).on(network.device);
  expect_in_range("the number of points", frame.coordinates.sizes[0], 0, kMaxPoints);
  Operand("features", frame.features)
      .floating()
      .shape({frame.coordinates.sizes[0], graph.values[kInputFeatures].channels})
      .on(network.device);
  Operand::optional("report", frame.report).dtype(DType::i32).shape({1 + maps}).on(network.device).contiguous();
  Operand::optional("count", frame.count).dtype(DType::i32).shape({1}).on(network.device);
  if (!frame.capacity.present()) {
    if (frame.count.present()) reject("count must come with a capacity, got none");
    return;
  }
  if (!frame.report.present()) reject("a capacity must come with a report, which says if it was enough, got none");
  Operand("capacity", frame.capacity).dtype(DType::i64).rank(1, "[maps]").on(Device::cpu()).contiguous();
  if (frame.capacity.sizes[0] != 1) Operand("capacity", frame.capacity).shape({maps});
  for (int64_t index = 0; index < frame.capacity.sizes[0]; ++index)
    expect_in_range("capacity", static_cast<const int64_t*>(frame.capacity.data)[index], 0, kMaxPoints);
}

}  // namespace

Status describe_network(const NetworkFile& file, NetworkInfo* info) {
  return guarded(__func__, [&] {
    if (info == nullptr) reject("info must point to a NetworkInfo, got null");
    *info = info_of(read_graph(SafetensorsFile(file)));
  });
}

Status load_network(const NetworkFile& file, Device device, Network** network, NetworkInfo* info,
                    const Context& context) {
  return guarded(__func__, [&] {
    if (network == nullptr) reject("network must point to a pointer, got null");
    *network = nullptr;
    Operand("device", dense_view(nullptr, DType::u8, device, {0}));
    if (context.size_only) reject("context.size_only must be false, got true");
    const SafetensorsFile contents(file);
    auto loaded = std::make_unique<Network>(Network{read_graph(contents), device, {}, {}});
    load_constants(contents, *loaded, context);
    if (info != nullptr) *info = info_of(loaded->graph);
    *network = loaded.release();
  });
}

Status describe_network_output(const Network* network, int32_t index, View* form) {
  return guarded(__func__, [&] {
    if (network == nullptr || form == nullptr) reject("network and form must point to one of each, got null");
    expect_in_range("index", index, 0, static_cast<int64_t>(network->graph.outputs.size()) - 1);
    const Value& value = network->graph.values[network->graph.outputs[index]];
    const Integers shape = value.dense_shape.empty() ? Integers{kAnySize, value.channels} : value.dense_shape;
    *form = dense_view(nullptr, value.dtype, network->device, shape.data(), static_cast<int32_t>(shape.size()));
  });
}

Status release_network(Network* network) {
  return guarded(__func__, [&] { delete network; });
}

Status run_network(const Network* network, const Frame& frame, NetworkOutput* outputs, int32_t output_count,
                   const Allocator& allocator, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    if (network == nullptr) reject("network must be a loaded network, got null");
    if (const size_t count = network->graph.outputs.size();
        outputs == nullptr || static_cast<size_t>(output_count) != count)
      reject("outputs must point to the network's ", count, " outputs, got ", outputs == nullptr ? 0 : output_count);
    check_frame(*network, frame);
    const DeviceScope scope(network->device);
    Supplies supplies(function, network->device, allocator, context);
    run_frame(*network, frame, outputs, supplies);
  });
}

}  // namespace fatops
