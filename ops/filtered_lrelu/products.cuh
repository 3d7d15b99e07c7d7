// The tensor cores' arithmetic. Each pass of a filter is a product with a banded matrix.
//
// A warp walks down a strip, 16 rows of samples at a step. The result of one product is already laid out as an operand
// of the next, so from the input to the output nothing leaves the registers:
//
//     tall[y', x]     = up along y     * input[y, x]
//     samples[y', x'] = tall[y', x]    * up along x          then the activation
//     narrow[x", y']  = down along x   * samples[y', x']^T   the transposition is free
//     output[x", y"] += narrow[x", y'] * down along y
//
// Each is mma.m16n8k16: accumulators [M, N] += A [M, K] * B [K, N]. All three are made of 8 x 8 blocks, of which lane
// 4 g + t holds two elements (the PTX manual, "Matrix Fragments for mma.m16n8k16"):
//
//     accumulators   row g, columns 2 t and 2 t + 1    [0, 1] above [2, 3]
//     A              row g, columns 2 t and 2 t + 1    x above y, then z above w
//     B              column g, rows 2 t and 2 t + 1    the first word above the second
//
// So two sets of accumulators, rounded to pairs, are an A. The same pairs taken as a B are the transposed matrix.
//
// A band is mostly zeros, so an element that is not finite spoils its whole block. `redo_non_finite` mends that.
#pragma once

#include "core/cuda/pairs.cuh"
#include "filtered_lrelu/tensor_cores.cuh"

namespace fatops::detail::filtered {

using Accumulators = float[4];

template <typename T>
__device__ __forceinline__ void multiply(Accumulators& accumulators, const Fragment& a, uint32_t b_upper,
                                         uint32_t b_lower) {
  ptx::mma_16x8x16<T>(accumulators, {a.x, a.y, a.z, a.w}, {b_upper, b_lower});
}

// The first term stands apart, so that its products start from the constant zero and no register is cleared.
template <typename Body>
__device__ __forceinline__ void for_each_term(const Term* term, int count, const Body& body) {
  body(*term);
#pragma unroll 1
  while (--count > 0) body(*++term);
}

// Two results side by side, as an operand A.
template <typename T>
__device__ __forceinline__ Fragment as_a(const Accumulators& first, const Accumulators& second) {
  return {pair_of<T>(first[0], first[1]), pair_of<T>(first[2], first[3]), pair_of<T>(second[0], second[1]),
          pair_of<T>(second[2], second[3])};
}

// `row` is row `lane % 16` of the step's inputs, in shared memory.
template <typename T, int Up, int Down>
__device__ __forceinline__ void upsample(const uint32_t* row, const Bands& bands, int terms, int lane,
                                         typename Shape<Up, Down>::Samples& samples) {
  using S = Shape<Up, Down>;
  // ldmatrix takes one row of a block from each lane: the 16 rows of the ring, and then the same 8 columns on.
  // Transposed, the four blocks are two operands B.
  uint32_t inputs[S::kInputPairs][4];
  row += lane / kStepRows * 4;
#pragma unroll
  for (int pair = 0; pair < S::kInputPairs; ++pair) ptx::load_matrices_transposed(inputs[pair], row + pair * 8);
  __syncwarp();

  Accumulators accumulators[S::kOctets] = {};
  for_each_term(bands.terms, terms, [&](const Term& term) {
    const Fragment along_y = __ldg(&term.first[0][lane]);
    Fragment along_x[Up / 2];
#pragma unroll
    for (int index = 0; index < Up / 2; ++index) along_x[index] = __ldg(&term.second[index][lane]);
    Accumulators tall[S::kWindows + 1] = {};
#pragma unroll
    for (int block = 0; block <= S::kWindows; ++block) {
      multiply<T>(tall[block], along_y, inputs[block / 2][block % 2 * 2], inputs[block / 2][block % 2 * 2 + 1]);
    }
#pragma unroll
    for (int octet = 0; octet < S::kOctets; octet += 2) {
      const Fragment window = as_a<T>(tall[octet / Up], tall[octet / Up + 1]);
      const Fragment& taps = along_x[octet % Up / 2];
      multiply<T>(accumulators[octet], window, taps.x, taps.y);
      multiply<T>(accumulators[octet + 1], window, taps.z, taps.w);
    }
  });
#pragma unroll
  for (int index = 0; index < 2 * S::kOctets; ++index) {
    samples[index] = pair_of<T>(accumulators[index / 2][index % 2 * 2], accumulators[index / 2][index % 2 * 2 + 1]);
  }
}

// For slopes of at most 1.
template <typename T>
__device__ __forceinline__ uint32_t leaky(uint32_t pair, uint32_t slopes) {
  return greater_of_pairs<T>(pair, multiply_pairs<T>(pair, slopes));
}

// The two blocks of outputs that a step's samples reach. They are transposed, with M along x.
template <typename T, int Up, int Down>
struct Downsampler {
  using S = Shape<Up, Down>;

  Accumulators begun[S::kOutputBlocks] = {};
  Accumulators ending[S::kOutputBlocks] = {};

  __device__ __forceinline__ void add(const typename S::Samples& samples, const Bands& bands, int terms, int phase,
                                      int lane) {
    for_each_term(bands.terms, terms, [&](const Term& term) {
      const Fragment along_y = __ldg(&term.second[phase][lane]);
      Accumulators narrow[S::kOutputBlocks][2] = {};
#pragma unroll
      for (int part = 0; part < S::kSpan; ++part) {
        const Fragment along_x = __ldg(&term.first[part][lane]);
#pragma unroll
        for (int index = 0; index < 2 * S::kOutputBlocks; ++index) {
          // N is the upper or lower 8 rows. K is 16 columns, two octets, so the B's words are two pairs apart.
          const int pair = (index / 2 * Down + part) * 4 + index % 2;
          multiply<T>(narrow[index / 2][index % 2], along_x, samples[pair], samples[pair + 2]);
        }
      }
#pragma unroll
      for (int block = 0; block < S::kOutputBlocks; ++block) {
        const Fragment rows = as_a<T>(narrow[block][0], narrow[block][1]);
        multiply<T>(begun[block], rows, along_y.x, along_y.y);
        multiply<T>(ending[block], rows, along_y.z, along_y.w);
      }
    });
  }

  __device__ __forceinline__ void advance() {
#pragma unroll
    for (int index = 0; index < 4 * S::kOutputBlocks; ++index) {
      ending[index / 4][index % 4] = begun[index / 4][index % 4];
      begun[index / 4][index % 4] = 0;
    }
  }
};

}  // namespace fatops::detail::filtered
