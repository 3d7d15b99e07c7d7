// fatops/c_network.h over fatops/network.h.
#include "fatops/c_network.h"

#include <algorithm>
#include <vector>

#include "api/c_support.h"
#include "core/checks.h"
#include "core/copy.h"
#include "fatops/memory.h"
#include "fatops/network.h"

namespace fatops::detail {
namespace {

View optional_view(const fatops_view* view) { return view == nullptr ? View{} : from_c(*view); }

int32_t saturated(size_t count) { return static_cast<int32_t>(std::min<size_t>(count, INT32_MAX)); }

// A frame's scratch, from the caller's functions or else from the library's own. All of it goes back at the end.
class Scratch {
 public:
  explicit Scratch(const fatops_context& context) : context_(context) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (context_.allocate == nullptr && !blocks_.empty()) static_cast<void>(synchronize(device_, context_.stream));
    for (void* block : blocks_) {
      if (context_.allocate == nullptr) {
        static_cast<void>(release(device_, block));
      } else if (block != nullptr && context_.release != nullptr) {
        context_.release(context_.state, to_c(device_), block);
      }
    }
  }

  Allocator allocator() { return {take, this}; }

 private:
  static void* take(const View& form, void* state) {
    constexpr uintptr_t kAlignment = 256;
    auto& self = *static_cast<Scratch*>(state);
    const size_t bytes = form.count() * size_of(form.dtype) + kAlignment;
    self.device_ = form.device;
    void*& block = self.blocks_.emplace_back(nullptr);
    if (self.context_.allocate != nullptr) {
      block = self.context_.allocate(self.context_.state, to_c(form.device), bytes);
    } else {
      static_cast<void>(allocate(form.device, bytes, &block));
    }
    return reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(block), kAlignment));
  }

  const fatops_context& context_;
  Device device_;
  std::vector<void*> blocks_;
};

// The map lies in scratch, which does not outlive the call.
void copy_coordinates(const View& from, fatops_view& given, const Context& context) {
  if (!from.present()) reject("an output's coordinates must be null for a result that lies on no map, got an array");
  View to = from_c(given);
  Operand("an output's coordinates", to).dtype(DType::i32).shape({kAnySize, from.sizes[1]}).on(from.device).writable();
  expect_in_range("the rows of an output's coordinates", to.sizes[0], from.sizes[0], INT64_MAX);
  given.sizes[0] = to.sizes[0] = from.sizes[0];
  copy_elements(from, to, Call("run_network", Operator::sparse_conv, from, context));
}

Status run(const Network* network, const fatops_frame& given, const fatops_context& resources) {
  Frame frame{optional_view(given.features),
              optional_view(given.coordinates),
              optional_view(given.report),
              {},
              optional_view(given.count)};
  if (given.capacity != nullptr)
    frame.capacity = dense_view(given.capacity, DType::i64, Device::cpu(), {int64_t{saturated(given.capacity_count)}});
  expect_in_range("output_count", saturated(given.output_count), 0, 1 << 16);
  std::vector<NetworkOutput> outputs(given.outputs == nullptr ? 0 : given.output_count);
  for (size_t index = 0; index < outputs.size(); ++index) {
    outputs[index].storage = optional_view(given.outputs[index].features);
    Operand("an output's features", outputs[index].storage).floating();
  }
  Scratch scratch(resources);
  const Context context = from_c(resources);
  const Status status =
      run_network(network, frame, outputs.data(), saturated(outputs.size()), scratch.allocator(), context);
  for (size_t index = 0; status.ok() && index < outputs.size(); ++index) {
    const fatops_network_output& output = given.outputs[index];
    output.features->sizes[0] = outputs[index].features.sizes[0];
    if (output.coordinates != nullptr) copy_coordinates(outputs[index].map.coordinates, *output.coordinates, context);
  }
  return status;
}

}  // namespace
}  // namespace fatops::detail

using namespace fatops;
using namespace fatops::detail;

fatops_code fatops_load_network(const char* path, const void* data, size_t bytes, fatops_device device,
                                fatops_network** network, fatops_network_info* info, const fatops_context* context) {
  return to_c(guarded("load_network", [&] {
    if (network == nullptr) reject("network must point to a pointer, got null");
    *network = nullptr;
    if (info != nullptr) read_sized("info", info, sizeof(fatops_network_info));
    Network* loaded = nullptr;
    NetworkInfo own;
    const Status status =
        load_network({path, data, bytes}, from_c(device), &loaded, &own, from_c(read_context(context)));
    *network = reinterpret_cast<fatops_network*>(loaded);
    if (info != nullptr) {
      *info = {info->struct_size, own.dimension, own.channels,    static_cast<int32_t>(own.coordinate_dtype),
               own.maps,          own.outputs,   own.weight_bytes};
    }
    return status;
  }));
}

fatops_code fatops_describe_network_output(const fatops_network* network, size_t index, fatops_view* form) {
  View own;
  const Status status = describe_network_output(reinterpret_cast<const Network*>(network), saturated(index),
                                                form == nullptr ? nullptr : &own);
  if (status.ok() && form != nullptr) *form = to_c(own);
  return to_c(status);
}

fatops_code fatops_run_network(const fatops_network* network, const fatops_frame* frame,
                               const fatops_context* context) {
  return to_c(guarded("run_network", [&] {
    const fatops_frame given = read_sized("frame", frame, offsetof(fatops_frame, report));
    return run(reinterpret_cast<const Network*>(network), given, read_context(context));
  }));
}

fatops_code fatops_release_network(fatops_network* network) {
  return to_c(release_network(reinterpret_cast<Network*>(network)));
}
