// A block's M x N tile of a GEMM on the tensor cores of sm_80 and later, with a multistage mainloop.
//
// A stage is lines of 128 bytes, whose 16-byte chunks are swizzled so that eight lines of one chunk cover all banks.
// A's lines come first, then B's. In a K-major stage a line is a row of A or a column of B. In an MN-major one a line
// is one step of K, and each 128 bytes of M or N make a panel of such lines.
//
// Accumulators are 16 x 8 fragments, as the PTX manual's "Matrix Fragments for mma.m16n8k16" and wgmma both lay them
// out. With g = lane / 4 and t = lane % 4, a lane's four floats of a fragment are
//
//                 column 2t   column 2t + 1
//     row g          [0]           [1]
//     row g + 8      [2]           [3]
//
// and fragment (i, j) of a warp's part of the tile starts at accumulator 4 (i kFragmentsN + j).
#pragma once

#include "core/cuda/packs.cuh"
#include "core/cuda/warpgroup_ptx.cuh"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {

constexpr int kTensorThreads = 256;
constexpr int kTensorWarps = kTensorThreads / kWarpSize;
constexpr int kLineChunks = kLineBytes / kChunkBytes;
constexpr int kLinesAtOnce = kTensorThreads / kLineChunks;

enum class Major : uint8_t { k, mn };  // The contiguous axis of both operands.

// The arithmetic on fp32 operands. Split operands keep an error near 1e-6 with one more product: see `mma_fragment`.
struct Tf32 {};
struct SplitTf32 {};

template <typename Arithmetic>
using Element = std::conditional_t<std::is_empty_v<Arithmetic>, float, Arithmetic>;

// Calls `body(Tag<the arithmetic>{})` for any `math` but the portable one.
template <typename Body>
void with_arithmetic(Math math, const Body& body) {
  if (math == Math::f16) return body(Tag<Half>{});
  if (math == Math::bf16) return body(Tag<BFloat16>{});
  if (math == Math::tf32) return body(Tag<Tf32>{});
  body(Tag<SplitTf32>{});
}

__device__ __forceinline__ float tf32_part(uint32_t bits) { return __uint_as_float(bits & 0xffffe000U); }
__device__ __forceinline__ float low_part(uint32_t bits) { return __uint_as_float(bits) - tf32_part(bits); }

__device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
  return bit_cast<uint32_t>(narrow_pack<BFloat16>({first, second}));
}

// What TF32 leaves out is low(a) high(b) + a low(b). It is so small that bf16 serves, whose instruction has twice the K
// and so takes both terms at once.
__device__ __forceinline__ uint32_t correction_of_a(uint32_t a) { return bf16_pair(low_part(a), __uint_as_float(a)); }
__device__ __forceinline__ uint32_t correction_of_b(uint32_t b) { return bf16_pair(tf32_part(b), low_part(b)); }

// Adds 32 bytes of K to one fragment, with the operands as `mma_16x8x16` or `mma_tf32_16x8x8` takes them.
template <typename Arithmetic>
__device__ __forceinline__ void mma_fragment(float* fragment, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  auto& to = *reinterpret_cast<float (*)[4]>(fragment);
  if constexpr (sizeof(Element<Arithmetic>) == 2) {
    ptx::mma_16x8x16<Arithmetic>(to, a, b);
  } else if constexpr (std::is_same_v<Arithmetic, Tf32>) {
    ptx::mma_tf32_16x8x8(to, a, b);
  } else {
    uint32_t a_pairs[4], b_pairs[2];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      a_pairs[index] = correction_of_a(a[index]);
      if (index < 2) b_pairs[index] = correction_of_b(b[index]);
    }
    // Tensor cores round their sums toward zero, which over a long sum would cost more than fp32's accuracy.
    float product[4] = {};
    ptx::mma_16x8x16<BFloat16>(product, a_pairs, b_pairs);
    ptx::mma_tf32_16x8x8(product, a, b);
#pragma unroll
    for (int index = 0; index < 4; ++index) to[index] += product[index];
  }
}

template <typename Arithmetic, int M, int N, Major Layout>
struct StageLayout {
  using T = Element<Arithmetic>;
  static constexpr int kTileK = kLineBytes / sizeof(T);
  static constexpr int kSteps = 4;  // Each instruction takes 32 bytes of K.
  static constexpr int kStageBytes = (M + N) * kLineBytes;
  static_assert(kStageBytes % kStageAlignment == 0, "every stage starts a period of the swizzle");
  static_assert(Layout == Major::k || (M % kTileK == 0 && N % kTileK == 0), "an MN-major stage is whole panels");

  static __device__ __forceinline__ int chunk_at(int line, int chunk) {
    return line * kLineBytes + (chunk ^ (line & 7)) * kChunkBytes;
  }

  // In an MN-major stage. `mn` counts A's rows and then B's columns.
  static __device__ __forceinline__ int element_at(int k, int mn) {
    return chunk_at(mn / kTileK * kTileK + k, mn % kTileK / kPerVector<T>) + mn % kPerVector<T> * int{sizeof(T)};
  }
};

// With `mma.sync`: each warp loads fragments of its own part of the tile.
template <typename Arithmetic, int M, int N, Major Layout>
class WarpMma : public StageLayout<Arithmetic, M, N, Layout> {
  using S = StageLayout<Arithmetic, M, N, Layout>;
  static constexpr int kWarpsN = N == 32 ? 1 : N == 256 ? 4 : 2;
  static_assert(Layout == Major::k || sizeof(Element<Arithmetic>) == 2, "`ldmatrix` cannot transpose fp32");

 public:
  using typename S::T;
  static constexpr int kFragmentsM = M / 16 / (kTensorWarps / kWarpsN);
  static constexpr int kFragmentsN = N / 8 / kWarpsN;
  static constexpr int kRowsTogether = 16 * kFragmentsM;  // They take a stage, or skip it, as one.

  float accumulators[kFragmentsM * kFragmentsN * 4] = {};

  static __device__ __forceinline__ int first_row() { return block_warp() / kWarpsN * 16 * kFragmentsM; }
  static __device__ __forceinline__ int first_column() { return block_warp() % kWarpsN * 8 * kFragmentsN; }

  static __device__ __forceinline__ void fence_loads() {}
  __device__ __forceinline__ void before_loads(const char* /*stage*/) {}
  __device__ __forceinline__ void wait() {}

  __device__ __forceinline__ void after_loads(const char* stage) {
#pragma unroll(std::is_same_v<Arithmetic, SplitTf32> ? 1 : S::kSteps)
    for (int step = 0; step < S::kSteps; ++step) {
      uint32_t a[kFragmentsM][4];
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i) load_a(stage, step, 16 * i, a[i]);
#pragma unroll
      for (int j = 0; j < kFragmentsN; j += 2) {
        uint32_t b[4];
        load_b(stage, step, 8 * j, b);
#pragma unroll
        for (int index = 0; index < 2 * kFragmentsM; ++index) {
          const int i = index % kFragmentsM, second = index / kFragmentsM;
          mma_fragment<Arithmetic>(accumulators + (i * kFragmentsN + j + second) * 4, a[i],
                                   {b[2 * second], b[2 * second + 1]});
        }
      }
    }
  }

  // The same for split TF32, where a kernel has the registers. Two steps share a short sum, which halves the additions,
  // and four fragments' chains of products run side by side.
  __device__ __forceinline__ void multiply_in_pairs_of_steps(const char* stage) {
#pragma unroll 1
    for (int step = 0; step < S::kSteps; step += 2) {
      uint32_t a[2][kFragmentsM][4], a_pairs[2][kFragmentsM][4];
#pragma unroll
      for (int index = 0; index < 2 * kFragmentsM; ++index) {
        const int half = index / kFragmentsM, i = index % kFragmentsM;
        load_a(stage, step + half, 16 * i, a[half][i]);
#pragma unroll
        for (int word = 0; word < 4; ++word) a_pairs[half][i][word] = correction_of_a(a[half][i][word]);
      }
#pragma unroll
      for (int j = 0; j < kFragmentsN; j += 2) {
        uint32_t b[2][4];
        load_b(stage, step, 8 * j, b[0]);
        load_b(stage, step + 1, 8 * j, b[1]);
        float products[2 * kFragmentsM][4] = {};
#pragma unroll
        for (int term = 0; term < 4; ++term) {
#pragma unroll
          for (int index = 0; index < 2 * kFragmentsM; ++index) {
            const int half = term % 2, i = index % kFragmentsM;
            const uint32_t* two = b[half] + index / kFragmentsM * 2;
            term < 2 ? ptx::mma_16x8x16<BFloat16>(products[index], a_pairs[half][i],
                                                  {correction_of_b(two[0]), correction_of_b(two[1])})
                     : ptx::mma_tf32_16x8x8(products[index], a[half][i], {two[0], two[1]});
          }
        }
#pragma unroll
        for (int index = 0; index < 8 * kFragmentsM; ++index) {
          const int i = index / 4 % kFragmentsM, second = index / 4 / kFragmentsM;
          accumulators[(i * kFragmentsN + j + second) * 4 + index % 4] += products[index / 4][index % 4];
        }
      }
    }
  }

 private:
  // A place in an MN-major stage, `step` steps of K and `across` elements on. A warp's part lies within one panel, so
  // the move across commutes with the swizzle. Left to find that out, the compiler spends 120 instructions on a stage.
  static __device__ __forceinline__ int moved(int place, int step, int across) {
    static_assert(S::kTileK % (16 * kFragmentsM) == 0 && S::kTileK % (8 * kFragmentsN) == 0);
    return (place ^ across * int{sizeof(T)}) + 16 * step * kLineBytes;
  }

  // `row` and `column` count from the warp's first. Each eight lanes point `ldmatrix` to one quarter: upper rows, lower
  // rows, and both again for the second half of K.
  static __device__ __forceinline__ void load_a(const char* stage, int step, int row, uint32_t (&a)[4]) {
    const int lane = warp_lane();
    if constexpr (Layout == Major::k) {
      ptx::load_matrices(a, stage + S::chunk_at(first_row() + row + lane % 16, 2 * step + lane / 16));
    } else {
      const int first = S::element_at(lane % 8 + lane / 16 * 8, first_row() + lane / 8 % 2 * 8);
      ptx::load_matrices_transposed(a, stage + moved(first, step, row));
    }
  }

  // Two fragments. The quarters are the two halves of K for eight columns, and then for the next eight.
  static __device__ __forceinline__ void load_b(const char* stage, int step, int column, uint32_t (&b)[4]) {
    const int lane = warp_lane();
    if constexpr (Layout == Major::k) {
      ptx::load_matrices(
          b, stage + S::chunk_at(M + first_column() + column + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
    } else {
      const int first = S::element_at(lane % 16, M + first_column() + lane / 16 * 8);
      ptx::load_matrices_transposed(b, stage + moved(first, step, column));
    }
  }
};

// With `wgmma`: two warpgroups of 64 rows each, whose products run while the warps load the next stage.
template <typename Arithmetic, int M, int N, Major Layout>
class WarpgroupMma : public StageLayout<Arithmetic, M, N, Layout> {
  using S = StageLayout<Arithmetic, M, N, Layout>;
  static_assert(M == 16 * kTensorWarps);

 public:
  static constexpr int kFragmentsM = 1;
  static constexpr int kFragmentsN = N / 8;
  static constexpr int kRowsTogether = 64;

  float accumulators[kFragmentsN * 4] = {};

  static __device__ __forceinline__ int first_row() { return 16 * block_warp(); }
  static __device__ __forceinline__ int first_column() { return 0; }

  static __device__ __forceinline__ void fence_loads() { ptx::fence_proxy_async(); }

  // An instruction's sums must fit the registers with which the kernel starts, whatever it raises them to.
  template <int InstructionN = N>
  __device__ __forceinline__ void before_loads(const char* stage) {
    const uint32_t start = ptx::shared_address(stage);
    const uint64_t a = descriptor(start + first_line_ * kLineBytes), b = descriptor(start + M * kLineBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      const int k_bytes = step * (Layout == Major::mn ? 16 * kLineBytes : 32);
#pragma unroll
      for (int column = 0; column < N; column += InstructionN) {
        ptx::wgmma<Element<Arithmetic>, InstructionN, Layout == Major::mn>(
            accumulators + column / 2, advanced(a, k_bytes), advanced(b, k_bytes + column * kLineBytes));
      }
    }
    ptx::wgmma_commit();
  }

  // The same with A in registers, and so with a stage that holds only B.
  __device__ __forceinline__ void multiply(const uint32_t (&a)[S::kSteps][4], const char* stage) {
    const uint64_t b = descriptor(ptx::shared_address(stage));
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step)
      ptx::wgmma<Element<Arithmetic>, N>(accumulators, a[step], advanced(b, step * 32));
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void after_loads(const char* /*stage*/) {}
  __device__ __forceinline__ void wait() { ptx::wgmma_wait(accumulators); }

 private:
  // The PTX manual's "Matrix Descriptor Format": the address at bit 0, the leading offset at bit 16 and the stride
  // offset at bit 32, all in chunks, and the swizzle at bit 62.
  static __device__ __forceinline__ uint64_t descriptor(uint32_t address) {
    constexpr uint64_t kToNextPanel = Layout == Major::mn ? S::kTileK * kLineBytes : kChunkBytes;
    constexpr uint64_t kToNextEightLines = uint64_t{8} * kLineBytes;
    constexpr uint64_t kSwizzle128 = 1;
    return (address & 0x3ffff) >> 4 | kToNextPanel >> 4 << 16 | kToNextEightLines >> 4 << 32 | kSwizzle128 << 62;
  }

  static __device__ __forceinline__ uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
    return descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + bytes / kChunkBytes);
  }

  // The shuffle shows the compiler that the whole warp has one descriptor.
  int first_line_ = __shfl_sync(kWholeWarp, first_row() / kRowsTogether * kRowsTogether, 0);
};

// `wgmma` cannot split its operands, nor transpose TF32.
template <typename Arithmetic, Major Layout>
constexpr bool kSuitsWgmma =
    sizeof(Element<Arithmetic>) == 2 || (std::is_same_v<Arithmetic, Tf32> && Layout == Major::k);

template <typename Arithmetic, int M, int N, Major Layout>
using TileMma = std::conditional_t<ptx::kHasWgmma && kSuitsWgmma<Arithmetic, Layout> && M == 128,
                                   WarpgroupMma<Arithmetic, M, N, Layout>, WarpMma<Arithmetic, M, N, Layout>>;

// The other images compile an empty kernel, which no plan chooses.
template <int N>
constexpr bool kInThisImage = FATOPS_ARCH >= kTensorArch && ((N != 96 && N != 256) || ptx::kHasWgmma);

// A ring of 2 to 4 stages that `cp.async` fills. The plan says how many fit the card. If it `Staggers`, half of the
// warps load before they multiply and half after, so that `mma.sync` has work while copies are started.
template <typename Mma, bool Staggers = false>
struct Mainloop {
  int stages;

  // What the kernel keeps in shared memory after the stages.
  template <typename Table>
  __device__ __forceinline__ Table& table() const {
    return *reinterpret_cast<Table*>(stage(stages));
  }

  // Adds `steps` stages to the accumulators. `load(stage)` starts the copies for each in turn, and returns whether this
  // warp's rows have anything in it. A barrier must come between one run and the next.
  template <typename Load>
  __device__ __forceinline__ void run(Mma& mma, int steps, Load&& load) const {
    const int ahead = stages - 1;
    const auto next = [&](int bytes) {
      return bytes == (stages - 1) * Mma::kStageBytes ? 0 : bytes + Mma::kStageBytes;
    };
    char* const first = stage(0);
    unsigned wanted = 0;  // A bit for each step from this one on.
#pragma unroll 1
    for (int step = -ahead, loading = 0, ready = Mma::kStageBytes; step < steps; ++step) {
      const bool multiplies = (wanted & 1) != 0;
      if (step >= 0) __syncthreads();
      if (multiplies) mma.before_loads(first + ready);
      const bool loads = step + ahead < steps, loads_last = Staggers && ahead > 1 && block_warp() >= kTensorWarps / 2;
      if (loads && !loads_last && load(first + loading)) wanted |= 1U << ahead;
      if constexpr (!Staggers) ptx::commit_copies();
      if (multiplies) mma.after_loads(first + ready);
      if (loads && loads_last && load(first + loading)) wanted |= 1U << ahead;
      if constexpr (Staggers) ptx::commit_copies();
      if (step >= -1) {  // For the next step, while this one's products still run.
        ahead == 3 ? ptx::wait_for_copies<2>() : ahead == 2 ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
        mma.fence_loads();
      }
      mma.wait();
      wanted >>= 1;
      loading = next(loading);
      ready = next(ready);
    }
  }

 private:
  static __device__ __forceinline__ char* stage(int index) {
    char* memory = dynamic_shared<char>();
    return memory + (-ptx::shared_address(memory) & (kStageAlignment - 1)) + index * Mma::kStageBytes;
  }
};

}  // namespace fatops::detail::convolution
