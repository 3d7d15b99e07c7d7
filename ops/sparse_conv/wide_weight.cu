// The slices of a wide weight's gradient on the tensor cores of sm_80 and later. K counts the pairs.
#include "sparse_conv/pair_slices.cuh"
#include "sparse_conv/tensor_gemm.cuh"

namespace fatops::detail::convolution {

// `mma.sync` on MN-major fp32, which `ldmatrix` cannot transpose. Plain loads of several channels serve instead, if M,
// N and K count in another order. With g = lane / 4 and t = lane % 4:
//
//     row g of a fragment is channel 2g of its 16, and row g + 8 is the next one;
//     column c of fragment j is channel 4c + j of a panel's 32;
//     steps t and t + 4 of K are pairs 2t and 2t + 1, which avoids bank conflicts.
template <typename Arithmetic, int M, int N>
class FloatMma : public StageLayout<Arithmetic, M, N, Major::mn> {
  using S = StageLayout<Arithmetic, M, N, Major::mn>;
  static constexpr int kWarpsM = 4;
  static constexpr int kFragmentsM = M / 16 / kWarpsM;
  static constexpr int kPanel = S::kTileK;
  static constexpr int kPanels = N / kPanel / (kTensorWarps / kWarpsM);
  static constexpr int kToOddPair = kLineBytes | kChunkBytes;  // As a XOR: the next line, and its swizzle.

 public:
  __device__ __forceinline__ explicit FloatMma(int columns) : columns_(columns - first_column()) {}

  static __device__ __forceinline__ void fence_loads() {}
  __device__ __forceinline__ void before_loads(const char* /*stage*/) {}
  __device__ __forceinline__ void wait() {}

  __device__ __forceinline__ void after_loads(const char* stage) {
    const int a_place = S::element_at(warp_lane() % 4 * 2, first_row() + warp_lane() / 4 * 2);
    const int b_place = S::element_at(warp_lane() % 4 * 2, M + first_column() + warp_lane() / 4 * 4);
#pragma unroll(std::is_same_v<Arithmetic, SplitTf32>&& N > 64 ? 1 : S::kSteps)
    for (int step = 0; step < S::kSteps; ++step, stage += ptrdiff_t{8} * kLineBytes) {
      uint32_t a[kFragmentsM][4];
#pragma unroll
      for (int index = 0; index < 2 * kFragmentsM; ++index) {
        const auto two = *reinterpret_cast<const uint2*>(
            stage + (a_place ^ (index / 2 * 16 * int{sizeof(float)}) ^ (index % 2 * kToOddPair)));
        a[index / 2][index % 2 * 2] = two.x;
        a[index / 2][index % 2 * 2 + 1] = two.y;
      }
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel > 0 && panel * kPanel >= columns_) break;
        const char* lines = stage + ptrdiff_t{panel} * kPanel * kLineBytes;
        const auto even = *reinterpret_cast<const uint4*>(lines + b_place);
        const auto odd = *reinterpret_cast<const uint4*>(lines + (b_place ^ kToOddPair));
        const uint32_t b[4][2] = {{even.x, odd.x}, {even.y, odd.y}, {even.z, odd.z}, {even.w, odd.w}};
#pragma unroll
        for (int index = 0; index < 4 * kFragmentsM; ++index) {
          const int i = index % kFragmentsM, j = index / kFragmentsM;
          mma_fragment<Arithmetic>(accumulators_[i][panel][j], a[i], b[j]);
        }
      }
    }
  }

  // Calls `body(row, column, values)` for each run of a row that this thread holds.
  template <typename Body>
  __device__ __forceinline__ void for_each_run(const Body& body) const {
#pragma unroll
    for (int index = 0; index < kFragmentsM * kPanels * 4; ++index) {
      const int i = index / 4 / kPanels, panel = index / 4 % kPanels, place = index % 4;
      const auto& four = accumulators_[i][panel];
      body(first_row() + 16 * i + warp_lane() / 4 * 2 + place / 2,
           first_column() + panel * kPanel + warp_lane() % 4 * 8 + place % 2 * 4,
           make_float4(four[0][place], four[1][place], four[2][place], four[3][place]));
    }
  }

 private:
  // Each scheduler has a warp of each half of N, so all gain alike where the last panel is empty.
  static __device__ __forceinline__ int first_row() { return block_warp() % kWarpsM * 16 * kFragmentsM; }
  static __device__ __forceinline__ int first_column() { return block_warp() / kWarpsM * kPanels * kPanel; }

  int columns_;  // That exist, from this warp's first on.
  float accumulators_[kFragmentsM][kPanels][4][4] = {};
};

template <typename T, int M, int N>
struct HalfMma : TileMma<T, M, N, Major::mn> {
  using Base = TileMma<T, M, N, Major::mn>;

  __device__ __forceinline__ explicit HalfMma(int /*columns*/) {}

  // Each half of a fragment gives a lane two columns of one row.
  template <typename Body>
  __device__ __forceinline__ void for_each_run(const Body& body) const {
#pragma unroll
    for (int half = 0; half < 2 * Base::kFragmentsM; ++half) {
#pragma unroll
      for (int j = 0; j < Base::kFragmentsN; ++j) {
        const float* two = this->accumulators + (half / 2 * Base::kFragmentsN + j) * 4 + half % 2 * 2;
        body(Base::first_row() + 8 * half + warp_lane() / 4, Base::first_column() + 8 * j + warp_lane() % 4 * 2,
             make_float2(two[0], two[1]));
      }
    }
  }
};

// One thread's part of the copies of an operand: the same chunk of each panel of a pair's row.
template <typename Mma, int Width>
class RowCopier {
  using T = typename Mma::T;

 public:
  __device__ __forceinline__ RowCopier(const void* matrix, int first_channel, int channels)
      : channels_left_(channels - first_channel - static_cast<int>(threadIdx.x % kLineChunks * kPerVector<T>)),
        from_(static_cast<const T*>(matrix) + (channels - channels_left_)),
        pitch_bytes_(channels * int{sizeof(T)}) {}

  __device__ __forceinline__ void operator()(char* to, int row) const {
    const T* from = row_at(from_, row, pitch_bytes_);
    const int present = row >= 0 ? channels_left_ : 0;
#pragma unroll
    for (int channel = 0; channel < Width; channel += Mma::kTileK)
      ptx::copy_async_or_clear(to + ptrdiff_t{channel} * kLineBytes, from + channel, channel < present);
  }

 private:
  int channels_left_;
  const T* from_;
  int pitch_bytes_;
};

template <typename Arithmetic, int N>
__global__ void __launch_bounds__(kTensorThreads, tuning::wide_weight_blocks_per_sm(N))
    wide_weight_kernel(const WeightProblem problem, const int stages, const PairSlices slices) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    constexpr int kM = lesser(N, 128);
    using Mma =
        std::conditional_t<sizeof(Element<Arithmetic>) == 4, FloatMma<Arithmetic, kM, N>, HalfMma<Arithmetic, kM, N>>;
    using Queue = PairQueue<kTensorThreads, Mma::kTileK>;
    struct Table {
      typename Queue::Storage pairs;
      WeightTile tile;
    };
    static_assert(sizeof(Table) <= kWideWeightTableBytes, "the plan reserves too little shared memory");
    const Mainloop<Mma, tuning::staggers_warps(ptx::kHasWgmma, sizeof(Element<Arithmetic>))> mainloop{stages};
    Table& table = mainloop.template table<Table>();
    WeightTile& tile = table.tile;
    tile.find(problem, slices, kM, N);
    if (tile.is_idle) return pdl_wait();

    Queue queue(problem, tile.slice, table.pairs);
    const RowCopier<Mma, kM> copy_features(problem.features, tile.first_row, problem.in_channels);
    const RowCopier<Mma, N> copy_grad(problem.grad, tile.first_column, problem.out_channels);
    const auto own_line = static_cast<int>(threadIdx.x / kLineChunks);
    const int place = Mma::chunk_at(own_line, static_cast<int>(threadIdx.x % kLineChunks));
    Mma mma(problem.out_channels - tile.first_column);
    mainloop.run(mma, queue.steps(), [&](char* stage) {
      const int2* pairs = queue.next() + own_line;
#pragma unroll
      for (int line = 0; line < Mma::kTileK; line += kLinesAtOnce) {
        const int2 pair = pairs[line];
        copy_features(stage + (place + line * kLineBytes), pair.x);
        copy_grad(stage + (place + (kM + line) * kLineBytes), pair.y);
      }
      return true;
    });
    const int rows = problem.in_channels - tile.first_row, columns = problem.out_channels - tile.first_column;
    float* const to = tile.partials<float>(problem, slices, tile.first_row) + tile.first_column;
    mma.for_each_run([&](int row, int column, auto values) {
      if (row < rows && column < columns)
        *reinterpret_cast<decltype(values)*>(row_at(to, row, problem.out_channels * int{sizeof(float)}) + column) =
            values;
    });
    pdl_wait();
  }
}

void launch_wide_weight(const WeightProblem& problem, const WeightPlan& plan, const PairSlices& slices,
                        const Call& call) {
  with_arithmetic(plan.math, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    auto kernel = plan.tile_n == 64 ? wide_weight_kernel<Arithmetic, 64> : wide_weight_kernel<Arithmetic, 128>;
    if constexpr (sizeof(Element<Arithmetic>) == 2) {
      if (plan.tile_n == 256) kernel = wide_weight_kernel<Arithmetic, 256>;
    }
    launch(call, kernel, Grid{plan.blocks, kTensorThreads, static_cast<size_t>(plan.shared_bytes)}.with_pdl(), problem,
           plan.stages, slices);
  });
}

}  // namespace fatops::detail::convolution
