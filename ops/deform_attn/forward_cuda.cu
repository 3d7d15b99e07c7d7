// The forward pass is bound by the L1 cache: it gathers some twenty times the bytes that it must move. So each sample
// is located once, by one lane, and each pixel is one 16-byte load per lane.
#include "core/cuda/marker.cuh"
#include "deform_attn/head_dim_32.cuh"

namespace fatops::detail {

template const void* marker_kernel<Operator::deform_attn>();

namespace deform_attn {
namespace {

template <int N>
constexpr int kInFlight = by_query::forward_in_flight(FATOPS_ARCH, N);

template <typename T, int N>
__device__ __forceinline__ void add_samples(const LocatedSamples<Accumulator<T>>& located, int entry, int step,
                                            const Pixels<const T>& pixels, Pack<T, N> (&corners)[kInFlight<N>][4],
                                            Accumulator<T> (&accumulators)[N]) {
  using Real = Accumulator<T>;
  Shares<Real> shares[kInFlight<N>];
#pragma unroll
  for (int sample = 0; sample < kInFlight<N>; ++sample) {
    shares[sample] = located.shares[entry + sample * step];
    load_corners(pixels, located.rows[entry + sample * step], shares[sample], corners[sample]);
  }
#pragma unroll
  for (int sample = 0; sample < kInFlight<N>; ++sample) {
    add_corners(shares[sample].of, corners[sample], accumulators,
                [&](int corner) { return shares[sample].has(corner); });
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(ItemGrid::kMaxThreads, ItemGrid::kBlocksPerSm<T>)
    forward_kernel(const FATOPS_GRID_CONSTANT Problem problem, const ItemGrid grid, T* output) {
  using Real = Accumulator<T>;
  __shared__ LevelTable table;
  auto& located = dynamic_shared<LocatedSamples<Real>>()[block_warp()];
  const int item_lanes = 1 << grid.item_bits;
  const int group_lanes = 1 << grid.group_bits;
  const int groups = item_lanes >> grid.group_bits;
  const int lane = warp_lane() & (item_lanes - 1);
  const int first_entry = located.first_entry(grid.item_bits);
  table.load(problem);
  if (table.wrong) return fill_with_nan(output, problem.items() * problem.channels * int64_t{sizeof(T)});

#pragma unroll 1
  for (int round = 0; round < grid.rounds; ++round) {
    const ItemGrid::Item item = grid.item(problem, table, round);
    Softmax<Real> softmax;
    if (problem.references) softmax = softmax_over_lanes<Real>(problem, problem.item(item.first), item_lanes);

#pragma unroll 1
    for (int first_channel = 0; first_channel < problem.channels; first_channel += group_lanes * N) {
      const int channel = first_channel + (lane & (group_lanes - 1)) * N;
      const Pixels pixels(problem, static_cast<const T*>(problem.value), item.image, item.first.head,
                          min(channel, problem.channels - N));
      Real accumulators[N] = {};
#pragma unroll 1
      for (int first_point = 0; first_point < problem.points; first_point += item_lanes) {
        SampleId id = item.first;
        id.point = min(first_point + lane, problem.points - 1);
        id.level = problem.level_of(id.point);
        const Level level = table.levels[id.level];
        const Real weight = problem.weight<N == 1>(id, softmax);
        Cell<Real> cell = problem.cell<Real, N == 1>(id, level);
        if (first_point + lane >= problem.points) cell.corners = 0;
        __syncwarp();
        located.put(first_entry + lane, cell, level.width, weight);
        __syncwarp();
        const int count = min(item_lanes, problem.points - first_point);
        Pack<T, N> corners[kInFlight<N>][4] = {};
#pragma unroll 1
        for (int sample = lane >> grid.group_bits; sample < count; sample += kInFlight<N> * groups) {
          add_samples(located, first_entry + sample, groups, pixels, corners, accumulators);
        }
      }
      sum_over_groups(accumulators, group_lanes, item_lanes);
      if (item.real && lane < group_lanes && channel < problem.channels) {
        store_narrowed(output + problem.item(item.first) * problem.channels + channel, accumulators);
      }
    }
  }
}

}  // namespace

void forward_cuda(const Problem& problem, void* output, Call& call) {
  if (problem.window) {
    if (takes_window(problem, call.refusals())) {
      if (call.start("window, 16 channels")) forward_window(problem, output, call);
      return;
    }
  } else if (takes_many_queries(problem, call.gpu(), call.refusals())) {
    if (call.start("gather, many queries")) forward_many_queries(problem, output, call);
    return;
  } else if (takes_head_dim_32(problem, call.refusals())) {
    if (call.start("gather, 32 channels")) forward_head_dim_32(problem, output, call);
    return;
  }
  with_lane_width<8>(problem, [&](auto type, auto width) {
    using T = typename decltype(type)::Type;
    const ItemGrid grid(problem, width, call.gpu());
    if (!call.start(width > 1 ? "gather, 16-byte loads" : "gather, scalar loads")) return;
    const size_t shared_bytes = grid.threads / kWarpSize * sizeof(LocatedSamples<Accumulator<T>>);
    launch(call, forward_kernel<T, width>, {grid.blocks(problem), grid.threads, shared_bytes}, problem, grid,
           static_cast<T*>(output));
  });
}

}  // namespace deform_attn
}  // namespace fatops::detail
