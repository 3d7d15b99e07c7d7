#include "filtered_lrelu/bands.cuh"

#include <cfloat>

namespace fatops::detail::filtered {
namespace {

struct Job {
  Stage stage;
  Origins origins;
  bool upsamples;
};

// The first such lane, or lane 0 if every value is NaN.
inline __device__ int lane_of_largest(float value) {
  float most = value;
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    most = fmaxf(most, __shfl_xor_sync(kWholeWarp, most, distance));
  return max(__ffs(static_cast<int>(__ballot_sync(kWholeWarp, value == most))) - 1, 0);
}

// What is left of a filter: [tap of the first pass][tap of the second], with a lane for each row or each column.
class Residual {
 public:
  using Matrix = float[kMostTaps][kWarpSize + 1];

  __device__ Residual(Matrix& matrix, const Job& job) : matrix_(matrix) {
    const Stage& stage = job.stage;
#pragma unroll 4
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const int row = job.upsamples ? tap : warp_lane(), column = job.upsamples ? warp_lane() : tap;
      const bool inside = row < stage.y.taps && column < stage.x.taps;
      matrix_[tap][warp_lane()] = inside ? stage.tap<float>(row, column) * static_cast<float>(stage.gain) : 0;
    }
    __syncwarp();
  }

  __device__ float column_energy() const {
    float sum = 0;
    for (const auto& row : matrix_) sum += row[warp_lane()] * row[warp_lane()];
    return sum;
  }

  // Takes out a term close to the largest singular one. It is a projection, so the terms are orthogonal and their
  // rounding errors do not grow, and each lowers the rank by one. `first` has length 1.
  __device__ void extract(float& first, float& second) {
    second = warp_lane() == lane_of_largest(column_energy()) ? 1 : 0;
#pragma unroll 1
    for (int round = 0; round < 3; ++round) {
      first = normalised(product<false>(normalised(second)));
      second = product<true>(first);
    }
    __syncwarp();
#pragma unroll 4
    for (int tap = 0; tap < kMostTaps; ++tap) matrix_[tap][warp_lane()] -= __shfl_sync(kWholeWarp, first, tap) * second;
    __syncwarp();
  }

 private:
  static __device__ float normalised(float element) { return element / sqrtf(sum_over_lanes(element * element)); }

  template <bool Transposed>
  __device__ float product(float element) const {
    const int own = lesser(warp_lane(), kMostTaps - 1);
    float sum = 0;
#pragma unroll 8
    for (int tap = 0; tap < kMostTaps; ++tap) {
      sum += (Transposed ? matrix_[tap][own] : matrix_[own][tap]) * __shfl_sync(kWholeWarp, element, tap);
    }
    return warp_lane() < kMostTaps ? sum : 0;
  }

  Matrix& matrix_;
};

// A scale moves freely from one pass to the other. Each lane tries one a little below `most`, and that which rounds the
// taps best is returned. The error of their sum counts too: it is the gain for a smooth image, and does not average
// out.
inline __device__ float best_scale(float first, float second, float most, DType dtype) {
  const float scale = most * (0.75F + static_cast<float>(warp_lane()) / (4 * kWarpSize));
  const auto rounding = [&](float own_tap, float factor) {
    float squares = 0, sum = 0, energy = FLT_MIN;
#pragma unroll 4
    for (int index = 0; index < kMostTaps; ++index) {
      const float tap = __shfl_sync(kWholeWarp, own_tap, index) * factor;
      const float error = (dtype == DType::f16 ? widen(narrow<Half>(tap)) : widen(narrow<BFloat16>(tap))) - tap;
      squares += error * error;
      sum += error;
      energy += tap * tap;
    }
    return (squares + sum * sum) / energy;
  };
  return __shfl_sync(kWholeWarp, scale, lane_of_largest(-rounding(first, scale) - rounding(second, 1 / scale)));
}

// The banded matrix of one pass. Each lane holds one of its taps.
struct Band {
  const Axis& axis;
  Origin origin;
  float tap;
  DType dtype;

  // This lane's two elements of the 8 x 8 block that begins at `output` and `input`. Inputs are K. In both operands,
  // lane 4 g + t holds output g and inputs 2 t and 2 t + 1.
  __device__ uint32_t block(int output, int input) const {
    const int index = (origin.input + input + warp_lane() % 4 * 2) * axis.up + axis.pad -
                      (origin.output + output + warp_lane() / 4) * axis.down;
    const float pair[] = {at(index), at(index + axis.up)};
    return dtype == DType::f16 ? bit_cast<uint32_t>(narrow_pack<Half>(pair))
                               : bit_cast<uint32_t>(narrow_pack<BFloat16>(pair));
  }

  __device__ float at(int index) const {
    const float value = __shfl_sync(kWholeWarp, tap, index & (kWarpSize - 1));
    return within(index, kMostTaps) ? value : 0;
  }

  __device__ Fragment as_a(int input) const {
    return {block(0, input), block(8, input), block(0, input + 8), block(8, input + 8)};
  }

  __device__ Fragment as_two_b(int output, int other_output, int input) const {
    return {block(output, input), block(output, input + 8), block(other_output, input), block(other_output, input + 8)};
  }
};

// A warp for each stage.
__global__ void __launch_bounds__(kWarpSize)
    bands_kernel(const FATOPS_GRID_CONSTANT Job up, const FATOPS_GRID_CONSTANT Job down, Bands* bands,
                 int* saw_non_finite) {
  if constexpr (FATOPS_ARCH >= kTensorCoreArch) {
    __shared__ Residual::Matrix matrix;
    pdl_launch_dependents();
    if (global_thread() == 0) *saw_non_finite = 0;
    const Job& job = blockIdx.x == 0 ? up : down;
    const Stage& stage = job.stage;
    Residual residual(matrix, job);
    // What is dropped is no more than what rounding the taps would change.
    const float tolerance = stage.dtype == DType::f16 ? 0x1p-12F : 0x1p-9F;
    const float negligible = sum_over_lanes(residual.column_energy()) * tolerance * tolerance;
    int count = 0;
    for (; count < kMostTaps; ++count) {
      // A filter that is not finite never passes, and gives NaN.
      const bool done = sum_over_lanes(residual.column_energy()) - negligible <= 0;
      if (done && count > 0) break;
      float first = 1, second = 0;
      if (!done) residual.extract(first, second);
      // Between the passes, values then have the magnitude of the stage's input.
      const float scale =
          best_scale(first, second, static_cast<float>(stage.x.up) / sum_over_lanes(fabsf(first)), stage.dtype);
      const Band first_band{job.upsamples ? stage.y : stage.x, job.upsamples ? job.origins.y : job.origins.x,
                            first * scale, stage.dtype};
      const Band second_band{job.upsamples ? stage.x : stage.y, job.upsamples ? job.origins.x : job.origins.y,
                             second / scale, stage.dtype};
      Term& term = bands[blockIdx.x].terms[count];
#pragma unroll 1
      for (int index = 0; index < (job.upsamples ? 1 : 3 * stage.x.down / 2); ++index)
        term.first[index][warp_lane()] = first_band.as_a(16 * index);
#pragma unroll 1
      for (int index = 0; index < stage.x.up * stage.x.down / 2; ++index) {
        const int output = job.upsamples ? 16 * index : 0;
        term.second[index][warp_lane()] =
            second_band.as_two_b(output, job.upsamples ? output + 8 : -8, job.upsamples ? 0 : 16 * index);
      }
    }
    if (warp_lane() == 0) bands[blockIdx.x].count = count;
  }
}

}  // namespace

void make_bands(const Problem& problem, const Origins& up, const Origins& down, Bands* bands, int* saw_non_finite,
                const Call& call) {
  launch(call, bands_kernel, {2, kWarpSize}, Job{problem.up, up, true}, Job{problem.down, down, false}, bands,
         saw_non_finite);
}

}  // namespace fatops::detail::filtered
