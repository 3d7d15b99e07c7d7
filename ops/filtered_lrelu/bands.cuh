// Filters as banded matrices, in the form in which tensor cores take them.
//
// A filter is written as a sum of outer products, each of which is one pass along the rows and one along the columns.
// A separable filter has one such term. StyleGAN3-R's radial filters need a few to be right to 16-bit precision.
#pragma once

#include "filtered_lrelu/kernels.cuh"

namespace fatops::detail::filtered {

constexpr int kMostTaps = 4 * kTapsPerPhase;

// What a lane holds of a 16 x 16 matrix as mma's operand A, or of two 16 x 8 matrices as operands B.
using Fragment = uint4;

// One outer product. The first pass of a stage is an operand A, and the second an operand B.
//
//   upsampling:    first[0]     16 rows of samples from 16 rows of inputs
//                  second[i]    the columns of samples 16 i to 16 i + 15, from 16 columns of inputs
//   downsampling:  first[i]     16 columns of outputs, from the columns of samples 16 i to 16 i + 15
//                  second[i]    8 rows of outputs, and the 8 before them, from the rows of samples 16 i to 16 i + 15
struct Term {
  Fragment first[kTapsPerPhase][kWarpSize];
  Fragment second[2][kWarpSize];
};

struct Bands {
  Term terms[kMostTaps];
  int count;  // At least 1.
};

// Where a stage begins along an axis.
struct Origin {
  int input;
  int output;
};

struct Origins {
  Origin x;
  Origin y;
};

// Fills `bands[0]` for the upsampling and `bands[1]` for the downsampling. The filters never visit the host. It also
// clears the flag for `redo_non_finite`, which saves a launch.
void make_bands(const Problem& problem, const Origins& up, const Origins& down, Bands* bands, int* saw_non_finite,
                const Call& call);

}  // namespace fatops::detail::filtered
