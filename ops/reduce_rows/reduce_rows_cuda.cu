// A thread owns 16 bytes of one result row and walks the row's links, so a row's threads read whole source rows side by
// side. Long lists, such as a batch item's in global pooling, are cut into pieces that a second kernel merges.
#include "core/cuda/packs.cuh"
#include "core/cuda/sort.cuh"
#include "reduce_rows/problem.h"

namespace fatops::detail::rows {
namespace {

constexpr int kThreads = 256;
// A row can be fetched only once its index has come. Taking several links at a time overlaps both waits.
constexpr int kLinksInFlight = 4;

template <typename T, int N>
struct Totals {
  using Real = Accumulator<T>;
  Partial<Real> of[N];

  __device__ __forceinline__ void add(const Pass& pass, const Link& link, const Pack<T, N>& pack, int channel) {
    Real values[N];
    widen_pack(pack, values);
    if (pass.is_max()) {
#pragma unroll
      for (int index = 0; index < N; ++index) {
        if (of[index].yields_to(values[index])) of[index] = {values[index], link.number};
      }
      return;
    }
    if (pass.winners != nullptr) {
      const int32_t* winners = pass.winners + int64_t{link.source} * pass.channels + channel;
#pragma unroll
      for (int index = 0; index < N; ++index) values[index] = __ldg(winners + index) == link.number ? values[index] : 0;
    } else if (pass.factors != nullptr) {
      Real factors[N];
      load_widened(static_cast<const T*>(pass.factors) + int64_t{link.factor} * pass.channels + channel, factors);
#pragma unroll
      for (int index = 0; index < N; ++index) values[index] *= factors[index];
    }
    const Real scale = pass.scale<Real>(link);
#pragma unroll
    for (int index = 0; index < N; ++index) of[index] = {of[index].value + values[index] * scale, of[index].mark + 1};
  }
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const Pass pass) {
  using Real = Accumulator<T>;
  const int packs = pass.channels / N;
  const int64_t piece = global_thread() / packs;
  if (piece >= pass.pieces()) return;
  const auto channel = static_cast<int>(global_thread() - piece * packs) * N;
  const int part = pass.parts == 1 ? 0 : static_cast<int>(piece) / pass.rows;
  const int row = static_cast<int>(piece) - part * pass.rows;

  Totals<T, N> totals;
#pragma unroll
  for (int index = 0; index < N; ++index) totals.of[index] = {0, pass.first_mark()};
  const T* source = static_cast<const T*>(pass.source) + channel;
  const Span span = pass.span(row, part);
#pragma unroll 1
  for (int first = span.begin; first < span.end; first += kLinksInFlight) {
    Link links[kLinksInFlight];
    Pack<T, N> fetched[kLinksInFlight] = {};
#pragma unroll
    for (int index = 0; index < kLinksInFlight; ++index) {
      links[index] = first + index < span.end ? pass.link(row, first + index) : Link{0, -1, 0};
    }
#pragma unroll
    for (int index = 0; index < kLinksInFlight; ++index) {
      const int64_t from = links[index].source;
      if (from >= 0) fetched[index] = Pack<T, N>::load_constant(source + from * pass.channels);
    }
#pragma unroll
    for (int index = 0; index < kLinksInFlight; ++index) {
      if (links[index].source >= 0) totals.add(pass, links[index], fetched[index], channel);
    }
  }

  const int64_t element = piece * pass.channels + channel;
  if (pass.partial_values != nullptr) {
#pragma unroll
    for (int index = 0; index < N; ++index) {
      static_cast<Real*>(pass.partial_values)[element + index] = totals.of[index].value;
      pass.partial_marks[element + index] = totals.of[index].mark;
    }
    return;
  }
  Real values[N];
#pragma unroll
  for (int index = 0; index < N; ++index) values[index] = pass.finish(row, channel + index, totals.of[index]);
  store_narrowed(static_cast<T*>(pass.result.data) + element, values);
}

// A warp for each element of the result.
template <typename Real>
__global__ void merge_kernel(const Pass pass) {
  const int64_t element = global_thread() / kWarpSize;
  if (element >= int64_t{pass.rows} * pass.channels) return;
  Partial<Real> total = pass.merged_parts<Real>(element, warp_lane(), kWarpSize);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const Real value = __shfl_xor_sync(kWholeWarp, total.value, distance);
    total = pass.merged(total, {value, __shfl_xor_sync(kWholeWarp, total.mark, distance)});
  }
  if (warp_lane() == 0)
    pass.result.store(element, pass.finish(element / pass.channels, element % pass.channels, total));
}

__global__ void name_groups_kernel(const GroupProblem problem, uint32_t* groups, int32_t* links) {
  const int64_t link = global_thread();
  if (link >= problem.links) return;
  groups[link] = problem.group_of(link);
  links[link] = static_cast<int32_t>(link);
}

__global__ void find_starts_kernel(const GroupProblem problem, const uint32_t* sorted_groups) {
  const int64_t target = global_thread();
  if (target > problem.target_rows) return;
  int low = 0;
  for (int high = problem.links; low < high;) {
    const int middle = low + (high - low) / 2;
    if (sorted_groups[middle] < target) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  problem.starts[target] = low;
}

template <typename T>
void reduce(const Pass& pass, const Call& call) {
  const int width = pass.channels % kPerVector<T> == 0 ? kPerVector<T> : 1;
  launch(call, width > 1 ? reduce_kernel<T, kPerVector<T>> : reduce_kernel<T, 1>,
         grid_for(pass.pieces() * (pass.channels / width), kThreads), pass);
  if (pass.partial_values == nullptr) return;
  launch(call, merge_kernel<Accumulator<T>>, grid_for(int64_t{pass.rows} * pass.channels * kWarpSize, kThreads), pass);
}

}  // namespace

void reduce_cuda(const Problem& problem, Call& call) {
  if (!call.start(problem.passes[0].parts > 1 ? "rows in pieces" : "rows")) return;
  with_float_type(problem.dtype, [&](auto type) {
    for (const Pass& pass : problem.passes) {
      if (pass.rows > 0) reduce<typename decltype(type)::Type>(pass, call);
    }
  });
}

void group_cuda(const GroupProblem& problem, Call& call) {
  const PairSort by_target(call, problem.links, greater(log2_ceil(problem.target_rows + 1), 1));
  if (!call.start("radix sort")) return;
  launch(call, name_groups_kernel, grid_for(problem.links, kThreads), problem, by_target.keys(), by_target.values());
  by_target.run(call, problem.links, problem.entries);
  launch(call, find_starts_kernel, grid_for(problem.target_rows + 1, kThreads), problem, by_target.sorted_keys());
}

}  // namespace fatops::detail::rows
