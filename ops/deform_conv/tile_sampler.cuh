// Samples a tile's A into the stages of the tensor cores' mainloop.
//
// Each warp has its own rows of the tile, and its own table of where their samples lie, so warps need no barrier
// between them. Eight lanes take the eight chunks of a row's line.
#pragma once

#include "core/cuda/pairs.cuh"
#include "deform_conv/sampling.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::deformable {

// Tensor cores cut fp32 operands down to TF32. This gain adds half of the last place on average, which makes that a
// rounding at no cost, and leaves a value that TF32 holds as it is.
constexpr float kTf32Gain = 1 + 0x1.7p-12F;

// Where a sample's corners lie, in bytes from the tile's first image, and their weights. A corner outside the image is
// replaced by its neighbour inside, and the two share that one's weight. So no load needs a test, and yet no pixel is
// multiplied by a 0 that the formula lacks.
template <typename T>
struct TableEntry {
  // For a sample outside the image, this is the first word of the weights. It is a NaN that no arithmetic gives.
  static constexpr uint32_t kOutside = 0xfffdfffdU;
  using Weights = Pack<T, kCorners>;

  uint4 places;
  Weights weights;

  __device__ __forceinline__ TableEntry(const Sample<float>& sample, const Shape& shape, int item, uint32_t pixel_bytes,
                                        float gain) {
    const auto along = [](int before, float beyond, int size, float (&two)[2]) {
      two[0] = before < 0 ? 0.5F * beyond : before + 1 < size ? 1 - beyond : 0.5F * (1 - beyond);
      const bool has_both = within(before, size - 1);
      two[1] = has_both ? beyond : two[0];
      return has_both;
    };
    float rows[2], columns[2];
    const uint32_t down = along(sample.top, sample.down, shape.height, rows) ? shape.width * pixel_bytes : 0;
    const uint32_t right = along(sample.left, sample.right, shape.width, columns) ? pixel_bytes : 0;
    const uint32_t first =
        ((item * shape.height + max(sample.top, 0)) * shape.width + max(sample.left, 0)) * pixel_bytes;
    places = make_uint4(first, first + right, first + down, first + down + right);
    const float upper = rows[0] * (sample.mask * gain), lower = rows[1] * (sample.mask * gain);
    weights =
        narrow_pack<T, kCorners>({upper * columns[0], upper * columns[1], lower * columns[0], lower * columns[1]});
    if (sample.corners == 0) weights.units[0].x = kOutside;
  }
};

// 16-bit types are interpolated in pairs in their own precision, which takes a quarter of the instructions.
template <typename T>
__device__ __forceinline__ uint4 interpolate(const uint4 (&corners)[kCorners], const Pack<T, kCorners>& weights) {
  uint32_t of_weights[sizeof(weights) / 4];
  memcpy(of_weights, &weights, sizeof(weights));
  uint32_t words[kCorners][4], sums[4];
  memcpy(words, corners, sizeof(words));
#pragma unroll
  for (int index = 0; index < 4 * kCorners; ++index) {
    const int corner = index / 4, word = index % 4;
    if constexpr (sizeof(T) == 2) {
      const auto two = as_native_pair<T>(of_weights[corner / 2]);
      const auto weight = decltype(two)(corner % 2 == 0 ? two.x : two.y, corner % 2 == 0 ? two.x : two.y);
      const auto value = as_native_pair<T>(words[corner][word]);
      sums[word] = bit_cast<uint32_t>(corner == 0 ? __hmul2(weight, value)
                                                  : __hfma2(weight, value, as_native_pair<T>(sums[word])));
    } else {
      const float weight = bit_cast<float>(of_weights[corner]), value = bit_cast<float>(words[corner][word]);
      sums[word] = bit_cast<uint32_t>(corner == 0 ? weight * value : bit_cast<float>(sums[word]) + weight * value);
    }
  }
  return bit_cast<uint4>(sums);
}

struct TableShape {
  int slots;     // Samples for each row.
  bool streams;  // Whether it is refilled along K. Otherwise it holds each tap once.
  // A step of K as whole units and the chunks that are left.
  int units_per_step;
  int chunks_per_step;
};

// `Warps` share the tile. Each row that a lane has in flight takes 16 registers.
template <typename Arithmetic, int Warps>
class TileSampler {
  using T = convolution::Element<Arithmetic>;
  using Stage = convolution::StageLayout<Arithmetic, kTileM, kTileM, convolution::Major::k>;
  static constexpr int kWarpRows = kTileM / Warps;
  static constexpr int kLinesAtOnce = kWarpSize / kStepChunks;
  static constexpr int kPitch = kWarpRows + 1;  // Of the table, so that the slots of one row fall in different banks.
  static constexpr int kSlotsAtOnce = kWarpSize / kWarpRows;
  static constexpr int kFilledAtOnce = ceil_div(9, kSlotsAtOnce);
  using Weights = typename TableEntry<T>::Weights;
  static_assert(sizeof(uint4) + sizeof(Weights) == table_entry_bytes(sizeof(T)));

 public:
  // `warp` counts among those that sample.
  __device__ __forceinline__ TileSampler(const ForwardGemm& gemm, const TableShape& shape, char* tables, int warp,
                                         const ForwardGemm::Tile& tile, int first_step)
      : gemm_(gemm),
        shape_(shape),
        places_(reinterpret_cast<uint4*>(tables) + warp * shape.slots * kPitch),
        weights_(reinterpret_cast<Weights*>(reinterpret_cast<uint4*>(tables) + Warps * shape.slots * kPitch) +
                 warp * shape.slots * kPitch),
        first_row_(tile.first_row + warp * kWarpRows),
        group_(tile.group),
        in_stage_(Stage::chunk_at(warp * kWarpRows + warp_lane() / kStepChunks, warp_lane() % kStepChunks)),
        k_(first_step * kStepChunks) {
    const DepthOrder::Place place = gemm.order[k_ + warp_lane() % kStepChunks];
    slot_ = shape.streams ? place.unit : place.tap;
    tap_ = place.tap;
    chunk_ = place.chunk;
    span_end_ = (gemm.order.span.quotient(chunk_) + 1) * gemm.order.span.value();
    first_item_ = gemm.strips[first_row_ < gemm.sampler.shape.out_pixels() ? first_row_ : tile.first_row].item;
  }

  // Samples the next step into `stage`, and calls `meanwhile()` while the first loads are in flight.
  template <int RowsAtOnce, typename Meanwhile>
  __device__ __forceinline__ void sample(char* stage, const Meanwhile& meanwhile) {
    if (k_ + kStepChunks > end_) fill_table();
    const bool exists = chunk_ < gemm_.group_chunks;  // The last step may reach beyond K.
    const char* const first_chunk = kept(group_start_ + static_cast<uint32_t>(exists ? chunk_ * kChunkBytes : 0));
    const int entry = (slot_ - first_unit_) * kPitch + warp_lane() / kStepChunks;
    advance();
#pragma unroll
    for (int first = 0; first < kWarpRows; first += RowsAtOnce * kLinesAtOnce) {
      uint4 corners[RowsAtOnce][kCorners];
#pragma unroll
      for (int row = 0; row < RowsAtOnce; ++row)
        load(first_chunk, places_[entry + first + row * kLinesAtOnce], corners[row]);
      if (first == 0) meanwhile();
#pragma unroll
      for (int row = 0; row < RowsAtOnce; ++row) {
        const int line = first + row * kLinesAtOnce;
        const Weights weights = weights_[entry + line];
        // The lines of a lane lie four apart, so their chunks differ in one bit of the swizzle.
        auto* const to = reinterpret_cast<uint4*>(stage + (in_stage_ ^ line % 8 * kChunkBytes) + line * kLineBytes);
        *to = interpolate<T>(corners[row], weights);
        asm volatile("" ::: "memory");  // A second store takes fewer instructions than a choice of each word.
        if (weights.units[0].x == TableEntry<T>::kOutside || !exists) *to = {};
      }
    }
  }

 private:
  static __device__ __forceinline__ void load(const char* first_chunk, const uint4 four, uint4 (&corners)[kCorners]) {
    const uint32_t places[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner)
      corners[corner] = __ldg(reinterpret_cast<const uint4*>(first_chunk + places[corner]));
  }

  // Stops the compiler from taking a sum apart again at each of its uses.
  static __device__ __forceinline__ const char* kept(const char* address) {
    auto halves = bit_cast<uint2>(address);
    asm volatile("" : "+r"(halves.x), "+r"(halves.y));
    return bit_cast<const char*>(halves);
  }

  // As `gemm.order` gives a step further on. Multiplications are slow beside the tensor cores' work.
  __device__ __forceinline__ void advance() {
    const int span = gemm_.order.span.value(), taps = gemm_.order.taps.value();
    k_ += kStepChunks;
    chunk_ += shape_.chunks_per_step;
    const bool carries = chunk_ >= span_end_;
    const int units = shape_.units_per_step + (carries ? 1 : 0);
    chunk_ -= carries ? span : 0;
    FATOPS_KEEP_LOOP
    for (tap_ += units; tap_ >= taps; tap_ -= taps) {
      chunk_ += span;
      span_end_ += span;
    }
    slot_ = shape_.streams ? slot_ + units : tap_;
  }

  // The offsets are the caller's, so the first fill overlaps the kernel that prepares the other operands.
  __device__ __forceinline__ void fill_table() {
    constexpr float kGain = std::is_same_v<Arithmetic, convolution::Tf32> ? kTf32Gain : 1;
    const Sampler& sampler = gemm_.sampler;
    const int span = gemm_.order.span.value();
    first_unit_ = shape_.streams ? gemm_.order.span.quotient(k_) : 0;
    end_ = shape_.streams ? (first_unit_ + shape_.slots) * span : INT32_MAX;
    group_start_ =
        gemm_.first_chunk(group_, {0, 0, 0}) + int64_t{first_item_} * sampler.shape.area() * gemm_.pixel_bytes;
    const int row = warp_lane() % kWarpRows;
    const OutputPixel at = gemm_.strips[min(first_row_ + row, sampler.shape.out_pixels() - 1)];
    __syncwarp();
    FATOPS_KEEP_LOOP
    for (int first = warp_lane() / kWarpRows; first < shape_.slots; first += kSlotsAtOnce * kFilledAtOnce) {
      const auto tap_of = [&](int own) {
        int spans = first_unit_ + first + own * kSlotsAtOnce;
        const int tap = gemm_.order.taps.split(spans);
        return gemm_.tap_of(group_, {0, tap, min(spans * span, gemm_.group_chunks - 1)});
      };
      const auto put = [&](int own, const Sample<float>& sample) {
        const TableEntry<T> entry(sample, sampler.shape, at.item - first_item_, gemm_.pixel_bytes, kGain);
        const int index = (first + own * kSlotsAtOnce) * kPitch + row;
        places_[index] = entry.places;
        weights_[index] = entry.weights;
      };
      sampler.for_each<float, kFilledAtOnce>(at, tap_of, put, ceil_div(shape_.slots - first, kSlotsAtOnce));
    }
    __syncwarp();
    pdl_wait();
  }

  const ForwardGemm& gemm_;
  const TableShape& shape_;
  uint4* places_;  // This warp's table: [slots, rows].
  Weights* weights_;
  int first_row_;
  int first_item_;
  int group_;
  const char* group_start_ = nullptr;  // In the first item's first pixel.
  int in_stage_;                       // Of this lane's chunk of its first line.
  int k_;                              // Of the step's first chunk. The next four are of this lane's.
  int slot_;
  int tap_;
  int chunk_;
  int span_end_;
  int first_unit_ = 0;
  int end_ = 0;  // Of the chunks along K that the table serves.
};

}  // namespace fatops::detail::deformable
