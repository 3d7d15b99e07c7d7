// Locating and reading samples on a GPU.
#pragma once

#include <cmath>

#include "deform_conv/packing.cuh"

namespace fatops::detail::deformable {

struct OutputPixel {
  int item;
  int y;
  int x;
};

// Numbers the output pixels of the batch down vertical strips, so that consecutive ones make a compact patch whose
// samples share the L1 cache, and yet no tile is left partly empty at an edge.
class Strips {
 public:
  Strips(const Shape& shape, int width)
      : area_(shape.out_area()),
        strip_(int64_t{lesser(width, shape.out_width)} * shape.out_height),
        width_(lesser(width, shape.out_width)),
        last_width_((shape.out_width - 1) % width + 1),
        last_((shape.out_width - 1) / width) {}

  __device__ __forceinline__ OutputPixel operator[](int index) const {
    int strip = area_.split(index), y = strip_.split(strip);
    const int x = strip == last_ ? last_width_.split(y) : width_.split(y);
    return {index, y, strip * width_.value() + x};
  }

 private:
  Divisor area_;
  Divisor strip_;
  Divisor width_;
  Divisor last_width_;
  int last_;
};

// `Count` elements of an array that is fp64 only if `Real` is. They are converted when they are read, and not when they
// are loaded, so that all the loads of several such arrays can be in flight at once.
template <typename Real, int Count>
class Loaded {
 public:
  template <typename ChannelOf>
  __device__ __forceinline__ void load(const Planes& planes, int item, int pixel, const ChannelOf& channel_of) {
    const AnyFloats& array = planes.elements;
    const int64_t first = planes.at(item, 0, pixel);
    const auto load_as = [&](const auto* elements) {
#pragma unroll
      for (int own = 0; own < Count; ++own)
        bits_[own] = __ldg(elements + first + channel_of(own) * planes.channel_stride);
    };
    if constexpr (std::is_same_v<Real, double>) {
      if (array.dtype == DType::f64) return load_as(static_cast<const unsigned long long*>(array.data));
    }
    if (array.dtype == DType::f32) return load_as(static_cast<const uint32_t*>(array.data));
    load_as(static_cast<const uint16_t*>(array.data));
  }

  __device__ __forceinline__ Real get(DType dtype, int own) const {
    if constexpr (std::is_same_v<Real, double>) {
      if (dtype == DType::f64) return bit_cast<double>(bits_[own]);
    }
    const auto word = static_cast<uint32_t>(bits_[own]);
    return dtype == DType::f16 ? widen(Half{static_cast<uint16_t>(word)})
                               : bit_cast<float>(dtype == DType::bf16 ? word << 16 : word);
  }

 private:
  std::conditional_t<std::is_same_v<Real, double>, uint64_t, uint32_t> bits_[Count] = {};
};

struct Tap {
  int offset_group;
  int tap;
};

// The problem, with the divisors that locate its samples.
struct Sampler : Problem {
  Divisor kernel_width;

  explicit Sampler(const Problem& problem) : Problem(problem), kernel_width(problem.shape.kernel_width) {}

  __device__ __forceinline__ SampleIndex index_of(const OutputPixel& at, Tap tap) const {
    return {at.item, tap.offset_group * shape.taps + tap.tap, at.y * shape.out_width + at.x};
  }

  // Calls `body(own, sample)` for `tap_of(own)`, for each `own` below `count`, which is at most `Count`.
  template <typename Real, int Count, typename TapOf, typename Body>
  __device__ __forceinline__ void for_each(const OutputPixel& at, const TapOf& tap_of, const Body& body,
                                           int count = Count) const {
    const Planes &offset = given.offset, &mask = given.mask;
    Tap taps[Count];
#pragma unroll
    for (int own = 0; own < Count; ++own) taps[own] = tap_of(own);
    Loaded<Real, 2 * Count> offsets;
    Loaded<Real, Count> masks;
    const int pixel = at.y * shape.out_width + at.x;
    const auto slot = [&](int own) { return static_cast<uint32_t>(index_of(at, taps[own]).slot); };
    offsets.load(offset, at.item, pixel, [&](int own) { return 2 * slot(own / 2) + own % 2; });
    if (mask) masks.load(mask, at.item, pixel, slot);
#pragma unroll
    for (int own = 0; own < Count; ++own) {
      if (own >= count) break;
      int down = taps[own].tap;
      const int across = kernel_width.split(down);
      body(own,
           Sample<Real>(shape, shape.tap_position(0, at.y, down), shape.tap_position(1, at.x, across),
                        offsets.get(offset.elements.dtype, 2 * own), offsets.get(offset.elements.dtype, 2 * own + 1),
                        mask ? masks.get(mask.elements.dtype, own) : 1));
    }
  }

  template <typename Real>
  __device__ __forceinline__ Sample<Real> locate(const OutputPixel& at, Tap tap) const {
    Sample<Real> found;
    for_each<Real, 1>(at, [&](int) { return tap; }, [&](int, const Sample<Real>& sample) { found = sample; });
    return found;
  }

  // `Count` output channels of one group from the formula's own terms, as far as the group goes.
  template <typename T, int Count>
  __device__ __forceinline__ void compute_directly(const OutputPixel& at, int group, int first_output) const {
    using Real = Accumulator<T>;
    const Planes &input = given.input, &weight = given.weight, &bias = given.bias;
    const int channels = shape.group_channels(), outputs = shape.group_outputs();
    const int offset_channels = shape.channels / shape.offset_groups;
    const auto output_at = [&](int own) { return group * outputs + min(first_output + own, outputs - 1); };
    Real sums[Count];
#pragma unroll
    for (int own = 0; own < Count; ++own)
      sums[own] = bias ? bias.elements.load<Real>(bias.at(output_at(own), 0, 0)) : 0;
    FATOPS_KEEP_LOOP
    for (int first = 0; first < channels; first += shape.segment) {
      const int offset_group = (group * channels + first) / offset_channels;
      // Nothing undoes a NaN, so data that is full of them stays cheap.
      FATOPS_KEEP_LOOP
      for (int tap = 0; tap < shape.taps && !(Count == 1 && std::isnan(sums[0])); ++tap) {
        const Sample<Real> sample = locate<Real>(at, {offset_group, tap});
        FATOPS_KEEP_LOOP
        for (int channel = first; channel < first + shape.segment; ++channel) {
          const T* plane =
              static_cast<const T*>(input.elements.data) + input.at(at.item, group * channels + channel, 0);
          T corners[kCorners];
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner)
            corners[corner] = sample.has(corner) ? plane[sample.pixel(shape, 0, corner) * input.pixel_stride] : T{};
          Real value = 0;
#pragma unroll
          for (int corner = 0; corner < kCorners; ++corner) value += sample.weight(corner) * widen(corners[corner]);
#pragma unroll
          for (int own = 0; own < Count; ++own)
            sums[own] += value * widen(narrow<T>(weight.elements.load<Real>(weight.at(output_at(own), channel, tap))));
        }
      }
    }
#pragma unroll
    for (int own = 0; own < Count; ++own) {
      if (first_output + own < outputs) *output_element<T>(at, output_at(own)) = narrow<T>(sums[own]);
    }
  }

  template <typename T>
  __device__ __forceinline__ T* output_element(const OutputPixel& at, int channel) const {
    return static_cast<T*>(output.elements.data) + output.at(at.item, channel, at.y * shape.out_width + at.x);
  }
};

// What the forward kernels that multiply tiles share.
struct ForwardGemm {
  Sampler sampler;
  Strips strips;
  const char* rows;  // The input's.
  int pixel_bytes;
  int group_chunks;
  Divisor offset_group_chunks;
  DepthOrder order;
  const void* weight;
  int tiles_n;

  struct Tile {
    int first_row;
    int group;
    int first_column;  // In the group.
  };

  __device__ __forceinline__ Tile tile(unsigned index, int rows_of_tile, int columns) const {
    const unsigned groups = sampler.shape.groups, across = index / tiles_n;
    return {static_cast<int>(across / groups) * rows_of_tile, static_cast<int>(across % groups),
            static_cast<int>(index % tiles_n) * columns};
  }

  __device__ __forceinline__ Tap tap_of(int group, const DepthOrder::Place& place) const {
    return {offset_group_chunks.quotient(group * group_chunks + place.chunk), place.tap};
  }

  __device__ __forceinline__ const char* first_chunk(int group, const DepthOrder::Place& place) const {
    return row_at(rows, group * group_chunks + place.chunk, kChunkBytes);
  }

  // One chunk of a sample, interpolated in the accumulator type. A corner outside the image is not read.
  template <typename T>
  __device__ __forceinline__ Pack<T, kPerVector<T>> chunk_of(const Sample<Accumulator<T>>& sample, int item, int group,
                                                             const DepthOrder::Place& place) const {
    using Chunk = Pack<T, kPerVector<T>>;
    Chunk chunks[kCorners] = {};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const char* from =
          row_at(first_chunk(group, place), max(sample.pixel(sampler.shape, item, corner), 0), pixel_bytes);
      if (sample.has(corner)) chunks[corner] = Chunk::load_constant(reinterpret_cast<const T*>(from));
    }
    Accumulator<T> sums[kPerVector<T>] = {}, values[kPerVector<T>];
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      widen_pack(chunks[corner], values);
#pragma unroll
      for (int index = 0; index < kPerVector<T>; ++index) sums[index] += sample.weight(corner) * values[index];
    }
    return narrow_pack<T>(sums);
  }
};

// Reserves its workspace when it is made, so that belongs before `Call::start`.
class TensorForward {
 public:
  // Also adds to `work` what the kernels need prepared.
  TensorForward(const ForwardPlan& plan, Preparation& work, Call& call);
  void run(const ForwardGemm& gemm, const Call& call) const;

 private:
  const ForwardPlan& plan_;
  float4* bias_;
  float4* partials_;
};

}  // namespace fatops::detail::deformable
