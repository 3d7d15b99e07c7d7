// Upsampling and downsampling in fp32 for a lane that walks down four columns of samples, with its state in registers.
//
// Each stage has its taps in the order in which it reads them, with the gain. `Taps::read` is for the whole block.
// A filter of the full length meets only the elements that it reaches. A shorter one is filled up with zeros.
#pragma once

#include "filtered_lrelu/kernels.cuh"

namespace fatops::detail::filtered {

constexpr int kQuad = 4;  // A lane's columns of samples, which are one byte of pieces.
using Quad = float[kQuad];

// A quad begins at any phase, so it may reach one input more than its taps do.
template <int Up>
constexpr int kQuadInputs = (kQuad - 1) / Up + kTapsPerPhase + 1;

__device__ __forceinline__ float tap_or_zero(const Stage& stage, int tap) {
  return within(tap, stage.x.taps) ? stage.coefficient<float>(tap) : 0;
}

__device__ __forceinline__ float tap_or_zero(const Stage& stage, int row, int column) {
  const bool inside = within(row, stage.y.taps) && within(column, stage.x.taps);
  return inside ? stage.coefficient<float>(row * stage.x.taps + column) * static_cast<float>(stage.gain) : 0;
}

// `push` takes the next row of inputs, and gives the `Up` rows of samples that it completes. `shift` is the tap at
// which the first input meets the first column.
template <int Up>
class SeparableUp {
 public:
  static constexpr int kFactor = Up;
  static constexpr bool kIsDense = false;

  struct alignas(16) Taps {
    // [phase][input]. A phase above `shift` begins one input later, and its last tap takes the place of the first.
    float x[Up][kTapsPerPhase];
    float y[Up][kTapsPerPhase];

    __device__ void read(const Stage& stage, int shift) {
      const int phase = block_thread() / 8, input = block_thread() % 8;
      if (phase >= Up || input >= kTapsPerPhase) return;
      x[phase][input] = tap_or_zero(stage, (input == 0 && phase > shift ? kTapsPerPhase : input) * Up - phase + shift);
      y[phase][input] = tap_or_zero(stage, input * Up - phase + Up - 1) * static_cast<float>(stage.gain);
    }
  };

  __device__ __forceinline__ void push(const float (&inputs)[kQuadInputs<Up>], const Taps& taps, int shift,
                                       Quad (&samples)[Up]) {
#pragma unroll
    for (int column = 0; column < kQuad; ++column) {
      const float first = inputs[column / Up], last = inputs[column / Up + kTapsPerPhase];
      float widened = (column % Up != 0 && column % Up > shift ? last : first) * taps.x[column % Up][0];
#pragma unroll
      for (int tap = 1; tap < kTapsPerPhase; ++tap) widened += inputs[column / Up + tap] * taps.x[column % Up][tap];
#pragma unroll
      for (int tap = 0; tap < kTapsPerPhase; ++tap) {
        rows_[tap][column] = tap + 1 < kTapsPerPhase ? rows_[tap + 1][column] : widened;
#pragma unroll
        for (int phase = 0; phase < Up; ++phase) samples[phase][column] += rows_[tap][column] * taps.y[phase][tap];
      }
    }
  }

 private:
  Quad rows_[kTapsPerPhase] = {};
};

// The same for a 2-D filter and a factor of 2. Each row of inputs is added to all the rows of samples that it reaches.
class DenseUp {
 public:
  static constexpr int kFactor = 2;
  static constexpr bool kIsDense = true;

  struct alignas(16) Taps {
    float of[kTapsPerPhase][2][2][kTapsPerPhase];  // [input row][row's phase][column's phase][input]

    __device__ void read(const Stage& stage, int shift) {
      for (int index = block_thread(); index < 4 * kTapsPerPhase * kTapsPerPhase; index += block_size()) {
        const int input = index % kTapsPerPhase, phases = index / kTapsPerPhase % 4, row = index / kTapsPerPhase / 4;
        of[row][phases / 2][phases % 2][input] =
            tap_or_zero(stage, 2 * row + 1 - phases / 2, 2 * input + (phases % 2 ^ shift));
      }
    }
  };

  __device__ __forceinline__ void push(const float (&inputs)[kQuadInputs<2>], const Taps& taps, int shift,
                                       Quad (&samples)[2]) {
    float windows[2][kTapsPerPhase + 1];  // For the even columns and for the odd.
#pragma unroll
    for (int index = 0; index <= kTapsPerPhase; ++index) {
      windows[0][index] = inputs[index];
      windows[1][index] = shift == 0 ? inputs[index + 1] : inputs[index];
    }
#pragma unroll
    for (int row = kTapsPerPhase - 1; row >= 0; --row) {
#pragma unroll
      for (int index = 0; index < 2 * kQuad; ++index) {
        const int phase = index / kQuad, column = index % kQuad;
        float sum = row > 0 ? pending_[row - 1][phase][column] : 0;
#pragma unroll
        for (int tap = 0; tap < kTapsPerPhase; ++tap)
          sum += windows[column % 2][column / 2 + tap] * taps.of[row][phase][column % 2][tap];
        (row + 1 < kTapsPerPhase ? pending_[row][phase] : samples[phase])[column] = sum;
      }
    }
  }

 private:
  Quad pending_[kTapsPerPhase - 1][2] = {};
};

// A lane's outputs read the quads of the next lanes too.
template <int Down>
struct DownShape {
  static constexpr int kFactor = Down;
  static constexpr int kTaps = kTapsPerPhase * Down;
  static constexpr int kOutputs = kQuad / Down;
  static constexpr int kReach = (kOutputs - 1) * Down + kTaps;
  static constexpr int kNextLanes = (kReach - 1) / kQuad;
  using Outputs = float[kOutputs];

  static __device__ __forceinline__ void gather(const Quad& own, float (&row)[kReach]) {
#pragma unroll
    for (int index = 0; index < kReach; ++index)
      row[index] = index < kQuad ? own[index] : __shfl_down_sync(kWholeWarp, own[index % kQuad], index / kQuad);
  }

  static __device__ __forceinline__ float dot(const float* row, const float (&taps)[kTaps], float sum) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += row[tap] * taps[tap];
    return sum;
  }
};

// `push` takes the rows of samples in turn, `phase` of each `Down`. After the last of them, `finish` gives the outputs
// that began `kTapsPerPhase - 1` turns before. Both are for the whole warp.
template <int Down>
class SeparableDown : public DownShape<Down> {
  using S = DownShape<Down>;

 public:
  static constexpr bool kIsDense = false;

  struct alignas(16) Taps {
    float x[S::kTaps];
    float y[Down][kTapsPerPhase];

    __device__ void read(const Stage& stage) {
      const int tap = block_size() - 1 - block_thread();
      if (tap >= S::kTaps) return;
      x[tap] = tap_or_zero(stage, tap);
      y[tap % Down][tap / Down] = x[tap] * static_cast<float>(stage.gain);
    }
  };

  __device__ __forceinline__ void push(const Quad& samples, int phase, const Taps& taps) {
#pragma unroll
    for (int age = kTapsPerPhase - 1; age >= 0; --age) {
#pragma unroll
      for (int column = 0; column < kQuad; ++column) {
        const float before = phase > 0 ? pending_[age][column] : age > 0 ? pending_[age - 1][column] : 0;
        pending_[age][column] = before + samples[column] * taps.y[phase][age];
      }
    }
  }

  __device__ __forceinline__ void finish(const Taps& taps, typename S::Outputs& outputs) const {
    float row[S::kReach];
    S::gather(pending_[kTapsPerPhase - 1], row);
#pragma unroll
    for (int output = 0; output < S::kOutputs; ++output) outputs[output] = S::dot(row + output * Down, taps.x, 0);
  }

 private:
  Quad pending_[kTapsPerPhase] = {};
};

// The same for a 2-D filter and a factor of 2.
class DenseDown : public DownShape<2> {
 public:
  static constexpr bool kIsDense = true;

  struct alignas(16) Taps {
    float of[kTaps][kTaps];

    __device__ void read(const Stage& stage) {
      for (int index = block_thread(); index < kTaps * kTaps; index += block_size())
        of[index / kTaps][index % kTaps] = tap_or_zero(stage, index / kTaps, index % kTaps);
    }
  };

  __device__ __forceinline__ void push(const Quad& samples, int phase, const Taps& taps) {
    float row[kReach];
    gather(samples, row);
#pragma unroll
    for (int age = kTapsPerPhase - 1; age >= 0; --age) {
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        const float before = phase > 0 ? pending_[age][output] : age > 0 ? pending_[age - 1][output] : 0;
        pending_[age][output] = dot(row + output * kFactor, taps.of[age * kFactor + phase], before);
      }
    }
  }

  __device__ __forceinline__ void finish(const Taps& /*taps*/, Outputs& outputs) const {
#pragma unroll
    for (int output = 0; output < kOutputs; ++output) outputs[output] = pending_[kTapsPerPhase - 1][output];
  }

 private:
  Outputs pending_[kTapsPerPhase] = {};
};

}  // namespace fatops::detail::filtered
