// Sampling and searching point clouds, as PointNet++ and its descendants do.
//
// Operands of any floating-point dtype are converted to fp32. A squared distance is (dx * dx + dy * dy) + dz * dz with
// each step rounded, so the CPU and the GPU give the same indices. Nothing here waits for the GPU.
#pragma once

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops {

/// Writes int32 `output` [B, M]: M picks from each cloud of `points` [B, N, 3].
///
/// The first pick is 0. Each later one is the point whose squared distance from its nearest pick, taken as at most
/// 1e10, is greatest; of equal ones, that with the lowest index. A point that is not finite is at distance 0. So once
/// no distinct point is left the picks are 0, and M may exceed N.
FATOPS_API Status furthest_point_sample(const View& points, const View& output, const Context& context);

/// Clouds of different sizes, end to end: int32 or int64 [B], the rows that each has. Both are absent for a batch.
///
/// On the CPU, counts that are negative or do not add up to the rows are refused. On a GPU they are not read by the
/// host: a negative one is taken as 0, and the clouds end where the rows do.
struct CloudCounts {
  View points;
  View centres;
};

/// For each centre, the first K points of its own cloud, by index, whose squared distance is below `radius` squared.
///
/// `points`, `centres` and int32 `output` are [B, N, 3], [B, M, 3] and [B, M, K], or with `counts` [N, 3], [M, 3] and
/// [M, K]. Indices count from the start of the cloud. A short row is filled with its first index, and an empty one
/// with -1.
FATOPS_API Status ball_query(const View& points, const View& centres, const CloudCounts& counts, float radius,
                             const View& output, const Context& context);

}  // namespace fatops
