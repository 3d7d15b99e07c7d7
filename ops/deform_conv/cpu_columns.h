// The operands of the CPU kernels' products: the input as rows of channels, the packed weight, and the sampled columns.
#pragma once

#include "core/threads.h"
#include "deform_conv/cpu_product.h"
#include "deform_conv/problem.h"

namespace fatops::detail::deformable {
inline namespace FATOPS_ISA {

// Calls `body(index, a zero of the vector's or scalar's type)` over `count` elements, in the widest pieces that fit.
template <typename Real, int Lanes = kLanes<Real>, typename Body>
FATOPS_INLINE void for_each_piece(int count, const Body& body, int index = 0) {
  if constexpr (Lanes * sizeof(Real) < 16) {
    for (; index < count; ++index) body(index, Real{});
  } else {
    for (; index + Lanes <= count; index += Lanes) body(index, typename VectorOf<Real, Lanes>::Type{});
    if (index < count) for_each_piece<Real, Lanes / 2>(count, body, index);
  }
}

// Copies `channels` channels, from `first_channel`, of the batch's pixels from `begin` to `end`: from `planes` to
// `rows`, or back.
template <bool ToRows, typename Real>
void exchange(const Planes& planes, int area, int first_channel, int channels, int begin, int end, Real* rows,
              int64_t pitch) {
  constexpr int kSide = kLanes<Real>;
  with_elements<Real>(planes.elements, [&](auto* elements) {
    for (int channel = 0; channel < channels; channel += kSide) {
      const int width = lesser(kSide, channels - channel);
      for (int pixel = begin, count = 0; pixel < end; pixel += count) {
        count = lesser(kSide, lesser(end - pixel, area - pixel % area));
        auto* const plane = elements + planes.at(pixel / area, first_channel + channel, pixel % area);
        Real* const row = rows + (pixel - begin) * pitch + channel;
        if (width == kSide && count == kSide && planes.pixel_stride == 1) {
          Vector<Real> square[kSide];
          for (int line = 0; line < kSide; ++line)
            square[line] = ToRows ? load(plane + line * planes.channel_stride) : load(row + line * pitch);
          transpose(square);
          for (int line = 0; line < kSide; ++line)
            ToRows ? store(row + line * pitch, square[line])
                   : store(plane + line * planes.channel_stride, square[line]);
          continue;
        }
        for (int line = 0; line < count; ++line) {
          auto* const own = plane + line * planes.pixel_stride;
          if (planes.channel_stride == 1) {
            ToRows ? convert(own, row + line * pitch, width) : convert(row + line * pitch, own, width);
            continue;
          }
          for (int index = 0; index < width; ++index) {
            auto& element = own[index * planes.channel_stride];
            if constexpr (ToRows) row[line * pitch + index] = widen(element);
            if constexpr (!ToRows) element = narrow<std::decay_t<decltype(element)>>(row[line * pitch + index]);
          }
        }
      }
    }
  });
}

// What both passes share. A column is [group][tap][channel], and each group's part is padded to whole vectors.
template <typename Real>
class Columns {
 protected:
  Columns(const Problem& problem, Call& call)
      : problem_(problem),
        shape_(problem.shape),
        threads_(call.threads()),
        channels_(shape_.group_channels()),
        outputs_(shape_.group_outputs()),
        depth_(channels_ * shape_.taps),
        group_pitch_(round_up(depth_, kLanes<Real>)),
        // Not a power of two, or the rows that a product reads down would share cache sets.
        pitch_(round_up<int64_t>(group_pitch_ * shape_.groups, 32) + 16),
        pixels_(call.scratch<Real>((int64_t{shape_.pixels()} + 1) * shape_.channels)) {}

  void copy_input() const {
    memset(pixel_row(shape_.pixels()), 0, shape_.channels * sizeof(Real));
    exchange_pixels<true>(problem_.given.input, pixels_);
  }

  template <bool ToRows>
  void exchange_pixels(const Planes& planes, Real* rows) const {
    parallel_ranges(threads_, shape_.pixels(), 256, [&](int64_t begin, int64_t end, int) {
      exchange<ToRows>(planes, shape_.area(), 0, shape_.channels, static_cast<int>(begin), static_cast<int>(end),
                       rows + begin * shape_.channels, shape_.channels);
    });
  }

  // Calls `body(group, output channel in the group, place in the group's column, index in the array)` for each weight.
  template <typename Body>
  void for_each_weight(const Planes& weight, const Body& body) const {
    parallel_ranges(threads_, shape_.out_channels, 16, [&](int64_t begin, int64_t end, int) {
      for (int channel = 0; channel < channels_; ++channel) {
        for (auto output = static_cast<int>(begin); output < end; ++output) {
          const int group = output / outputs_, own = output % outputs_;
          for (int tap = 0; tap < shape_.taps; ++tap)
            body(group, own, tap * channels_ + channel, weight.at(output, channel, tap));
        }
      }
    });
  }

  // Each group's matrix is `rows` by `columns`: K by N, or N by K if `transposed`.
  struct Panels {
    Real* data;
    int64_t rows;
    int64_t group_size;

    Strided<Real> of(int group) const { return {data + group * group_size, kPanel<Real>, rows * kPanel<Real>}; }
  };

  Panels reserve_panels(Call& call, int rows, int columns) const {
    const int64_t group_size = int64_t{rows} * round_up(columns, kPanel<Real>);
    return {call.scratch<Real>(group_size * shape_.groups), rows, group_size};
  }

  template <bool Transposed>
  void pack_weight(const Panels& panels) const {
    memset(panels.data, 0, panels.group_size * shape_.groups * sizeof(Real));
    with_elements<Real>(problem_.given.weight.elements, [&](const auto* weight) {
      for_each_weight(problem_.given.weight, [&](int group, int output, int place, int64_t index) {
        const int64_t row = Transposed ? output : place, column = Transposed ? place : output;
        panels.of(group).data[(column / kPanel<Real> * panels.rows + row) * kPanel<Real> + column % kPanel<Real>] =
            widen(weight[index]);
      });
    });
  }

  // The segments of one offset group under one tap.
  struct Run {
    int first_channel;
    int end_channel;
    int64_t place;  // Of the first in a column.
    int in_group;   // Of the first among its group's channels.
  };

  // Calls `body(the run, the pixel's place from `begin`, its index, the sample)` in an order that only the tile fixes.
  template <typename Body>
  FATOPS_INLINE void for_each_sample(int begin, int end, const Body& body) const {
    const int width = shape_.channels / shape_.offset_groups;
    for (int slot = 0; slot < shape_.offset_groups * shape_.taps; ++slot) {
      const int tap = slot % shape_.taps, channel = slot / shape_.taps * width, in_group = channel % channels_;
      const Run run{channel, channel + width, channel / channels_ * group_pitch_ + tap * channels_ + in_group,
                    in_group};
      const int down = tap / shape_.kernel_width, across = tap % shape_.kernel_width;
      SampleIndex index{begin / shape_.out_area(), slot, begin % shape_.out_area()};
      int y = index.pixel / shape_.out_width, x = index.pixel % shape_.out_width;
      for (int row = 0; row < end - begin; ++row) {
        body(run, row, index,
             problem_.sample<Real>(index, shape_.tap_position(0, y, down), shape_.tap_position(1, x, across)));
        ++index.pixel;
        if (++x < shape_.out_width) continue;
        x = 0;
        if (++y < shape_.out_height) continue;
        y = index.pixel = 0;
        ++index.item;
      }
    }
  }

  // Calls `body(channel, place in a column, a zero of the piece's type)` over the run's channels.
  template <typename Body>
  FATOPS_INLINE void for_each_channel(Run run, const Body& body) const {
    while (run.first_channel < run.end_channel) {
      const int count = lesser(run.end_channel - run.first_channel, channels_ - run.in_group);
      for_each_piece<Real>(count,
                           [&](int index, auto zero) { body(run.first_channel + index, run.place + index, zero); });
      run = {run.first_channel + count, run.end_channel, run.place - run.in_group + group_pitch_, 0};
    }
  }

  struct Corners {
    const Real* rows[kCorners];
    Real weights[kCorners];

    template <typename V>
    FATOPS_INLINE void interpolate(int channel, Real* to) const {
      V sum = load_bytes<V>(rows[0] + channel) * weights[0];
      for (int corner = 1; corner < kCorners; ++corner)
        sum = multiply_add<V>(load_bytes<V>(rows[corner] + channel), weights[corner] - V{}, sum);
      memcpy(to, &sum, sizeof(sum));
    }
  };

  // The row after the last pixel is zeros, and stands for those outside the image.
  FATOPS_INLINE Corners corners_of(const Sample<Real>& sample, int item) const {
    Corners corners;
#pragma GCC unroll 4
    for (int corner = 0; corner < kCorners; ++corner) {
      corners.rows[corner] = pixel_row(sample.has(corner) ? sample.pixel(shape_, item, corner) : shape_.pixels());
      corners.weights[corner] = sample.weight(corner);
    }
    return corners;
  }

  Real* pixel_row(int64_t pixel) const { return pixels_ + pixel * shape_.channels; }

  const Problem& problem_;
  const Shape shape_;
  const int threads_;
  const int channels_;  // These three are of one group.
  const int outputs_;
  const int depth_;
  const int64_t group_pitch_;
  const int64_t pitch_;
  Real* const pixels_;
};

}  // namespace FATOPS_ISA
}  // namespace fatops::detail::deformable
