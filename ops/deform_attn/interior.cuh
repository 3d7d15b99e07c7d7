// Bilinear samples that read four pixels of the map whatever their position, so that their loads need no predicate and
// two addresses serve all four. A sample near the border takes the nearest cell inside, with zeros among its shares.
//
// Zero times an infinite pixel is NaN. So a kernel checks its sums, and finds any that is not finite again by
// `exact_sums`. The map must have at least two rows and two columns.
#pragma once

#include "deform_attn/lanes.cuh"

namespace fatops::detail::deform_attn {

struct alignas(16) InteriorSample {
  int top_left;
  float a;      // The right column's share.
  float upper;  // The weight times the share of each row.
  float lower;

  InteriorSample() = default;

  // `position` is in pixels. The level has fewer than 2^24 of them, which floats count exactly.
  __device__ __forceinline__ InteriorSample(Pair<float> position, float weight, float width, float height) {
    const Axis across(position.x, width), down(position.y, height);
    const float faded = weight * across.fade * down.fade;
    top_left = static_cast<int>(down.first * width + across.first);
    a = across.share;
    upper = fma(-faded, down.share, faded);
    lower = faded * down.share;
  }

  template <typename T, int N>
  __device__ __forceinline__ void add(const Pack<T, N> (&corners)[4], float (&sums)[N]) const {
    const float shares[] = {fma(-upper, a, upper), upper * a, fma(-lower, a, lower), lower * a};
    add_corners(shares, corners, sums, [](int) { return true; });
  }

 private:
  struct Axis {
    float first;
    float share;
    float fade;  // 1 between the outermost pixels' centres, and 0 from a pixel beyond them on, and for NaN.

    __device__ __forceinline__ Axis(float position, float size) {
      first = floorf(fminf(fmaxf(position, 0), size - 2));
      share = __saturatef(position - first);
      fade = __saturatef(1 - fabsf(position - first - share));
    }
  };
};

// `left` is a lane's channels of pixel 0, and `right` those of pixel 1.
template <typename T, int N>
__device__ __forceinline__ void load_cell(const T* left, const T* right, int top_left, int width, int pitch_bytes,
                                          Pack<T, N> (&corners)[4]) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner)
    corners[corner] =
        Pack<T, N>::load_constant(row_at(corner % 2 == 0 ? left : right, top_left + corner / 2 * width, pitch_bytes));
}

// One lane's channels of an item, from the formula's own terms alone. It is slow.
template <bool Windows, typename T, int N>
__device__ __forceinline__ void exact_sums(const Problem& problem, const Level* levels, SampleId id,
                                           const T* first_pixel, float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (id.point = 0; id.point < problem.points; ++id.point) {
    id.level = problem.level_of(id.point);
    const Cell<float> cell = problem.cell<float, Windows>(id, levels[id.level]);
    const float weight = problem.weight<Windows>(id, Softmax<float>{});
#pragma unroll 1
    for (int corner = 0; corner < 4; ++corner) {
      if (!cell.has(corner)) continue;
      float values[N];
      load_widened(
          row_at(first_pixel, cell.pixel(corner, levels[id.level].width), problem.pixel_pitch() * int{sizeof(T)}),
          values);
#pragma unroll
      for (int channel = 0; channel < N; ++channel) sums[channel] += weight * cell.share(corner) * values[channel];
    }
  }
}

// A product with a zero that stands for an absent corner can only give NaN, which any total keeps.
template <int N>
__device__ __forceinline__ bool has_nan(const float (&sums)[N]) {
  float total = sums[0];
#pragma unroll
  for (int channel = 1; channel < N; ++channel) total += sums[channel];
  return isnan(total);
}

}  // namespace fatops::detail::deform_attn
