// Where the samples of a tile lie, kept in shared memory, and how the tensor cores' kernels read one.
//
// Each warp has its own rows of the tile and its own table, so warps need no barrier between them.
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

  static __device__ __forceinline__ bool is_outside(const Weights& four) { return four.units[0].x == kOutside; }
};

// Stops the compiler from taking a sum apart again at each of its uses.
__device__ __forceinline__ const char* kept(const char* address) {
  auto halves = bit_cast<uint2>(address);
  asm volatile("" : "+r"(halves.x), "+r"(halves.y));
  return bit_cast<const char*>(halves);
}

__device__ __forceinline__ void load_corners(const char* first_chunk, const uint4 four, uint4 (&corners)[kCorners]) {
  const uint32_t places[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner)
    corners[corner] = __ldg(reinterpret_cast<const uint4*>(first_chunk + places[corner]));
}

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
  int slots;              // Samples for each row.
  bool streams;           // Whether it is refilled along K. Otherwise it holds each tap once.
  Divisor sample_chunks;  // That follow one another along K.
  int samples_per_span;
  // A step of K as whole spans and the chunks that are left.
  int spans_per_step;
  int chunks_per_step;
};

// One warp's table, [slots, rows]. `Warps` share the tile.
template <typename Arithmetic, int Warps>
class SampleTable {
  using T = convolution::Element<Arithmetic>;
  using Weights = typename TableEntry<T>::Weights;
  static_assert(sizeof(uint4) + sizeof(Weights) == table_entry_bytes(sizeof(T)));

 public:
  static constexpr int kRows = kTileM / Warps;
  static constexpr int kPitch = kRows + 1;  // So that the slots of one row fall in different banks.

  // `warp` counts among those that sample.
  __device__ __forceinline__ SampleTable(const ForwardGemm& gemm, const TableShape& shape, char* tables, int warp,
                                         const ForwardGemm::Tile& tile)
      : gemm_(gemm),
        shape_(shape),
        places_(reinterpret_cast<uint4*>(tables) + warp * shape.slots * kPitch),
        weights_(reinterpret_cast<Weights*>(reinterpret_cast<uint4*>(tables) + Warps * shape.slots * kPitch) +
                 warp * shape.slots * kPitch),
        first_row_(tile.first_row + warp * kRows),
        first_item_(gemm.strips[first_row_ < gemm.sampler.shape.out_pixels() ? first_row_ : tile.first_row].item),
        group_(tile.group) {}

  __device__ __forceinline__ uint4 places(int entry) const { return places_[entry]; }
  __device__ __forceinline__ Weights weights(int entry) const { return weights_[entry]; }

  // What the places count from: the group's first chunk in the first item's first pixel.
  __device__ __forceinline__ const char* group_start() const {
    return gemm_.first_chunk(group_, {0, 0, 0}) + int64_t{first_item_} * gemm_.sampler.shape.area() * gemm_.pixel_bytes;
  }

  // With the samples along K from `first_sample` on. The offsets are the caller's, so the first fill overlaps the
  // kernel that prepares the other operands, and then waits for it.
  __device__ __forceinline__ void fill(int first_sample) const {
    constexpr float kGain = std::is_same_v<Arithmetic, convolution::Tf32> ? kTf32Gain : 1;
    constexpr int kSlotsAtOnce = kWarpSize / kRows, kFilledAtOnce = ceil_div(9, kSlotsAtOnce);
    const Sampler& sampler = gemm_.sampler;
    const int row = warp_lane() % kRows;
    const OutputPixel at = gemm_.strips[min(first_row_ + row, sampler.shape.out_pixels() - 1)];
    __syncwarp();
    FATOPS_KEEP_LOOP
    for (int first = warp_lane() / kRows; first < shape_.slots; first += kSlotsAtOnce * kFilledAtOnce) {
      const auto tap_of = [&](int own) {
        const int k = (first_sample + first + own * kSlotsAtOnce) * shape_.sample_chunks.value();
        return gemm_.tap_of(group_, gemm_.order[min(k, gemm_.order.chunks - 1)]);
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

 private:
  const ForwardGemm& gemm_;
  const TableShape& shape_;
  uint4* places_;
  Weights* weights_;
  int first_row_;
  int first_item_;
  int group_;
};

}  // namespace fatops::detail::deformable
