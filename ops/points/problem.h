// The checked problems of the point operators, and the arithmetic that both devices share.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/call.h"

namespace fatops::detail::points {

constexpr int64_t kMaxPoints = 1 << 30;   // Of all the clouds together, and likewise the centres and the picks.
constexpr int64_t kMaxSampled = 1 << 26;  // The points of a cloud to sample. The GPU's keys hold 27 bits of an index.
constexpr int64_t kMaxClouds = 1 << 16;

struct Point {
  float x;
  float y;
  float z;

  FATOPS_INLINE bool is_finite() const { return fabsf(x) <= FLT_MAX && fabsf(y) <= FLT_MAX && fabsf(z) <= FLT_MAX; }
};

// Every step is monotonic, so offsets that are no longer give no more. That makes both operators' pruning exact.
FATOPS_INLINE float squared_length(float dx, float dy, float dz) {
  return unfused_product(dx, dx) + unfused_product(dy, dy) + unfused_product(dz, dz);
}

FATOPS_INLINE float squared_distance(const Point& a, const Point& b) {
  return squared_length(a.x - b.x, a.y - b.y, a.z - b.z);
}

struct Sampling {
  const Point* points;
  int batch;
  int count;  // These two are of one cloud.
  int picks;
  int32_t* output;

  FATOPS_INLINE const Point* cloud(int item) const { return points + int64_t{item} * count; }
  FATOPS_INLINE int32_t* picks_of(int item) const { return output + int64_t{item} * picks; }
};

// A point's squared distance from the picks, before there are any.
FATOPS_INLINE float first_distance(const Point& point) { return point.is_finite() ? 1e10F : 0; }

// An array of int32 or int64.
struct Counts {
  const void* data;
  bool is_wide;

  FATOPS_INLINE int64_t operator[](int64_t index) const {
    return is_wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// The rows of every cloud, end to end.
struct Clouds {
  const Point* rows;
  int total;
  Counts counts;  // Null if the clouds are of one size.
};

struct BallQuery {
  Clouds points;
  Clouds centres;
  int batch;
  float radius;
  int neighbors;
  int32_t* output;
};

template <Isa>
void sample_cpu(const Sampling& problem, Call& call);
template <Isa>
void query_cpu(const BallQuery& problem, Call& call);
void sample_cuda(const Sampling& problem, Call& call);
void query_cuda(const BallQuery& problem, Call& call);

}  // namespace fatops::detail::points
