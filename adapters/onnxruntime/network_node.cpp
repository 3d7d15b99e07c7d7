// The node `SparseNetwork`, which carries the file of a recorded network.
#include <memory>
#include <mutex>
#include <optional>

#include "fatops/owned_network.h"
#include "nodes.h"

namespace fatops::adapters {
namespace {

View typed(const fatops_view& view) {
  const Device device = view.device.kind == FATOPS_CUDA ? Device::cuda(view.device.index) : Device::cpu();
  return dense_view(view.data, static_cast<DType>(view.dtype), device, view.sizes, view.rank);
}

std::shared_ptr<OrtValue> file_attribute(const Api& api, const OrtKernelInfo* info) {
  OrtAllocator* allocator = nullptr;
  api.check(api->GetAllocatorWithDefaultOptions(&allocator));
  OrtValue* tensor = nullptr;
  if (!api.succeeds(api->KernelInfoGetAttribute_tensor(info, "network", allocator, &tensor)))
    throw std::invalid_argument("SparseNetwork must have the attribute network, a tensor with the bytes of its file");
  return {tensor, api->ReleaseValue};
}

// The graph declares an output's dtype, and may be wrong about it.
View output_like(const Run& run, size_t index, const View& form) {
  const std::string name = "output " + std::to_string(index) + " of SparseNetwork";
  const View output = typed(run.output(index, name, form.sizes, form.rank));
  if (output.present() && output.dtype != form.dtype) {
    throw std::invalid_argument(name + " must have ONNX type " + std::to_string(kTypes[static_cast<int>(form.dtype)]) +
                                ", got " + std::to_string(kTypes[static_cast<int>(output.dtype)]));
  }
  return output;
}

void copy_to_output(const Run& run, size_t index, const View& result) {
  const View output = output_like(run, index, result);
  check(copy_bytes(output.data, output.device, result.data, result.device, output.count() * size_of(output.dtype),
                   run.stream()));
}

struct NetworkNode : NodeType<NetworkNode> {
  class Kernel;

  explicit NetworkNode(const Settings& settings);
};

class NetworkNode::Kernel {
 public:
  Kernel(const NetworkNode& type, const OrtKernelInfo* info)
      : settings_(type.settings), attribute_(file_attribute(settings_.api, info)) {
    const View bytes = typed(view_of(settings_.api, "network", attribute_.get()));
    file_ = {nullptr, bytes.data, static_cast<size_t>(bytes.count() * size_of(bytes.dtype))};
    check(describe_network(file_, &info_));
  }

  void operator()(Run& run) {
    if (run.output_count() != 2 * static_cast<size_t>(info_.outputs)) {
      throw std::invalid_argument("this SparseNetwork must have " + std::to_string(2 * info_.outputs) +
                                  " outputs, got " + std::to_string(run.output_count()));
    }
    const Frame frame{typed(run.input(0, "features")), typed(run.input(1, "coordinates"))};
    const Device device = frame.features.device;
    Context context;
    context.stream = run.stream();
    context.threads = settings_.threads;
    const Network* network = loaded(device, context);

    // Only a dense result's size is known beforehand, so only that is written in place.
    std::vector<NetworkOutput> results(info_.outputs);
    for (int32_t index = 0; index < info_.outputs; ++index) {
      View form;
      check(describe_network_output(network, index, &form));
      if (form.sizes[0] >= 0) results[index].storage = output_like(run, size_t{2} * index, form);
    }
    const auto allocate = [](const View& form, void* state) {
      return static_cast<Run*>(state)->allocate(form.count() * size_of(form.dtype));
    };
    check(run_network(network, frame, results.data(), info_.outputs, {allocate, &run}, context));

    const View no_rows = dense_view(nullptr, DType::i32, device, {0, 1 + info_.dimension});
    for (size_t index = 0; index < results.size(); ++index) {
      const auto& [storage, features, map] = results[index];
      if (!storage.present()) copy_to_output(run, 2 * index, features);
      copy_to_output(run, 2 * index + 1, map.coordinates.present() ? map.coordinates : no_rows);
    }
  }

 private:
  // A kernel learns its device only from its first run.
  const Network* loaded(Device device, const Context& context) {
    const std::lock_guard lock(loading_);
    if (!network_) {
      network_.emplace(file_, device, context);
      attribute_.reset();
    }
    return network_->get();
  }

  const Settings& settings_;
  std::shared_ptr<OrtValue> attribute_;  // It holds the bytes of `file_`.
  NetworkFile file_;
  NetworkInfo info_;
  std::mutex loading_;
  std::optional<OwnedNetwork> network_;
};

NetworkNode::NetworkNode(const Settings& settings) : NodeType("SparseNetwork", settings) {
  GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return 2; };
  GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  GetInputType = GetOutputType = [](const OrtCustomOp*, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
  GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_VARIADIC; };
  GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 2; };
  GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };
}

}  // namespace

void add_network_node(OrtCustomOpDomain* domain, const Settings& settings) {
  settings.api.check(settings.api->CustomOpDomain_Add(domain, new NetworkNode(settings)));
}

}  // namespace fatops::adapters
