// Nearly every model has heads of 32 channels. Kernels that know so, and index with 32 bits, run little more than half
// the instructions of the general ones.
#pragma once

#include "deform_attn/backward.cuh"

namespace fatops::detail::deform_attn {

void forward_head_dim_32(const Problem& problem, void* output, const Call& call);

void forward_many_queries(const Problem& problem, void* output, const Call& call);
void forward_window(const Problem& problem, void* output, const Call& call);

// Writes the samples' gradients, and nothing of `value`'s.
void sample_gradients_head_dim_32(const Problem& problem, const Backward& backward, const Call& call);

}  // namespace fatops::detail::deform_attn
