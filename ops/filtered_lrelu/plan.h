// Which GPU kernel takes a problem, and how it cuts the planes.
#pragma once

#include "filtered_lrelu/problem.h"

namespace fatops::detail::filtered {

constexpr int kTensorCoreArch = 80;

enum class Kernel : int { channels_last, tensor_cores, strips, general };

// The tensor cores lay the pieces out in their own way, so they take a problem only if they take its adjoint too.
Kernel choose_kernel(const Problem& problem, const Gpu& gpu, Refusals& refusals);

// Whether the strips must fill a filter up with zeros, whose products with infinity would be NaN.
bool has_short_filter(const Problem& problem);

// The output rows of a segment of the strips, for `warps` side by side. Even, so that all begin at the same phase.
int rows_per_segment(int rows, int64_t warps, const Gpu& gpu);

// The same for the tensor cores, in blocks of rows.
int blocks_per_segment(int blocks, int64_t warps, const Gpu& gpu);

// The same with channels last, where `columns` of thread blocks lie side by side and a multiprocessor holds one.
int blocks_per_channels_last_segment(int blocks, int64_t columns, const Gpu& gpu);

}  // namespace fatops::detail::filtered
