// A group of lanes takes a row, and each lane N channels at a time. The program is interpreted: its branches are the
// same for every thread, and one kernel serves every chain and dtype.
#include "core/cuda/packs.cuh"
#include "core/layout.h"
#include "sparse_network/pointwise.h"

namespace fatops::detail::network {
namespace {

constexpr int kThreads = 256;
constexpr int kFloatsPerLane = 4;

template <int N, typename T>
__device__ __forceinline__ bool is_whole_pack(const Matrix& matrix, const T* first, int count) {
  return N > 1 && count >= N && matrix.channel_stride == 1 && is_aligned(first, N * sizeof(T));
}

// Calls `body(elements)`. An fp32 program has no fp64 array.
template <typename Real, typename Body>
__device__ __forceinline__ void with_elements_for(const AnyFloats& array, const Body& body) {
  with_elements(array, [&](auto* elements) {
    if constexpr (sizeof(*elements) <= sizeof(Real)) body(elements);
  });
}

template <typename Real, int N>
__device__ __forceinline__ void load(const Instruction& instruction, int64_t row, int channel, int count,
                                     Real (&to)[N]) {
  const Matrix& matrix = instruction.operand;
  int64_t first = 0;
  if (!instruction.find_row(row, first)) return;
  with_elements_for<Real>(matrix.elements, [&](const auto* elements) {
    const auto* from = elements + first + channel * matrix.channel_stride;
    if constexpr (N > 1) {
      // Not a constant load: the layer that writes it may still have been running when this kernel began.
      using Elements = Pack<std::decay_t<decltype(*from)>, N>;
      if (is_whole_pack<N>(matrix, from, count)) return widen_pack(Elements::load(from), to);
    }
#pragma unroll
    for (int index = 0; index < N; ++index) to[index] = widen(from[min(index, count - 1) * matrix.channel_stride]);
  });
}

template <typename Real, int N>
__device__ __forceinline__ void store(const Matrix& matrix, int64_t row, int channel, int count,
                                      const Real (&from)[N]) {
  with_elements_for<Real>(matrix.elements, [&](auto* elements) {
    auto* to = elements + row * matrix.row_stride + channel * matrix.channel_stride;
    if constexpr (N > 1) {
      if (is_whole_pack<N>(matrix, to, count)) return store_narrowed(to, from);
    }
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if (index < count) to[index * matrix.channel_stride] = narrow<std::decay_t<decltype(*to)>>(from[index]);
    }
  });
}

template <typename Real, int N>
__global__ void __launch_bounds__(kThreads)
    pointwise_kernel(const FATOPS_GRID_CONSTANT Program program, int lane_bits) {
  pdl_wait();
  pdl_launch_dependents();
  const int lanes = 1 << lane_bits, lane = warp_lane() & (lanes - 1);
  const int64_t row = global_thread() >> lane_bits;
  Real total = program.empty_fold<Real>();
#pragma unroll 1
  for (int channel = lane * N; row < program.rows && channel < program.channels; channel += lanes * N) {
    const int count = program.channels - channel;
    Real values[N] = {};
#pragma unroll 1
    for (int step = 0; step < program.length; ++step) {
      const Instruction& instruction = program.instructions[step];
      Real operands[N] = {};
      if (has_operand(instruction.function)) load(instruction, row, channel, count, operands);
      with_function<Real>(instruction.function, [&](auto function) {
#pragma unroll
        for (int index = 0; index < N; ++index) values[index] = function(values[index], operands[index]);
      });
    }
    if (program.fold == Fold::none) {
      store(program.result, row, channel, count, values);
      continue;
    }
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if (index < count) total = program.folded(total, values[index]);
    }
  }
  if (program.fold == Fold::none) return;
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    total = program.folded(total, __shfl_xor_sync(kWholeWarp, total, distance));
  if (row < program.rows && lane == 0) program.result.elements.store(row * program.result.row_stride, total);
}

}  // namespace

void pointwise_cuda(const Program& program, bool follows_layer, const Call& call) {
  const int lane_bits = lesser(log2_ceil(ceil_div(program.channels, program.is_double ? 1 : kFloatsPerLane)), 5);
  launch(call, program.is_double ? pointwise_kernel<double, 1> : pointwise_kernel<float, kFloatsPerLane>,
         grid_for(program.rows << lane_bits, kThreads).with_pdl(follows_layer), program, lane_bits);
}

}  // namespace fatops::detail::network
