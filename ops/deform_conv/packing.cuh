// The forms in which the GPU kernels take their operands, and the two kernels that convert to and from them.
#pragma once

#include "core/cuda/divisor.cuh"
#include "core/cuda/packs.cuh"
#include "deform_conv/plan.h"

namespace fatops::detail::deformable {

// Channels in segments, each padded with zeros to whole chunks.
class Padding {
 public:
  Padding() = default;
  Padding(int segment, int chunk_elements) : plain_(segment), padded_(round_up(segment, chunk_elements)) {}

  FATOPS_INLINE bool is_empty() const { return plain_.value() == padded_.value(); }
  int padded_count(int channels) const { return channels / plain_.value() * padded_.value(); }

  struct Channels {
    int first;
    int count;  // To the end of the segment.
  };

  // For a place at which a chunk starts.
  __device__ __forceinline__ Channels channels_from(int place) const {
    const int own = padded_.split(place);
    return {place * plain_.value() + own, plain_.value() - own};
  }

  // The channel at a padded place, or -1.
  __device__ __forceinline__ int channel_at(int place) const {
    const int own = padded_.split(place);
    return own < plain_.value() ? place * plain_.value() + own : -1;
  }

  __device__ __forceinline__ int place_of(int channel) const {
    const int own = plain_.split(channel);
    return channel * padded_.value() + own;
  }

 private:
  Divisor plain_;
  Divisor padded_;
};

// An image as one aligned row of padded channels for each pixel of the batch.
struct PixelRows {
  Planes planes;
  void* rows = nullptr;
  Padding padding;
  Divisor area;
  Divisor squares_across;
  int pixels = 0;
  int width = 0;            // Of a row.
  bool is_in_rows = false;  // Whether `planes` has that form already.

  PixelRows() = default;
  // `dtype` is that of `image`. The rows are `image` itself if it has their form and `row_dtype`, or else workspace.
  PixelRows(const Planes& image, int batch, int channels, int image_area, int segment, DType row_dtype, Call& call);

  bool needs_copy() const { return rows != planes.elements.data; }
};

// The order of K within a group: `span` chunks of channels under each tap in turn, and then the next `span`.
struct DepthOrder {
  Divisor span;
  Divisor taps;
  int chunks = 0;

  struct Place {
    int unit;  // Counts the spans under each tap.
    int tap;
    int chunk;  // Of the group's channels.
  };

  __device__ __forceinline__ Place operator[](int index) const {
    const int within_span = span.split(index), unit = index, tap = taps.split(index);
    return {unit, tap, index * span.value() + within_span};
  }

  __device__ __forceinline__ int index_of(int tap, int chunk) const {
    const int within_span = span.split(chunk);
    return (chunk * taps.value() + tap) * span.value() + within_span;
  }
};

// The weight in the problem's dtype, with one matrix for each group.
struct PackedWeight {
  enum class Form : uint8_t {
    rows,        // [N, K]
    transposed,  // [K, N]
    stages,      // For each tile of N and step of K, the bytes that a stage of the mainloop holds.
    fragments,   // The same with the words of each line in the order of fragment_sampler.cuh.
  };

  Planes weight;
  void* data = nullptr;
  Form form = Form::rows;
  DepthOrder order;
  Padding padding;
  int groups = 0;
  int outputs = 0;    // Of a group, as are the next two.
  Divisor rows;       // N with its padding.
  Divisor pitch;      // K with its padding, in chunks.
  Divisor places;     // K, in elements.
  Divisor row_pairs;  // Of chunks along N.
  int tile_n = 1;
  float gain = 1;

  PackedWeight() = default;
  // N is padded to a multiple of `tile`.
  PackedWeight(const Problem& problem, Form wanted, int span, int tile, Call& call);

  FATOPS_INLINE int64_t chunks() const { return int64_t{groups} * rows.value() * pitch.value(); }
};

// All that comes before the products. Each part may be absent.
struct Preparation {
  PixelRows images[2];
  PackedWeight weight;
  Planes bias;
  // [2, groups, padded N / 2]: each pair of columns twice, as a lane of the tensor cores holds them. The second half is
  // zeros, for the later slices of a split tile.
  float4* bias_fragments = nullptr;
  void* cleared = nullptr;
  int64_t cleared_chunks = 0;
};

void prepare(const Preparation& work, DType dtype, const Call& call);

// All that comes after the backward pass's sums, which are in the accumulator type. Each part may be absent.
struct Completion {
  PixelRows input;
  PackedWeight weight;  // `slices` of them, in rows that have one span.
  int slices = 0;
  Planes bias;
  const void* bias_sums = nullptr;  // [slabs, groups, padded N]
  int slabs = 0;
};

void complete(const Completion& work, const Shape& shape, DType dtype, const Call& call);

}  // namespace fatops::detail::deformable
