#include "core/layout.h"
#include "deform_conv/packing.cuh"

namespace fatops::detail::deformable {

constexpr int kPackingThreads = 256;
constexpr int kPackingWarps = kPackingThreads / kWarpSize;
constexpr int kSquare = 64;  // A block transposes so many pixels by so many channels.
constexpr int kClearedPerThread = 8;

// A block's square of an image. On the planes' side adjacent threads have adjacent pixels, and on the rows' side
// adjacent chunks.
template <typename T>
struct Square {
  static constexpr int kRowChunks = kSquare / kPerVector<T>;
  static constexpr int kOwnChunks = kSquare * kRowChunks / kPackingThreads;
  using Chunk = Pack<T, kPerVector<T>>;
  using Shared = Chunk[kSquare][kRowChunks + 1];

  const PixelRows& image;
  int first_pixel;
  int first_place;

  __device__ __forceinline__ Square(const PixelRows& of, unsigned block) : image(of) {
    auto down = static_cast<int>(block);
    first_place = of.squares_across.split(down) * kSquare;
    first_pixel = down * kSquare;
  }

  // Calls `body(own, pixel, chunk, the first channel's element, how many channels exist)`.
  template <typename Body>
  __device__ __forceinline__ void for_planes(const Body& body) const {
    const int pixel = block_thread() % kSquare;
    int item = min(first_pixel + pixel, image.pixels - 1);
    const int places = first_pixel + pixel < image.pixels ? image.width : 0, in_item = image.area.split(item);
    T* const first = static_cast<T*>(image.planes.elements.data) + image.planes.at(item, 0, in_item);
#pragma unroll
    for (int own = 0; own < kOwnChunks; ++own) {
      const int chunk = block_thread() / kSquare * kOwnChunks + own, place = first_place + chunk * kPerVector<T>;
      const Padding::Channels channels = image.padding.channels_from(place);
      body(own, pixel, chunk, first + channels.first * image.planes.channel_stride,
           place < places ? channels.count : 0);
    }
  }

  // Calls `body(own, pixel, chunk, its index in the rows)`.
  template <typename Body>
  __device__ __forceinline__ void for_rows(const Body& body) const {
    const int chunk = block_thread() % kRowChunks, place = first_place + chunk * kPerVector<T>;
#pragma unroll
    for (int own = 0; own < kOwnChunks; ++own) {
      const int pixel = block_thread() / kRowChunks + own * (kPackingThreads / kRowChunks);
      if (first_pixel + pixel < image.pixels && place < image.width)
        body(own, pixel, chunk, int64_t{first_pixel + pixel} * image.width + place);
    }
  }

  __device__ __forceinline__ void copy_to_rows(Shared& shared) const {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
    Bits values[kOwnChunks][kPerVector<T>] = {};
    for_planes([&](int own, int, int, const T* from, int count) {
#pragma unroll
      for (int index = 0; index < kPerVector<T>; ++index, from += image.planes.channel_stride) {
        if (index < count) values[own][index] = __ldg(reinterpret_cast<const Bits*>(from));
      }
    });
    for_planes(
        [&](int own, int pixel, int chunk, const T*, int) { shared[pixel][chunk] = bit_cast<Chunk>(values[own]); });
    __syncthreads();
    for_rows(
        [&](int, int pixel, int chunk, int64_t at) { shared[pixel][chunk].store(static_cast<T*>(image.rows) + at); });
  }

  // These rows are in the accumulator type.
  __device__ __forceinline__ void copy_from_rows(Shared& shared) const {
    Accumulator<T> sums[kOwnChunks][kPerVector<T>];
    for_rows([&](int own, int, int, int64_t at) {
      load_widened(static_cast<const Accumulator<T>*>(image.rows) + at, sums[own]);
    });
    for_rows([&](int own, int pixel, int chunk, int64_t at) {
      const Chunk values = narrow_pack<T>(sums[own]);
      if (image.is_in_rows) return values.store(static_cast<T*>(image.planes.elements.data) + at);
      shared[pixel][chunk] = values;
    });
    if (image.is_in_rows) return;
    __syncthreads();
    for_planes([&](int, int pixel, int chunk, T* to, int count) {
      T values[kPerVector<T>];
      const Chunk both = shared[pixel][chunk];
      memcpy(values, &both, sizeof(values));
#pragma unroll
      for (int index = 0; index < kPerVector<T>; ++index, to += image.planes.channel_stride) {
        if (index < count) *to = values[index];
      }
    });
  }
};

// A thread packs one chunk, which runs along K, or along N in the transposed form. Adjacent threads read adjacent taps.
template <typename T>
__device__ __forceinline__ void pack_weight(const PackedWeight& packed, int64_t thread) {
  constexpr int kCount = kPerVector<T>;
  const bool is_transposed = packed.form == PackedWeight::Form::transposed;
  const int pitch = packed.pitch.value(), rows = packed.rows.value();
  auto group = static_cast<int>(is_transposed ? thread / 2 : thread);
  const int k = is_transposed ? packed.places.split(group) : packed.pitch.split(group);
  const int row = is_transposed ? (2 * packed.row_pairs.split(group) + static_cast<int>(thread % 2)) * kCount
                                : packed.rows.split(group);
  if (thread > INT32_MAX || group >= packed.groups || row >= rows) return;

  int tap = 0, channel = 0, count = 0;
  int64_t to = int64_t{group} * rows * pitch;
  if (is_transposed) {
    int place = k;
    tap = packed.order.taps.split(place);
    channel = packed.padding.channel_at(place);
    count = channel >= 0 ? packed.outputs - row : 0;
    to += (int64_t{packed.order.index_of(tap, place / kCount)} * kCount + place % kCount) * (rows / kCount) +
          row / kCount;
  } else {
    const DepthOrder::Place place = packed.order[k];
    const Padding::Channels channels = packed.padding.channels_from(place.chunk * kCount);
    tap = place.tap;
    channel = channels.first;
    count = row < packed.outputs && k < packed.order.chunks ? channels.count : 0;
    const int line = row & (packed.tile_n - 1);
    to += packed.form == PackedWeight::Form::rows
              ? int64_t{row} * pitch + k
              : int64_t{row - line} * pitch + (int64_t{k / kStepChunks} * packed.tile_n + line) * kStepChunks +
                    (k ^ line) % kStepChunks;
  }
  Accumulator<T> values[kCount];
  with_elements(packed.weight.elements, [&](const auto* weight) {
    std::decay_t<decltype(*weight)> given[kCount] = {};
    const int64_t step = is_transposed ? packed.weight.item_stride : packed.weight.channel_stride;
    int64_t at = packed.weight.at(group * packed.outputs + row, channel, tap);
#pragma unroll
    for (int own = 0; own < kCount; ++own, at += step) {
      if (own < count) given[own] = weight[at];
    }
#pragma unroll
    for (int own = 0; own < kCount; ++own) values[own] = static_cast<Accumulator<T>>(widen(given[own])) * packed.gain;
  });
  if (packed.form != PackedWeight::Form::fragments)
    return store_narrowed(static_cast<T*>(packed.data) + to * kCount, values);
  // Word j of chunk 4h + t becomes word t of chunk 2j + h.
  const int chunk = k % kStepChunks;
  uint32_t words[4];
  const auto narrowed = narrow_pack<T>(values);
  memcpy(words, &narrowed, sizeof(words));
#pragma unroll
  for (int word = 0; word < 4; ++word)
    static_cast<uint32_t*>(packed.data)[(to ^ chunk ^ (2 * word + chunk / 4)) * 4 + chunk % 4] = words[word];
}

// Where each part of a kernel's work ends among its blocks.
struct PartEnds {
  unsigned ends[4];
};

template <typename T>
__global__ void __launch_bounds__(kPackingThreads)
    prepare_kernel(const FATOPS_GRID_CONSTANT Preparation work, const PartEnds parts) {
  __shared__ typename Square<T>::Shared square;
  pdl_launch_dependents();
  const unsigned block = blockIdx.x;
  const auto thread_in = [&](unsigned first) { return int64_t{block - first} * kPackingThreads + block_thread(); };
  if (block < parts.ends[0]) {
    const PackedWeight& weight = work.weight;
    pack_weight<T>(weight, thread_in(0));
    if (work.bias_fragments != nullptr && thread_in(0) < int64_t{weight.groups} * weight.rows.value()) {
      auto group = static_cast<int>(2 * thread_in(0));
      const int row = weight.rows.split(group);
      const auto bias_at = [&](int own) {
        const bool exists = work.bias && group < weight.groups && own < weight.outputs;
        return exists ? work.bias.elements.load<float>(work.bias.at(group * weight.outputs + own, 0, 0)) : 0;
      };
      const float left = bias_at(row), right = bias_at(row + 1);
      work.bias_fragments[thread_in(0)] = make_float4(left, right, left, right);
    }
  } else if (block < parts.ends[1]) {
    const int64_t first = int64_t{block - parts.ends[0]} * kPackingThreads * kClearedPerThread + block_thread();
#pragma unroll
    for (int index = 0; index < kClearedPerThread; ++index) {
      const int64_t chunk = first + int64_t{index} * kPackingThreads;
      if (chunk < work.cleared_chunks) static_cast<uint4*>(work.cleared)[chunk] = {};
    }
  } else {
    const bool is_second = block >= parts.ends[2];
    Square<T>(work.images[is_second ? 1 : 0], block - (is_second ? parts.ends[2] : parts.ends[1])).copy_to_rows(square);
  }
}

template <typename T>
__global__ void __launch_bounds__(kPackingThreads)
    complete_kernel(const FATOPS_GRID_CONSTANT Completion work, const PartEnds parts, const Divisor row_weights) {
  using Real = Accumulator<T>;
  __shared__ typename Square<T>::Shared square;
  const unsigned block = blockIdx.x;
  const PackedWeight& packed = work.weight;
  const auto packed_row = [&](int output) {
    return output / packed.outputs * packed.rows.value() + output % packed.outputs;
  };
  pdl_wait();
  if (block < parts.ends[0]) {
    const auto output = static_cast<int>(block * kPackingWarps + block_warp());
    if (output >= packed.groups * packed.outputs) return;
    const Real* sums = static_cast<const Real*>(work.bias_sums) + packed_row(output);
    Real sum = 0;
    for (int64_t slab = warp_lane(); slab < work.slabs; slab += kWarpSize)
      sum += sums[slab * packed.groups * packed.rows.value()];
    sum = sum_over_lanes(sum);
    if (warp_lane() == 0) work.bias.elements.store(work.bias.at(output, 0, 0), sum);
  } else if (block < parts.ends[1]) {
    // A block takes part of one output channel's weights, four for each thread.
    const unsigned row_blocks = ceil_div(row_weights.value(), 4 * kPackingThreads);
    const auto output = static_cast<int>((block - parts.ends[0]) / row_blocks);
    const auto first = static_cast<int>((block - parts.ends[0]) % row_blocks) * 4 * kPackingThreads + block_thread();
    const Real* row =
        static_cast<const Real*>(packed.data) + int64_t{packed_row(output)} * packed.pitch.value() * kPerVector<T>;
    Real sums[4] = {};
    const auto for_each_own = [&](const auto& body) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        int channel = first + index * kPackingThreads;
        if (channel >= row_weights.value()) continue;
        const int tap = packed.order.taps.split(channel);
        body(sums[index], channel, tap);
      }
    };
    FATOPS_KEEP_LOOP
    for (int slice = 0; slice < work.slices; ++slice, row += packed.chunks() * kPerVector<T>) {
      for_each_own([&](Real& sum, int channel, int tap) {
        sum += row[tap * packed.order.span.value() * kPerVector<T> + packed.padding.place_of(channel)];
      });
    }
    for_each_own([&](Real sum, int channel, int tap) {
      packed.weight.elements.store(packed.weight.at(output, channel, tap), sum);
    });
  } else {
    Square<T>(work.input, block - parts.ends[1]).copy_from_rows(square);
  }
}

namespace {

int64_t blocks_of(const PixelRows& image) {
  return image.needs_copy() ? int64_t{ceil_div(image.pixels, kSquare)} * ceil_div(image.width, kSquare) : 0;
}

// The grid for parts of so many blocks each. `launch` rejects one whose ends do not fit.
Grid lay_out(std::initializer_list<int64_t> counts, PartEnds& parts) {
  int64_t blocks = 0;
  unsigned* end = parts.ends;
  for (const int64_t count : counts) *end++ = static_cast<unsigned>(blocks += count);
  return {blocks, kPackingThreads};
}

}  // namespace

PixelRows::PixelRows(const Planes& image, int batch, int channels, int image_area, int segment, DType row_dtype,
                     Call& call)
    : planes(image),
      padding(segment, kChunkBytes / static_cast<int>(size_of(image.elements.dtype))),
      area(image_area),
      pixels(batch * image_area),
      width(padding.padded_count(channels)),
      is_in_rows(padding.is_empty() && image.channel_stride == 1 &&
                 (image_area == 1 || image.pixel_stride == channels) &&
                 (batch == 1 || image.item_stride == int64_t{channels} * image_area) &&
                 is_aligned(image.elements.data, kChunkBytes)) {
  squares_across = Divisor(ceil_div(width, kSquare));
  const bool serves = is_in_rows && row_dtype == image.elements.dtype;
  rows = serves ? image.elements.data : call.scratch_bytes(int64_t{pixels} * width, size_of(row_dtype));
}

PackedWeight::PackedWeight(const Problem& problem, Form wanted, int span, int tile, Call& call)
    : weight(problem.given.weight),
      form(wanted),
      groups(problem.shape.groups),
      outputs(problem.shape.group_outputs()),
      rows(round_up(outputs, tile)),
      tile_n(tile) {
  const Chunks of_problem(problem.shape, problem.dtype);
  order = {Divisor(span), Divisor(problem.shape.taps), of_problem.depth};
  padding = {problem.shape.segment, of_problem.elements};
  pitch = Divisor(round_up(of_problem.depth, wanted == Form::stages || wanted == Form::fragments ? kStepChunks : 1));
  places = Divisor(int64_t{of_problem.depth} * of_problem.elements);
  row_pairs = Divisor(ceil_div(rows.value(), 2 * of_problem.elements));
  data = call.scratch_bytes(chunks(), kChunkBytes);
}

void prepare(const Preparation& work, DType dtype, const Call& call) {
  PartEnds parts{};
  const PackedWeight& weight = work.weight;
  const int64_t packers = weight.form == PackedWeight::Form::transposed
                              ? int64_t{2} * weight.groups * weight.row_pairs.value() * weight.places.value()
                              : weight.chunks();
  const Grid grid = lay_out(
      {ceil_div(packers, kPackingThreads), ceil_div(work.cleared_chunks, int64_t{kPackingThreads} * kClearedPerThread),
       blocks_of(work.images[0]), blocks_of(work.images[1])},
      parts);
  with_float_type(dtype,
                  [&](auto type) { launch(call, prepare_kernel<typename decltype(type)::Type>, grid, work, parts); });
}

void complete(const Completion& work, const Shape& shape, DType dtype, const Call& call) {
  const int row_weights = shape.group_channels() * shape.taps;
  PartEnds parts{};
  const Grid grid =
      lay_out({work.bias ? ceil_div(shape.out_channels, kPackingWarps) : 0,
               work.weight.weight ? int64_t{shape.out_channels} * ceil_div(row_weights, 4 * kPackingThreads) : 0,
               blocks_of(work.input)},
              parts);
  with_float_type(dtype, [&](auto type) {
    launch(call, complete_kernel<typename decltype(type)::Type>, grid, work, parts, Divisor(row_weights));
  });
}

}  // namespace fatops::detail::deformable
