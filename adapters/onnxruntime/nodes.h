// Our nodes as custom operators of ONNX Runtime. docs/onnx.md has their format.
#pragma once

#include <tuple>
#include <utility>

#include "runtime.h"

namespace fatops::adapters {

constexpr uint32_t kApiVersion = 18;  // The first whose scratch buffers follow the stream.
constexpr int kFormatVersion = 1;

struct Settings {
  Api api;
  const char* provider;
  int32_t threads;
};

// A type of node, for one provider. `Own` derives from this, and `Own::Kernel(own, info)` is one node of a graph, which
// is called with a `Run`. Runs of a session may overlap.
template <class Own>
struct NodeType : OrtCustomOp {
  NodeType(const char* name, const Settings& settings) : OrtCustomOp{}, name(name), settings(settings) {
    using Node = std::pair<Api, typename Own::Kernel>;
    version = kApiVersion;
    GetName = [](auto* base) { return own(base).name; };
    GetExecutionProviderType = [](auto* base) { return own(base).settings.provider; };
    GetStartVersion = GetEndVersion = [](const OrtCustomOp*) { return kFormatVersion; };
    CreateKernelV2 = [](auto* base, const OrtApi*, const OrtKernelInfo* info, void** node) {
      const Api& api = own(base).settings.api;
      return api.status_of(
          [&] { *node = new Node(std::piecewise_construct, std::tuple(api), std::forward_as_tuple(own(base), info)); });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* call) {
      Node& node = *static_cast<Node*>(state);
      return node.first.status_of([&] {
        Run run(node.first, call);
        node.second(run);
      });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  static const Own& own(const OrtCustomOp* base) { return static_cast<const Own&>(*base); }

  const char* name;
  Settings settings;
};

// What these add is never freed.
void add_operator_nodes(OrtCustomOpDomain* domain, const Settings& settings);
void add_mmdeploy_attention(OrtCustomOpDomain* domain, const Settings& settings);
void add_network_node(OrtCustomOpDomain* domain, const Settings& settings);

}  // namespace fatops::adapters
