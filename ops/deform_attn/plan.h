// Which GPU kernels take a problem.
#pragma once

#include "deform_attn/problem.h"

namespace fatops::detail::deform_attn {

// Channels per lane in the backward pass. One atomic instruction adds four floats, and a group's should cover whole
// sectors.
constexpr int kBackwardLaneChannels = 4;

// Whether the kernels for a head dimension of 32 gather the samples. FATOPS_SKIP_VARIANTS calls them `usual_heads`.
bool takes_head_dim_32(const Problem& problem, Refusals& refusals);

// Whether the forward pass takes the kernel for many queries and heads of 32 channels.
constexpr int kManyQueriesPixelBits = 20;
bool takes_many_queries(const Problem& problem, const Gpu& gpu, Refusals& refusals);

// Whether a window's forward pass takes the kernel for groups of 16 channels.
constexpr int kSliceChannels = 16;
bool takes_window(const Problem& problem, Refusals& refusals);

// Whether the kernel that goes by cell finds a window's sample gradients where it does not sum `value`'s.
bool takes_window_by_cell(const Problem& problem, Refusals& refusals);

// How the backward pass sums the gradient of `value`. backward.cuh describes each.
enum class ValueGradient : int { none, at_once, by_query, by_cell, by_owner, by_sort };

ValueGradient choose_value_gradient(const Problem& problem, bool deterministic, const Gpu& gpu, Refusals& refusals);

// The samples of one head on the level that has the most.
int64_t most_level_samples(const Problem& problem);

// An owner keeps an entry for each corner of a level's samples, and links them by 15-bit indices.
constexpr int kOwnerEntryBytes = 8;
constexpr int kMostOwnerEntries = 1 << 15;
constexpr int kLevelTableBytes = (kMaxLevels + 1) * sizeof(Level);

struct OwnerPlan {
  int64_t ranges;  // Of a plane's pixels, each of which has a block.
  double work_per_range;
  int64_t shared_bytes;  // Dynamic.
};

// For a problem with at least one plane.
OwnerPlan plan_owners(const Problem& problem, bool deterministic, const Gpu& gpu);

}  // namespace fatops::detail::deform_attn
