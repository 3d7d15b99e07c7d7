// The backward pass. slabs.cuh describes its two phases, and `Correction` in problem.h the gradient.
#include "normalize_rows/slabs.cuh"

namespace fatops::detail::normalization {
namespace {

struct MergeSums {
  template <typename Real>
  __device__ __forceinline__ Partial<Real> operator()(const Partial<Real>& a, const Partial<Real>& b) const {
    return {0, a.first + b.first, a.second + b.second};
  }
};

// Calls `use(offset, feature - mean, the gradient before the activation)` for each of a thread's rows.
// Without a residual the activation's input is computed again, which saves keeping and reading the output. With one,
// the first phase has written this very gradient, so the second reads that in place of two arrays.
template <typename T, int N, typename Use>
__device__ __forceinline__ void for_gradients(const Backward& problem, const ThreadRows<N>& rows, bool is_second_phase,
                                              const Affine<Accumulator<T>> (&affines)[N], const Use& use) {
  using Real = Accumulator<T>;
  struct Loaded {
    Pack<T, N> features, grad, output;
  };
  const bool is_written = is_second_phase && problem.grad_residual != nullptr;
  const T* grads = static_cast<const T*>(is_written ? problem.grad_residual : problem.grad_output);
  const void* output = is_written ? nullptr : problem.output;
  const auto load = [&](int64_t offset) {
    return Loaded{Pack<T, N>::load(static_cast<const T*>(problem.features) + offset), Pack<T, N>::load(grads + offset),
                  load_rows<T, N>(output, offset)};
  };
  rows.template for_each<tuning::kBackwardRowsInFlight>(
      is_second_phase, load, [&](int64_t offset, const Loaded& loaded) {
        Real centred[N], grad[N], inputs[N];
        widen_pack(loaded.features, centred);
        widen_pack(loaded.grad, grad);
#pragma unroll
        for (int index = 0; index < N; ++index) centred[index] -= affines[index].mean;
        if (output != nullptr) {
          widen_pack(loaded.output, inputs);
          through_activation<T>(problem, inputs, grad);
        } else if (!is_written && problem.activation != Activation::linear) {
#pragma unroll
          for (int index = 0; index < N; ++index)
            inputs[index] = fma(centred[index], affines[index].scale, affines[index].bias);
          round_to<T>(inputs);
          through_activation<T>(problem, inputs, grad);
        }
        use(offset, centred, grad);
      });
}

template <typename T, int N>
__global__ void __launch_bounds__(tuning::kThreads)
    normalize_backward_kernel(const Backward problem, const Slabs slabs) {
  using Real = Accumulator<T>;
  __shared__ TileReduction<Real, MergeSums> reduction;
  __shared__ Affine<Real> tile[kTile];
  __shared__ Correction<Real> tile_corrections[kTile];
  if (!slabs.writes) pdl_launch_dependents();
  const ThreadRows<N> rows(problem, slabs);
  const int channel = slabs.first_channel() + block_thread();
  const bool owns_channel = reduction.owns_channel(problem, slabs);
  if (block_thread() < kTile)
    tile[block_thread()] = owns_channel ? known_affine<Real>(problem, channel) : Affine<Real>{};
  __syncthreads();
  Affine<Real> affines[N];
#pragma unroll
  for (int index = 0; index < N; ++index) affines[index] = tile[rows.column() + index];

  Partial<Real> total;
  if (slabs.reduces) {
    Real sums[N] = {}, products[N] = {};
    for_gradients<T>(problem, rows, false, affines, [&](int64_t offset, const Real(&centred)[N], const Real(&grad)[N]) {
      if (problem.grad_residual != nullptr) store_narrowed(static_cast<T*>(problem.grad_residual) + offset, grad);
#pragma unroll
      for (int index = 0; index < N; ++index) {
        sums[index] += grad[index];
        products[index] += grad[index] * centred[index];
      }
    });
    total = reduction.of_threads(problem, slabs, Real{0}, sums, products);
    if (!slabs.writes) return;
  } else {
    total = reduction.of_slabs(problem, slabs);
  }
  if (owns_channel) {
    const Affine<Real> affine = tile[block_thread()];
    tile_corrections[block_thread()] = correction_of(problem, affine, total.first, total.second);
    if (slabs.slab() == 0) {
      problem.grad_bias.store(channel, total.first);
      problem.grad_weight.store(channel, problem.rows > 0 ? total.second * affine.inverse_deviation : 0);
    }
  }
  __syncthreads();
  if (problem.grad_features == nullptr || rows.count() == 0) return;

  Correction<Real> corrections[N];
#pragma unroll
  for (int index = 0; index < N; ++index) corrections[index] = tile_corrections[rows.column() + index];
  for_gradients<T>(problem, rows, true, affines, [&](int64_t offset, const Real(&centred)[N], Real(&grad)[N]) {
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if (problem.from_batch) grad[index] -= fma(centred[index], corrections[index].slope, corrections[index].offset);
      grad[index] *= affines[index].scale;
    }
    store_narrowed(static_cast<T*>(problem.grad_features) + offset, grad);
  });
}

}  // namespace

void backward_cuda(const Backward& problem, Call& call) {
  launch_phases(problem, call, true, problem.grad_features != nullptr, [](auto type, auto width) {
    return normalize_backward_kernel<typename decltype(type)::Type, decltype(width)::value>;
  });
}

}  // namespace fatops::detail::normalization
