// The comfortable form of network.h, with exceptions and memory that is reused from frame to frame.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fatops/array.h"
#include "fatops/network.h"

namespace fatops {

/// A loaded network. Copies share it, and may be used by different threads.
class OwnedNetwork {
 public:
  OwnedNetwork(const NetworkFile& file, Device device, const Context& context = {}) {
    Network* loaded = nullptr;
    check(load_network(file, device, &loaded, &info_, context));
    network_.reset(loaded, [](Network* network) { static_cast<void>(release_network(network)); });
  }
  OwnedNetwork(const std::string& path, Device device, const Context& context = {})
      : OwnedNetwork(NetworkFile{path.c_str()}, device, context) {}

  const NetworkInfo& info() const { return info_; }
  const Network* get() const { return network_.get(); }

 private:
  NetworkInfo info_;
  std::shared_ptr<Network> network_;
};

/// Runs a network's frames on one stream. It allocates only while the frames grow, so a frame with a capacity can be
/// captured in a graph once it has been run. Use one for each thread.
class NetworkRunner {
 public:
  explicit NetworkRunner(OwnedNetwork network, const Context& context = {})
      : network_(std::move(network)), context_(context), outputs_(network_.info().outputs) {}

  /// The results are in this runner's memory, which the next frame overwrites.
  const std::vector<NetworkOutput>& operator()(const Frame& frame) {
    blocks_in_use_ = 0;
    check(run_network(network_.get(), frame, outputs_.data(), network_.info().outputs, {next_block, this}, context_));
    return outputs_;
  }

 private:
  static void* next_block(const View& form, void* state) {
    auto& self = *static_cast<NetworkRunner*>(state);
    const int64_t bytes = form.count() * size_of(form.dtype);
    try {
      if (self.blocks_in_use_ == self.blocks_.size()) self.blocks_.emplace_back();
      Array& block = self.blocks_[self.blocks_in_use_++];
      if (block.view().count() < bytes) {
        check(synchronize(form.device, self.context_.stream));  // The last frame may still use the old block.
        block = {};
        block = Array(DType::u8, form.device, {bytes + bytes / 8});  // A sensor's frames differ by a few per cent.
      }
      return block.view().data;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  OwnedNetwork network_;
  Context context_;
  std::vector<NetworkOutput> outputs_;
  std::vector<Array> blocks_;
  size_t blocks_in_use_ = 0;
};

}  // namespace fatops
