#include "core/simd.h"
#include "core/threads.h"
#include "normalize_rows/problem.h"

namespace fatops::detail::normalization {
namespace {

constexpr int64_t kElementsPerTask = 1 << 16;

template <typename Real>
void normalize(const Problem& problem, Call& call) {
  const int channels = problem.channels;
  auto* means = call.scratch<Real>(channels);
  auto* scales = call.scratch<Real>(channels);
  auto* biases = call.scratch<Real>(channels);
  if (!call.start("rows") || problem.rows == 0) return;
  for (int channel = 0; channel < channels; ++channel) {
    const double weight = problem.weight ? problem.weight.load<double>(channel) : 1;
    means[channel] = problem.mean.load<Real>(channel);
    scales[channel] =
        static_cast<Real>(weight / __builtin_sqrt(problem.variance.load<double>(channel) + problem.epsilon));
    biases[channel] = problem.bias ? problem.bias.load<Real>(channel) : 0;
  }
  const int64_t rows_per_task = ceil_div(kElementsPerTask, channels);
  parallel_ranges(call.threads(), problem.rows, rows_per_task, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const Real* from = static_cast<const Real*>(problem.features) + row * channels;
      Real* to = static_cast<Real*>(problem.output) + row * channels;
      for (int channel = 0; channel < channels; ++channel)
        to[channel] = (from[channel] - means[channel]) * scales[channel] + biases[channel];
    }
  });
}

}  // namespace

template <>
void normalize_cpu<kIsa>(const Problem& problem, Call& call) {
  problem.dtype == DType::f64 ? normalize<double>(problem, call) : normalize<float>(problem, call);
}

}  // namespace fatops::detail::normalization
