// A loaded network. Nothing in it changes after loading, which is why threads can share it.
#pragma once

#include <memory>

#include "sparse_network/graph.h"
#include "sparse_network/supplies.h"

namespace fatops {

struct Network {
  detail::network::Graph graph;
  Device device;
  std::shared_ptr<void> memory;
  std::vector<View> constants;  // In `memory`.
};

namespace detail::network {

// The arguments are checked.
void run_frame(const Network& network, const Frame& frame, NetworkOutput* outputs, Supplies& supplies);

}  // namespace detail::network
}  // namespace fatops
