// The forward kernel's walk, taking dot products where that one takes sums.
#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {
namespace {

template <typename T, int N>
constexpr int kInFlight = by_query::backward_in_flight(FATOPS_ARCH, N * sizeof(T));

template <typename Real>
struct WarpState {
  LocatedSamples<Real> located;
  Shares<Real> dots[LocatedSamples<Real>::kEntries];
};

// One lane's channels of one item.
template <typename T, int N>
struct LaneWork {
  using Real = Accumulator<T>;
  Pixels<const T> pixels;
  Real grad[N];
  bool owns_channels;

  __device__ __forceinline__ void take_samples(WarpState<Real>& state, int entry, int step, int group_lanes) const {
    Shares<Real> shares[kInFlight<T, N>];
    Pack<T, N> corners[kInFlight<T, N>][4] = {};
#pragma unroll
    for (int sample = 0; sample < kInFlight<T, N>; ++sample) {
      shares[sample] = state.located.shares[entry + sample * step];
      load_corners(pixels, state.located.rows[entry + sample * step], shares[sample], corners[sample]);
    }
#pragma unroll
    for (int sample = 0; sample < kInFlight<T, N>; ++sample) {
      Real dots[4] = {};
      if (owns_channels) dot_corners(grad, corners[sample], dots);
      const Real dot = sum_four_over_group(dots, group_lanes);
      const int lane = warp_lane() & (group_lanes - 1);
      if (lane < 4) state.dots[entry + sample * step].of[lane] += dot;
    }
  }

  __device__ __forceinline__ void scatter(const Pixels<Real>& sums, int2 rows, const Shares<Real>& shares) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      Real parts[N];
#pragma unroll
      for (int channel = 0; channel < N; ++channel) parts[channel] = shares.of[corner] * grad[channel];
      if (shares.has(corner)) atomic_add(sums.at((corner / 2 == 0 ? rows.x : rows.y) + corner % 2), parts);
    }
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(ItemGrid::kMaxThreads, ItemGrid::kBlocksPerSm<T>)
    by_query_kernel(const FATOPS_GRID_CONSTANT Problem problem, const FATOPS_GRID_CONSTANT Backward backward,
                    const ItemGrid grid) {
  using Real = Accumulator<T>;
  __shared__ LevelTable table;
  auto& state = dynamic_shared<WarpState<Real>>()[block_warp()];
  const int item_lanes = 1 << grid.item_bits;
  const int group_lanes = 1 << grid.group_bits;
  const int groups = item_lanes >> grid.group_bits;
  const int lane = warp_lane() & (item_lanes - 1);
  const int first_entry = state.located.first_entry(grid.item_bits);
  table.load(problem);
  if (table.wrong) return backward.fail();

#pragma unroll 1
  for (int round = 0; round < grid.rounds; ++round) {
    const ItemGrid::Item item = grid.item(problem, table, round);
    const T* grad_row = static_cast<const T*>(backward.grad_output) + problem.item(item.first) * problem.channels;
#pragma unroll 1
    for (int first_point = 0; first_point < problem.points; first_point += item_lanes) {
      SampleId id = item.first;
      id.point = min(first_point + lane, problem.points - 1);
      id.level = problem.level_of(id.point);
      const bool real = item.real && first_point + lane < problem.points;
      const Real weight = problem.weight<N == 1>(id, backward.softmax<Real>(problem, id));
      Cell<Real> cell = problem.cell<Real, N == 1>(id, table.levels[id.level]);
      if (!real) cell.corners = 0;
      state.located.put(first_entry + lane, cell, table.levels[id.level].width, weight);
      state.dots[first_entry + lane] = {};
      __syncwarp();

      const int count = min(item_lanes, problem.points - first_point);
#pragma unroll 1
      for (int first_channel = 0; first_channel < problem.channels; first_channel += group_lanes * N) {
        const int wanted = first_channel + (lane & (group_lanes - 1)) * N;
        const int channel = min(wanted, problem.channels - N);
        LaneWork<T, N> work{
            {problem, static_cast<const T*>(problem.value), item.image, id.head, channel}, {}, wanted == channel};
        load_widened(grad_row + channel, work.grad);
#pragma unroll 1
        for (int sample = 0; sample < count; sample += kInFlight<T, N> * groups) {
          work.take_samples(state, first_entry + sample + (lane >> grid.group_bits), groups, group_lanes);
        }
        pdl_wait();
        if (backward.sums != nullptr && work.owns_channels) {
          const Pixels sums(problem, static_cast<Real*>(backward.sums), item.image, id.head, channel);
#pragma unroll 1
          for (int entry = first_entry + (lane >> grid.group_bits); entry < first_entry + count; entry += groups) {
            work.scatter(sums, state.located.rows[entry], state.located.shares[entry]);
          }
        }
      }
      __syncwarp();
      if (real) {
        const auto dots = state.dots[first_entry + lane];
        backward.store_sample<N == 1>(problem, id, table.levels[id.level], cell, weight,
                                      backward.softmax<Real>(problem, id), dots.of);
      }
    }
  }
  pdl_wait();
}

}  // namespace

void backward_by_query(const Problem& problem, const Backward& backward, const Call& call) {
  with_lane_width<kBackwardLaneChannels>(problem, [&](auto type, auto width) {
    using T = typename decltype(type)::Type;
    const ItemGrid grid(problem, width, call.gpu());
    const size_t shared_bytes = grid.threads / kWarpSize * sizeof(WarpState<Accumulator<T>>);
    launch(call, by_query_kernel<T, width>,
           Grid{grid.blocks(problem), grid.threads, shared_bytes}.with_pdl(backward.sums != nullptr), problem, backward,
           grid);
  });
}

}  // namespace fatops::detail::deform_attn
