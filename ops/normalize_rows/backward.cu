// The backward pass. slabs.cuh describes its two phases, and `Correction` in problem.h the gradient.
#include "normalize_rows/slabs.cuh"

namespace fatops::detail::normalization {
namespace {

template <typename Real>
struct MergeSums {
  Partial<Real> sums{};
  Real rows = 0;  // Not counted.

  __device__ __forceinline__ explicit MergeSums(const Partial<Real>& /*first*/) {}

  __device__ __forceinline__ void add(const Partial<Real>& part, Real /*its_rows*/) {
    sums = {sums.first + part.first, sums.second + part.second};
  }

  __device__ __forceinline__ Partial<Real> total() const { return sums; }
};

// Each of a thread's rows as (feature - mean, the gradient before the activation).
// Without a residual the activation's input is computed again, which saves keeping and reading the output. With one,
// the first phase has written this very gradient, so the second reads that in place of two arrays.
template <typename T, int N, bool SecondPhase>
class GradientRows {
  using Real = Accumulator<T>;

 public:
  __device__ __forceinline__ GradientRows(const Backward& problem, const ThreadRows<N>& rows, int count)
      : problem_(problem),
        is_written_(SecondPhase && problem.grad_residual != nullptr),
        features_(problem.features, problem.channels, rows),
        grad_(is_written_ ? problem.grad_residual : problem.grad_output,
              is_written_ ? problem.channels : problem.grad_pitch, rows),
        output_(is_written_ ? nullptr : problem.output, problem.channels, rows),
        ahead_(count, [this](Loaded& loaded) { load(loaded); }) {}

  template <typename Use>
  __device__ __forceinline__ void for_each(const Affine<Real> (&affines)[N], const Use& use) {
    ahead_.for_each([this](Loaded& loaded) { load(loaded); },
                    [&](const Loaded& loaded) {
                      Real centred[N], grad[N], inputs[N];
                      widen_pack(loaded.features, centred);
                      widen_pack(loaded.grad, grad);
#pragma unroll
                      for (int index = 0; index < N; ++index) centred[index] -= affines[index].mean;
                      if (output_) {
                        widen_pack(loaded.output, inputs);
                        through_activation<T>(problem_, inputs, grad);
                      } else if (!is_written_ && problem_.activation != Activation::linear) {
#pragma unroll
                        for (int index = 0; index < N; ++index)
                          inputs[index] = fma(centred[index], affines[index].scale, affines[index].bias);
                        round_to<T>(inputs);
                        through_activation<T>(problem_, inputs, grad);
                      }
                      use(centred, grad);
                    });
  }

 private:
  struct Loaded {
    Pack<T, N> features, grad, output;
  };

  __device__ __forceinline__ void load(Loaded& loaded) {
    loaded.features = features_.load();
    loaded.grad = grad_.load();
    if (output_) loaded.output = output_.load();
  }

  const Backward& problem_;
  bool is_written_;
  Cursor<T, N, SecondPhase> features_, grad_, output_;
  Lookahead<tuning::kBackwardRowsInFlight, Loaded> ahead_;
};

template <typename T, int N>
__global__ void __launch_bounds__(tuning::kThreads, 1)
    normalize_backward_kernel(const Backward problem, const Slabs slabs) {
  using Real = Accumulator<T>;
  __shared__ TileReduction<Real, N, MergeSums<Real>> reduction;
  __shared__ Affine<Real> tile[tuning::kMaxTile];
  __shared__ Correction<Real> tile_corrections[tuning::kMaxTile];
  const ThreadRows<N> rows(problem, slabs);
  const int channel = slabs.first_channel() + block_thread();
  const bool owns_channel = slabs.owns_channel(problem);
  const auto share_affine = [&] {
    if (block_thread() < slabs.tile)
      tile[block_thread()] = owns_channel ? known_affine<Real>(problem, channel) : Affine<Real>{};
  };
  Affine<Real> affines[N];
  const auto read_affines = [&] {
    __syncthreads();
#pragma unroll
    for (int index = 0; index < N; ++index) affines[index] = tile[rows.column + index];
  };
  begin_launch(!slabs.reduces);
  Partial<Real> total;
  if (slabs.reduces) {
    GradientRows<T, N, false> gradients(problem, rows, rows.count);
    Cursor<T, N, false> grad_residual(problem.grad_residual, problem.channels, rows);
    share_affine();
    read_affines();
    Real sums[N] = {}, products[N] = {};
    gradients.for_each(affines, [&](const Real(&centred)[N], const Real(&grad)[N]) {
      if (grad_residual) grad_residual.store(grad);
#pragma unroll
      for (int index = 0; index < N; ++index) {
        sums[index] += grad[index];
        products[index] += grad[index] * centred[index];
      }
    });
    total = reduction.of_threads(problem, slabs, sums, products);
    if (!slabs.writes) return;
  } else {
    share_affine();
    pdl_wait();
  }

  Cursor<T, N, true> grad_features(problem.grad_features, problem.channels, rows);
  GradientRows<T, N, true> gradients(problem, rows, grad_features ? rows.count : 0);
  if (!slabs.reduces) total = reduction.of_slabs(problem, slabs);
  if (owns_channel) {
    const Affine<Real> affine = tile[block_thread()];
    tile_corrections[block_thread()] = correction_of(problem, affine, total.first, total.second);
    if (slabs.slab() == 0) {
      problem.grad_bias.store(channel, total.first);
      problem.grad_weight.store(channel, problem.rows > 0 ? total.second * affine.inverse_deviation : 0);
    }
  }
  read_affines();
  if (!grad_features || rows.count == 0) return;

  Correction<Real> corrections[N];
#pragma unroll
  for (int index = 0; index < N; ++index) corrections[index] = tile_corrections[rows.column + index];
  gradients.for_each(affines, [&](const Real(&centred)[N], Real(&grad)[N]) {
#pragma unroll
    for (int index = 0; index < N; ++index) {
      if (problem.from_batch) grad[index] -= fma(centred[index], corrections[index].slope, corrections[index].offset);
      grad[index] *= affines[index].scale;
    }
    grad_features.store(grad);
  });
}

}  // namespace

void backward_cuda(const Backward& problem, Call& call) {
  launch_phases(problem, call, true, problem.grad_features != nullptr, [](auto type, auto width) {
    return normalize_backward_kernel<typename decltype(type)::Type, decltype(width)::value>;
  });
}

}  // namespace fatops::detail::normalization
