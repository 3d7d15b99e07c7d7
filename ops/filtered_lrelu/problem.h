// A checked filtered_lrelu call. Its derivatives are the same problem with other numbers, so there is only one:
// upsample, act on each sample, downsample.
#pragma once

#include <cmath>

#include "upfirdn2d/problem.h"

namespace fatops::detail::filtered {

using resample::Axis;
using resample::Planes;
using resample::Reach;
using Stage = resample::Problem;

// "Pieces" are the sign and clamp bitmask: two bits for each sample, which say what linear piece of the activation it
// took. kernels.cuh has their two layouts; the CPU's is that by rows.
constexpr uint32_t kNegative = 1;
constexpr uint32_t kClamped = 2;

enum class Mode : int {
  activate,
  record,  // Also writes the pieces.
  replay,  // Multiplies by the slopes of recorded pieces.
};

template <typename Real>
struct Rectifier {
  Real slope;
  Real clamp;

  // Returns the piece. NaN passes through.
  FATOPS_INLINE uint32_t activate(Real& sample) const {
    const bool negative = sample < 0;
    if (negative) sample *= slope;
    const bool clamped = ::fabs(sample) > clamp;
    if (clamped) sample = ::copysign(clamp, sample);
    return (negative ? kNegative : 0) | (clamped ? kClamped : 0);
  }

  FATOPS_INLINE void replay(Real& sample, uint32_t piece) const {
    if ((piece & kNegative) != 0) sample *= slope;
    if ((piece & kClamped) != 0) sample = 0;
  }
};

struct Problem {
  Stage up;    // From the input to the samples. Its gain includes the activation's.
  Stage down;  // From the samples to the output.
  Mode mode;
  double slope;
  double clamp;
  AnyFloats bias;  // [C], added to the input, or absent.
  AnyFloats sums;  // [C], the output's, or absent.
  uint8_t* pieces;
  int64_t piece_bytes;  // Of one plane.
  // [N, C] in the accumulator type, or absent. With them, the input and the output are dense with their channels last,
  // and have `spare_channels` more than the stages. The output's are zeros.
  AnyFloats input_scales, output_scales;
  int64_t spare_channels;

  FATOPS_INLINE int64_t planes() const { return up.batch * up.channels; }
  FATOPS_INLINE int piece_pitch() const { return ceil_div(up.x.out, 4); }

  template <typename Real>
  FATOPS_INLINE Rectifier<Real> rectifier() const {
    return {static_cast<Real>(slope), static_cast<Real>(clamp)};
  }

  template <typename Real>
  FATOPS_INLINE Real bias_of(int64_t channel) const {
    return bias ? bias.load<Real>(channel) : 0;
  }

  template <typename Real>
  static FATOPS_INLINE Real scale_of(const AnyFloats& scales, int64_t plane) {
    return scales ? static_cast<const Real*>(scales.data)[plane] : 1;
  }

  // What a kernel clears first, if it does not write the spare channels.
  FATOPS_HOST_INLINE int64_t output_bytes_to_clear() const {
    return spare_channels > 0 ? down.batch * down.output.batch_stride * size_of(down.dtype) : 0;
  }
};

// The arrays whose addresses `problem` holds, for kernels that need them copied to another layout.
struct Sides {
  View input;
  View output;
};

template <Isa>
void filter_cpu(const Problem& problem, Call& call);
void filter_cuda(const Problem& problem, const Sides& sides, Call& call);

}  // namespace fatops::detail::filtered
