// Recorded sparse networks, which `fatops.sparse.record` saves. docs/recorded_networks.md describes them and their
// file.
//
// One call runs a whole frame, maps included. Results are bit-repeatable, and threads may share a network.
#pragma once

#include "fatops/allocator.h"
#include "fatops/coordinates.h"

namespace fatops {

/// A graph with its weights on one device.
struct Network;

/// Where a network is read from: `path`, or if that is null, the `bytes` at `data`. Neither is needed after loading.
struct NetworkFile {
  const char* path = nullptr;
  const void* data = nullptr;
  size_t bytes = 0;
};

/// What a network takes and gives.
struct NetworkInfo {
  int32_t dimension = 0;  ///< D.
  int32_t channels = 0;   ///< Of the input.
  /// What the coordinates must be. int32 stands for int64 too.
  DType coordinate_dtype = DType::i32;
  int32_t maps = 0;  ///< The coordinate maps that a frame builds.
  int32_t outputs = 0;
  int64_t weight_bytes = 0;  ///< The memory that it holds on its device.
};

/// Checks all of `file` as `load_network` does, but does not read the weights.
FATOPS_API Status describe_network(const NetworkFile& file, NetworkInfo* info);

/// Reads a network onto `device`, in memory that the library holds until `release_network`. `info` may be null.
/// The weights are laid out for `context.allow_tf32`; either setting can run them. Waits for `context.stream`.
FATOPS_API Status load_network(const NetworkFile& file, Device device, Network** network, NetworkInfo* info,
                               const Context& context);

/// Gives `*form` the dtype, device and sizes of an output, and no data. Unless the output is dense, its rows depend on
/// the frame and are given as -1.
FATOPS_API Status describe_network_output(const Network* network, int32_t index, View* form);

/// Frees a network that no call is using any more. Null is allowed.
FATOPS_API Status release_network(Network* network);

/// The first entry of `Frame::report`.
enum class FrameFault : int32_t {
  none,
  overflow,        ///< A map needs more rows than its capacity, or `count` is not between 0 and n.
  bad_coordinate,  ///< A coordinate is not finite or does not fit int32.
  outside_dense,   ///< A row lies outside a dense output.
  repeated_cell,   ///< Two rows of the input have one coordinate, and the network takes only distinct ones.
};

/// One cloud, or a batch of them, on the network's device.
struct Frame {
  View features;     ///< [n, channels], of any floating-point dtype.
  View coordinates;  ///< [n, 1 + D], the batch index first.
  /// Optional int32 [1 + maps]. It receives a `FrameFault`, and then the rows that each map needs. After an overflow,
  /// the maps that derive from the one that overflowed may need more than it says.
  View report = {};
  /// Optional int64 [maps], or [1] for all, on the host: the rows to which each map is padded. The call then never
  /// waits for the GPU and can be captured in a graph. Padding is 0 in the outputs. A fault cannot be the call's
  /// status, so it fills every output with NaN and is named in `report`, which must be present.
  View capacity = {};
  /// Optional, with a capacity: int32 [1], how many of the n rows are in use.
  View count = {};
};

/// One result of a frame.
struct NetworkOutput {
  /// Optional, from the caller: where to write it, in its dtype. It is [at least its rows, C], or contiguous in the
  /// shape of a dense output. Without it, the allocator is asked.
  View storage = {};
  View features = {};      ///< Set by the call: the result.
  CoordinateMap map = {};  ///< Set by the call, unless the result is dense or has a row for each input point.
};

/// Runs `frame` into `outputs[0 .. output_count)`. Without a capacity it waits for the GPU once, for the sizes of all
/// strided maps, and once more for each generated map. It returns with the layers queued.
FATOPS_API Status run_network(const Network* network, const Frame& frame, NetworkOutput* outputs, int32_t output_count,
                              const Allocator& allocator, const Context& context);

}  // namespace fatops
