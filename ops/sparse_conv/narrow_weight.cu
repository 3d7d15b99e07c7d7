// The pieces of a narrow weight's gradient on the tensor cores of sm_80 and later. It is bound by its gathers, and a
// warp's registers hold the whole tile, so rows go from global memory straight into the operands with no barrier.
//
// Of 32 pairs, lane 4g + t reads every fourth from t on, and of each row the g-th run of four channels. The products
// then see the channels in another order, which only the last step needs to know.
#include "sparse_conv/pieces.cuh"
#include "sparse_conv/tensor_products.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kRun = 4;
constexpr int kSide = 8 * kRun;  // Of a tile.
constexpr int kLanePairs = 8;    // Of a warp's 32.

template <typename Arithmetic>
constexpr int kBlocksPerSm = sizeof(Element<Arithmetic>) == 2 ? 3 : 2;

}  // namespace

// A lane's runs of one operand.
template <typename T>
struct Runs {
  static constexpr int kWords = kRun * sizeof(T) / 4;
  uint32_t words[kLanePairs][kWords];

  // For the whole warp, each of whose lanes brings one pair's row, or a negative number.
  __device__ __forceinline__ void load(const void* matrix, int own_row, int first_channel, int channels) {
    const int channel = first_channel + warp_lane() / 4 * kRun;
    const auto for_each_row = [&](const auto& read) {
#pragma unroll
      for (int pair = 0; pair < kLanePairs; ++pair) {
        const int row = __shfl_sync(kWholeWarp, own_row, pair * 4 + warp_lane() % 4);
        Pack<T, kRun> run{};
        if (row >= 0 && channel < channels)
          run = read(row_at(static_cast<const T*>(matrix) + channel, row, channels * int{sizeof(T)}));
        memcpy(words[pair], &run, sizeof(run));
      }
    };
    if (channels % kRun == 0) return for_each_row([](const T* from) { return Pack<T, kRun>::load_constant(from); });
    for_each_row([&](const T* from) {
      using Bits = Word<sizeof(T)>;
      Bits elements[kRun] = {};
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        if (channel + index < channels) elements[index] = __ldg(reinterpret_cast<const Bits*>(from) + index);
      }
      return bit_cast<Pack<T, kRun>>(elements);
    });
  }

  // One channel of the pairs that make up a word of depth: `index` alone, or in 16 bits 2 `index` and the next.
  __device__ __forceinline__ uint32_t depth_word(int index, int channel) const {
    if constexpr (sizeof(T) == 4) {
      return words[index][channel];
    } else {
      return ptx::permute_bytes(words[2 * index][channel / 2], words[2 * index + 1][channel / 2],
                                channel % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
};

template <typename Arithmetic>
__global__ void __launch_bounds__(kTensorThreads, kBlocksPerSm<Arithmetic>)
    narrow_weight_kernel(const WeightProblem problem, const PieceSums piece_sums) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    using T = Element<Arithmetic>;
    __shared__ float of_warp[kTensorWarps][kRun * 4][kWarpSize];
    const Piece piece(problem, piece_sums, kSide, kSide);
    if (piece.length == 0) return pdl_wait();

    float sums[kRun / 2][kRun * 4] = {};
    int2 next = piece.pair_at(problem, block_thread());
#pragma unroll 1
    for (int first = block_warp() * kWarpSize; first < piece.length; first += kTensorThreads) {
      const int2 pair = Piece::is_inside(problem, next) ? next : make_int2(-1, -1);
      next = piece.pair_at(problem, first + kTensorThreads + warp_lane());
      Runs<T> left, right;
      left.load(problem.features, pair.x, piece.first_row, problem.in_channels);
      right.load(problem.grad, pair.y, piece.first_column, problem.out_channels);
#pragma unroll
      for (int depth = 0; depth < kLanePairs * int{sizeof(T)} / 4; depth += 2) {
        uint32_t columns[kRun][2];
#pragma unroll
        for (int index = 0; index < 2 * kRun; ++index)
          columns[index / 2][index % 2] = right.depth_word(depth + index % 2, index / 2);
#pragma unroll
        for (int down = 0; down < kRun / 2; ++down) {
          const uint32_t rows[] = {left.depth_word(depth, 2 * down), left.depth_word(depth, 2 * down + 1),
                                   left.depth_word(depth + 1, 2 * down), left.depth_word(depth + 1, 2 * down + 1)};
#pragma unroll
          for (int across = 0; across < kRun; ++across)
            multiply_block<Arithmetic>(sums[down] + across * 4, rows, columns[across]);
        }
      }
    }

    auto* partials = static_cast<float*>(piece_sums.partials);
#pragma unroll
    for (int down = 0; down < kRun / 2; ++down) {
      if (down > 0) __syncthreads();
#pragma unroll
      for (int index = 0; index < kRun * 4; ++index) of_warp[block_warp()][index][warp_lane()] = sums[down][index];
      __syncthreads();
#pragma unroll 1
      for (int index = block_warp(); index < kRun * 4; index += kTensorWarps) {
        float sum = 0;
        for (const auto& other : of_warp) sum += other[index][warp_lane()];
        const int row = piece.first_row + warp_lane() / 4 * kRun + 2 * down + index / 2 % 2;
        const int column = piece.first_column + (warp_lane() % 4 * 2 + index % 2) * kRun + index / 4;
        if (row < problem.in_channels && column < problem.out_channels)
          partials[(int64_t{piece.index} * problem.in_channels + row) * problem.out_channels + column] = sum;
      }
    }
    pdl_wait();
  }
}

WeightTiles narrow_weight_tiles(const WeightProblem& problem, const Call& call) {
  WeightTiles tiles;
  with_arithmetic(problem.dtype, call, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    const auto run = [](const WeightProblem& weight, const PieceSums& sums, int64_t blocks, const Call& on) {
      launch(on, narrow_weight_kernel<Arithmetic>, Grid{blocks, kTensorThreads}.with_pdl(), weight, sums);
    };
    tiles = {kSide, kSide, kBlocksPerSm<Arithmetic>, run};
  });
  return tiles;
}

}  // namespace fatops::detail::convolution
