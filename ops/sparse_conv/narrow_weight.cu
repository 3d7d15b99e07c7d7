// The slices of a narrow weight's gradient on the tensor cores of sm_80 and later. It is bound by its gathers, and a
// warp's registers hold the whole tile, so rows go from global memory straight into the fragments with no barrier.
//
// Of 32 pairs, lane 4g + t reads every fourth from t on, and of each row the g-th quad of channels. It then holds what
// `mma` wants of it, if K counts the pairs in another order, which no sum minds, and M and N count the channels so:
//
//     row g of fragment i is input channel 4g + 2i, and row g + 8 is the next one;
//     column c of fragment j is output channel 4c + j.
#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kQuad = 4;
constexpr int kLanePairs = 8;  // Of a warp's 32.
[[maybe_unused]] constexpr int kFragmentsM = kNarrowWeightTile / 16;
[[maybe_unused]] constexpr int kFragmentsN = kNarrowWeightTile / 8;
static_assert(kNarrowWeightTile == 8 * kQuad);

}  // namespace

// A lane's quads of one operand.
template <typename T>
struct Quads {
  static constexpr int kWords = kQuad * sizeof(T) / 4;
  uint32_t words[kLanePairs][kWords];

  // For the whole warp, each of whose lanes brings one pair's row, or a negative number.
  __device__ __forceinline__ void load(const void* matrix, int own_row, int first_channel, int channels) {
    const int channel = first_channel + warp_lane() / 4 * kQuad;
    const auto for_each_row = [&](const auto& read) {
#pragma unroll
      for (int pair = 0; pair < kLanePairs; ++pair) {
        const int row = __shfl_sync(kWholeWarp, own_row, pair * 4 + warp_lane() % 4);
        Pack<T, kQuad> quad{};
        if (row >= 0 && channel < channels)
          quad = read(row_at(static_cast<const T*>(matrix) + channel, row, channels * int{sizeof(T)}));
        memcpy(words[pair], &quad, sizeof(quad));
      }
    };
    if (channels % kQuad == 0) return for_each_row([](const T* from) { return Pack<T, kQuad>::load_constant(from); });
    for_each_row([&](const T* from) {
      using Bits = Word<sizeof(T)>;
      Bits elements[kQuad] = {};
#pragma unroll
      for (int index = 0; index < kQuad; ++index) {
        if (channel + index < channels) elements[index] = __ldg(reinterpret_cast<const Bits*>(from) + index);
      }
      return bit_cast<Pack<T, kQuad>>(elements);
    });
  }

  // Word `index` along K of one channel: pair `index` alone, or in 16 bits pairs 2 `index` and the next.
  __device__ __forceinline__ uint32_t k_word(int index, int channel) const {
    if constexpr (sizeof(T) == 4) {
      return words[index][channel];
    } else {
      // `prmt` numbers the first word's bytes 0 to 3 and the second's 4 to 7.
      constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
      return ptx::permute_bytes(words[2 * index][channel / 2], words[2 * index + 1][channel / 2],
                                channel % 2 == 0 ? kLowHalves : kHighHalves);
    }
  }
};

template <typename Arithmetic>
__global__ void __launch_bounds__(kTensorThreads, tuning::narrow_weight_blocks_per_sm(sizeof(Element<Arithmetic>)))
    narrow_weight_kernel(const WeightProblem problem, const PairSlices slices) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    using T = Element<Arithmetic>;
    __shared__ float of_warp[kTensorWarps][kFragmentsN * 4][kWarpSize];
    const WeightTile tile(problem, slices, kNarrowWeightTile, kNarrowWeightTile);
    if (tile.slice.length() == 0) return pdl_wait();

    float accumulators[kFragmentsM][kFragmentsN * 4] = {};
    int2 next = tile.slice.pair_at(problem, block_thread());
#pragma unroll 1
    for (int first = block_warp() * kWarpSize; first < tile.slice.length(); first += kTensorThreads) {
      const int2 pair = PairSlice::is_inside(problem, next) ? next : make_int2(-1, -1);
      next = tile.slice.pair_at(problem, first + kTensorThreads + warp_lane());
      Quads<T> features, grad;
      features.load(problem.features, pair.x, tile.first_row, problem.in_channels);
      grad.load(problem.grad, pair.y, tile.first_column, problem.out_channels);
#pragma unroll
      for (int k = 0; k < kLanePairs * int{sizeof(T)} / 4; k += 2) {
        uint32_t b[kFragmentsN][2];
#pragma unroll
        for (int index = 0; index < 2 * kFragmentsN; ++index)
          b[index / 2][index % 2] = grad.k_word(k + index % 2, index / 2);
#pragma unroll
        for (int i = 0; i < kFragmentsM; ++i) {
          const uint32_t a[] = {features.k_word(k, 2 * i), features.k_word(k, 2 * i + 1), features.k_word(k + 1, 2 * i),
                                features.k_word(k + 1, 2 * i + 1)};
#pragma unroll
          for (int j = 0; j < kFragmentsN; ++j) mma_fragment<Arithmetic>(accumulators[i] + j * 4, a, b[j]);
        }
      }
    }

    // The warps' tiles are added up through shared memory, a row of fragments at a time.
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i) {
      if (i > 0) __syncthreads();
#pragma unroll
      for (int index = 0; index < kFragmentsN * 4; ++index)
        of_warp[block_warp()][index][warp_lane()] = accumulators[i][index];
      __syncthreads();
#pragma unroll 1
      for (int index = block_warp(); index < kFragmentsN * 4; index += kTensorWarps) {
        float sum = 0;
        for (const auto& other : of_warp) sum += other[index][warp_lane()];
        const int row = tile.first_row + warp_lane() / 4 * kQuad + 2 * i + index / 2 % 2;
        const int column = tile.first_column + (warp_lane() % 4 * 2 + index % 2) * kQuad + index / 4;
        if (row < problem.in_channels && column < problem.out_channels)
          tile.partials<float>(problem, slices, row)[column] = sum;
      }
    }
    pdl_wait();
  }
}

void launch_narrow_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                          const Call& call) {
  with_arithmetic(plan.math, [&](auto type) {
    launch(call, narrow_weight_kernel<typename decltype(type)::Type>, Grid{plan.blocks, kTensorThreads}.with_pdl(),
           problem, slices);
  });
}

}  // namespace fatops::detail::convolution
