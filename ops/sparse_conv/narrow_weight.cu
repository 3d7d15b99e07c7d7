// The slices of a narrow weight's gradient on the tensor cores of sm_80 and later. It is bound by its gathers, and a
// warp's registers hold the whole tile, so rows go from global memory straight into the fragments with no barrier.
//
// Of 32 pairs, lane 4g + t reads every fourth from t on, and of each row the g-th quad of channels. It then holds what
// `mma` wants of it, if K counts the pairs in another order, which no sum minds, and M and N count the channels so:
//
//     row g of fragment i is input channel 4g + 2i, and row g + 8 is the next one;
//     column c of fragment j is output channel 4c + j.
//
// A network's first layer has at most eight input channels. Lane 4g + t then reads channel g alone, which is row g of
// the only fragment.
#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kQuad = 4;
constexpr int kLanePairs = 8;  // Of a warp's 32.
[[maybe_unused]] constexpr int kFragmentsN = kNarrowWeightTile / 8;
static_assert(kNarrowWeightTile == 8 * kQuad && kThinWeightTileM == 8);

}  // namespace

// A lane's `Width` channels of each of its pairs' rows in one operand.
template <typename T, int Width>
struct LaneRows {
  static constexpr int kWords = ceil_div<int>(Width * sizeof(T), 4);
  uint32_t words[kLanePairs][kWords];

  // For the whole warp, each of whose lanes brings one pair's row. Channels beyond the last repeat it, and reach only
  // sums that are not stored. Loads under a condition would be compiled to wait for each other.
  __device__ __forceinline__ void load(const void* matrix, int own_row, int first_channel, int channels,
                                       bool is_ragged) {
    using Bits = Word<sizeof(T)>;
    const int channel = lesser(first_channel + warp_lane() / 4 * Width, (channels - 1) / Width * Width);
    const auto for_each_row = [&](const auto& read) {
#pragma unroll
      for (int pair = 0; pair < kLanePairs; ++pair) {
        const int row = __shfl_sync(kWholeWarp, own_row, pair * 4 + warp_lane() % 4);
        const auto run = read(row_at(static_cast<const T*>(matrix) + channel, row, channels * int{sizeof(T)}));
        memcpy(words[pair], &run, sizeof(run));
      }
    };
    if constexpr (Width == 1) {
      for_each_row([](const T* from) -> uint32_t { return __ldg(reinterpret_cast<const Bits*>(from)); });
    } else if (!is_ragged) {
      for_each_row([](const T* from) { return Pack<T, Width>::load_constant(from); });
    } else {
      for_each_row([&](const T* from) {
        Bits elements[Width];
#pragma unroll
        for (int index = 0; index < Width; ++index)
          elements[index] = __ldg(reinterpret_cast<const Bits*>(from) + lesser(index, channels - 1 - channel));
        return bit_cast<Pack<T, Width>>(elements);
      });
    }
  }

  // `missing` has a bit for each of the warp's pairs.
  __device__ __forceinline__ void clear(unsigned missing) {
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      if ((missing >> warp_lane() % 4 & 1U << 4 * pair) != 0) memset(words[pair], 0, sizeof(words[pair]));
    }
  }

  // Word `index` along K of one channel: pair `index` alone, or in 16 bits pairs 2 `index` and the next.
  __device__ __forceinline__ uint32_t k_word(int index, int channel) const {
    if (channel >= Width) return 0;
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

// `Width` is a lane's input channels. Unless `IsRagged`, no row ends within a lane's channels.
template <typename Arithmetic, int Width, bool IsRagged>
__global__ void __launch_bounds__(kTensorThreads,
                                  tuning::narrow_weight_blocks_per_sm(sizeof(Element<Arithmetic>), Width == 1))
    narrow_weight_kernel(const WeightProblem problem, const PairSlices slices) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    using T = Element<Arithmetic>;
    constexpr int kFragmentsM = ceil_div(Width, 2);
    __shared__ float of_warp[kTensorWarps][kFragmentsN * 4][kWarpSize];
    __shared__ WeightTile tile;
    tile.find(problem, slices, kNarrowWeightTile, kNarrowWeightTile);
    if (tile.is_idle) return pdl_wait();

    float accumulators[kFragmentsM][kFragmentsN * 4] = {};
    unsigned place = tile.slice.place_of(block_thread());
    int2 next = tile.slice.pair_in(problem, place);
#pragma unroll 1
    while (tile.slice.has_turn(place)) {
      const int2 pair = PairSlice::checked(problem, next);
      place += tile.slice.place_of(kTensorThreads);
      next = tile.slice.pair_in(problem, place);
      const unsigned missing = __ballot_sync(kWholeWarp, pair.x < 0);
      if (missing == kWholeWarp) continue;  // Otherwise both operands have a row 0.
      LaneRows<T, Width> features;
      LaneRows<T, kQuad> grad;
      features.load(problem.features, greater(pair.x, 0), tile.first_row, problem.in_channels,
                    IsRagged && problem.in_channels % kQuad != 0);
      grad.load(problem.grad, greater(pair.y, 0), tile.first_column, problem.out_channels,
                IsRagged && problem.out_channels % kQuad != 0);
      if (missing != 0) {
        features.clear(missing);
        grad.clear(missing);
      }
#pragma unroll
      for (int k = 0; k < kLanePairs * int{sizeof(T)} / 4; k += 2) {
        // Without this, CUDA 13 interleaves the steps for sm_100 and later, and spills 72 bytes instead of 16.
        if constexpr (FATOPS_ARCH >= 100 && std::is_same_v<Arithmetic, SplitTf32>) __syncwarp();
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
        const int of_lane = 2 * i + index / 2 % 2, row = tile.first_row + warp_lane() / 4 * Width + of_lane;
        const int column = tile.first_column + (warp_lane() % 4 * 2 + index % 2) * kQuad + index / 4;
        if (of_lane < Width && row < problem.in_channels && column < problem.out_channels)
          tile.partials<float>(problem, slices, row)[column] = sum;
      }
    }
    pdl_wait();
  }
}

void launch_narrow_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                          const Call& call) {
  with_arithmetic(plan.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    // The rarer kernels are bound by their loads, so plain TF32 needs none of its own.
    using Precise = std::conditional_t<std::is_same_v<Arithmetic, Tf32>, SplitTf32, Arithmetic>;
    auto kernel = narrow_weight_kernel<Precise, kQuad, true>;
    if (problem.out_channels % kQuad == 0) {
      if (problem.in_channels % kQuad == 0) kernel = narrow_weight_kernel<Arithmetic, kQuad, false>;
      if (plan.tile_m == kThinWeightTileM) kernel = narrow_weight_kernel<Precise, 1, false>;
    }
    launch(call, kernel, Grid{plan.blocks, kTensorThreads}.with_pdl(), problem, slices);
  });
}

}  // namespace fatops::detail::convolution
