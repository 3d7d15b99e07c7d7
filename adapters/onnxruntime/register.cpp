// The library's entry point, which gives a session our nodes for its CPU and CUDA providers.
#include <charconv>
#include <map>
#include <mutex>
#include <utility>

#include "nodes.h"

namespace fatops::adapters {
namespace {

constexpr const char* kThreadsEntry = "fatops.threads";

// A kernel cannot ask for the session's own number of threads.
int32_t threads_of(const Api& api, const OrtSessionOptions* options) {
  const std::vector<char> entry = read_items<char>(api, api->GetSessionConfigEntry, options, kThreadsEntry);
  if (entry.empty()) return 0;
  int32_t threads = -1;
  const char* end = std::from_chars(entry.data(), &entry.back(), threads).ptr;
  if (end == &entry.back() && threads >= 0) return threads;
  throw std::invalid_argument(std::string(kThreadsEntry) + " must be an integer of at least 0, got '" + entry.data() +
                              "'");
}

// Sessions keep pointers to their domains and operators, and may outlive static objects, so these are never freed.
const std::vector<OrtCustomOpDomain*>& domains_for(const Api& api, int32_t threads) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<const OrtApi*, int32_t>, std::vector<OrtCustomOpDomain*>>;
  const std::lock_guard lock(mutex);
  std::vector<OrtCustomOpDomain*>& domains = known[{api.operator->(), threads}];
  if (!domains.empty()) return domains;
  OrtCustomOpDomain *own = nullptr, *mmdeploy = nullptr;
  api.check(api->CreateCustomOpDomain("ai.fatops", &own));
  api.check(api->CreateCustomOpDomain("mmdeploy", &mmdeploy));
  for (const char* provider : {"CPUExecutionProvider", "CUDAExecutionProvider"}) {
    const Settings settings{api, provider, threads};
    add_operator_nodes(own, settings);
    add_network_node(own, settings);
    add_mmdeploy_attention(mmdeploy, settings);
  }
  return domains = {own, mmdeploy};
}

}  // namespace
}  // namespace fatops::adapters

extern "C" FATOPS_C_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace fatops::adapters;
  const OrtApi* table = base->GetApi(kApiVersion);
  if (table == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "fatops needs ONNX Runtime 1.18 or later");
  const Api api(table);
  return api.status_of([&] {
    for (OrtCustomOpDomain* domain : domains_for(api, threads_of(api, options)))
      api.check(api->AddCustomOpDomain(options, domain));
  });
}
