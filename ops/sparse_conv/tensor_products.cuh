// A block's matrix product on the tensor cores of sm_80 and later, over a ring of stages in shared memory.
//
// A stage is lines of 128 bytes, whose 16-byte chunks are swizzled so that eight lines of one chunk cover all banks.
// Ordinarily a line is a row of the left operand or a column of the right, and the depth runs along it. `Transposed`,
// the depth runs across lines, and each 128 bytes of rows or columns make a panel. The left operand's lines come first.
#pragma once

#include "core/cuda/packs.cuh"
#include "core/cuda/warpgroup_ptx.cuh"
#include "sparse_conv/plan.h"

namespace fatops::detail::convolution {

constexpr int kTensorArch = 80;
constexpr int kTensorThreads = 256;
constexpr int kTensorWarps = kTensorThreads / kWarpSize;
constexpr int kLineBytes = 128;
constexpr int kLineChunks = 8;
constexpr int kLinesAtOnce = kTensorThreads / kLineChunks;
constexpr int kStageAlignment = 1024;  // The swizzle's period.

// The arithmetic on fp32 operands. Split operands keep an error near 1e-6 with one more product: see `multiply_block`.
struct Tf32 {};
struct SplitTf32 {};

template <typename Arithmetic>
using Element = std::conditional_t<std::is_empty_v<Arithmetic>, float, Arithmetic>;

__device__ __forceinline__ float tf32_part(uint32_t bits) { return __uint_as_float(bits & 0xffffe000U); }
__device__ __forceinline__ float low_part(uint32_t bits) { return __uint_as_float(bits) - tf32_part(bits); }

__device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
  return bit_cast<uint32_t>(narrow_pack<BFloat16>({first, second}));
}

// Adds to 16 x 8 sums over a depth of 32 bytes, with the operands as `mma_16x8x16` or `mma_tf32_16x8x8` takes them.
template <typename Arithmetic>
__device__ __forceinline__ void multiply_block(float* block, const uint32_t (&left)[4], const uint32_t (&right)[2]) {
  auto& to = *reinterpret_cast<float (*)[4]>(block);
  if constexpr (sizeof(Element<Arithmetic>) == 2) {
    ptx::mma_16x8x16<Arithmetic>(to, left, right);
  } else if constexpr (std::is_same_v<Arithmetic, Tf32>) {
    ptx::mma_tf32_16x8x8(to, left, right);
  } else {
    // What TF32 leaves out is low(a) high(b) + a low(b). It is so small that bf16 serves, whose products are twice as
    // deep and so take both terms at once.
    uint32_t left_pairs[4], right_pairs[2];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      left_pairs[index] = bf16_pair(low_part(left[index]), __uint_as_float(left[index]));
      if (index < 2) right_pairs[index] = bf16_pair(tf32_part(right[index]), low_part(right[index]));
    }
    // Tensor cores round their sums toward zero, which over a long sum would cost more than fp32's accuracy.
    float product[4] = {};
    ptx::mma_16x8x16<BFloat16>(product, left_pairs, right_pairs);
    ptx::mma_tf32_16x8x8(product, left, right);
#pragma unroll
    for (int index = 0; index < 4; ++index) to[index] += product[index];
  }
}

template <typename Arithmetic, int Rows, int Columns, bool Transposed>
struct StageShape {
  using T = Element<Arithmetic>;
  static constexpr int kDepth = kLineBytes / sizeof(T);
  static constexpr int kSteps = 4;  // Each instruction takes 32 bytes of depth.
  static constexpr int kBytes = (Rows + Columns) * kLineBytes;
  static_assert(!Transposed || (Rows % kDepth == 0 && Columns % kDepth == 0));

  static __device__ __forceinline__ int chunk_at(int line, int chunk) {
    return line * kLineBytes + (chunk ^ (line & 7)) * 16;
  }

  // In a transposed stage. The columns are numbered after the rows.
  static __device__ __forceinline__ int element_at(int depth, int index) {
    return chunk_at(index / kDepth * kDepth + depth, index % kDepth / kPerVector<T>) +
           index % kPerVector<T> * int{sizeof(T)};
  }
};

// Each warp has its own part of the result. `sums` is [16 rows][8 columns] blocks as `mma_16x8x16` leaves them.
template <typename Arithmetic, int Rows, int Columns, bool Transposed>
class WarpProduct : public StageShape<Arithmetic, Rows, Columns, Transposed> {
  using S = StageShape<Arithmetic, Rows, Columns, Transposed>;
  static constexpr int kWarpsAcross = Columns == 32 ? 1 : 2;

 public:
  using typename S::T;
  static constexpr int kDown = Rows / 16 / (kTensorWarps / kWarpsAcross);
  static constexpr int kAcross = Columns / 8 / kWarpsAcross;
  static constexpr int kRowsTogether = 16 * kDown;  // They take a stage, or skip it, as one.
  static constexpr bool kIsAsynchronous = false;

  float sums[kDown * kAcross * 4] = {};

  static __device__ __forceinline__ int first_row() { return block_warp() / kWarpsAcross * 16 * kDown; }
  static __device__ __forceinline__ int first_column() { return block_warp() % kWarpsAcross * 8 * kAcross; }

  static __device__ __forceinline__ void publish() {}
  __device__ __forceinline__ void start(const char* /*stage*/) {}

  __device__ __forceinline__ void finish(const char* stage) {
#pragma unroll(std::is_same_v<Arithmetic, SplitTf32> ? 1 : S::kSteps)
    for (int step = 0; step < S::kSteps; ++step) {
      uint32_t left[kDown][4];
#pragma unroll
      for (int down = 0; down < kDown; ++down) load_left(stage, step, first_row() + 16 * down, left[down]);
#pragma unroll
      for (int across = 0; across < kAcross; across += 2) {
        uint32_t right[4];
        load_right(stage, step, Rows + first_column() + 8 * across, right);
#pragma unroll
        for (int index = 0; index < 2 * kDown; ++index) {
          const int down = index % kDown, which = index / kDown;
          multiply_block<Arithmetic>(sums + (down * kAcross + across + which) * 4, left[down],
                                     {right[2 * which], right[2 * which + 1]});
        }
      }
    }
  }

 private:
  // Transposed fp32 is read word by word. Taking the depth in the order 0, 2, 4, 6, 1, 3, 5, 7 avoids bank conflicts.
  static __device__ __forceinline__ uint32_t word(const char* stage, int step, int odd, int first) {
    return *reinterpret_cast<const uint32_t*>(
        stage + S::element_at(8 * step + warp_lane() % 4 * 2 + odd, first + warp_lane() / 4));
  }

  static __device__ __forceinline__ void load_left(const char* stage, int step, int row, uint32_t (&left)[4]) {
    const int lane = warp_lane();
    if constexpr (!Transposed) {
      ptx::load_matrices(left, stage + S::chunk_at(row + lane % 16, 2 * step + lane / 16));
    } else if constexpr (sizeof(T) == 2) {
      ptx::load_matrices_transposed(
          left, stage + S::element_at(16 * step + lane % 8 + lane / 16 * 8, row + lane / 8 % 2 * 8));
    } else {
#pragma unroll
      for (int index = 0; index < 4; ++index) left[index] = word(stage, step, index / 2, row + index % 2 * 8);
    }
  }

  // Two blocks of 8 columns.
  static __device__ __forceinline__ void load_right(const char* stage, int step, int column, uint32_t (&right)[4]) {
    const int lane = warp_lane();
    if constexpr (!Transposed) {
      ptx::load_matrices(right, stage + S::chunk_at(column + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
    } else if constexpr (sizeof(T) == 2) {
      ptx::load_matrices_transposed(right, stage + S::element_at(16 * step + lane % 16, column + lane / 16 * 8));
    } else {
#pragma unroll
      for (int index = 0; index < 4; ++index) right[index] = word(stage, step, index % 2, column + index / 2 * 8);
    }
  }
};

// The same for two groups of four warps, whose products run while the warps fill the next stage.
template <typename Arithmetic, int Rows, int Columns, bool Transposed>
class WarpgroupProduct : public StageShape<Arithmetic, Rows, Columns, Transposed> {
  using S = StageShape<Arithmetic, Rows, Columns, Transposed>;
  static constexpr int kPart = lesser(Columns, 128);

 public:
  static constexpr int kDown = 1;
  static constexpr int kAcross = Columns / 8;
  static constexpr int kRowsTogether = 64;
  static constexpr bool kIsAsynchronous = true;

  float sums[kAcross * 4] = {};

  static __device__ __forceinline__ int first_row() { return 16 * block_warp(); }
  static __device__ __forceinline__ int first_column() { return 0; }

  static __device__ __forceinline__ void publish() { ptx::fence_for_products(); }

  __device__ __forceinline__ void start(const char* stage) {
    const uint64_t start = describe(ptx::shared_address(stage));
    // The shuffle shows the compiler that the whole warp has one descriptor.
    const int first = __shfl_sync(kWholeWarp, first_row() / kRowsTogether * kRowsTogether, 0);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < S::kSteps; ++step) {
      const int depth = step * (Transposed ? 16 * kLineBytes : 32);
#pragma unroll
      for (int column = 0; column < Columns; column += kPart) {
        ptx::start_product<Element<Arithmetic>, kPart, Transposed>(sums + column / 2,
                                                                   moved(start, depth + first * kLineBytes),
                                                                   moved(start, depth + (Rows + column) * kLineBytes));
      }
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void finish(const char* /*stage*/) { ptx::wait_for_products(sums); }

 private:
  static __device__ __forceinline__ uint64_t describe(uint32_t address) {
    constexpr uint64_t kToNextPanel = Transposed ? S::kDepth * kLineBytes : 16;
    constexpr uint64_t kToNextEightLines = uint64_t{8} * kLineBytes;
    constexpr uint64_t kSwizzle128 = 1;
    return (address & 0x3ffff) >> 4 | kToNextPanel >> 4 << 16 | kToNextEightLines >> 4 << 32 | kSwizzle128 << 62;
  }

  static __device__ __forceinline__ uint64_t moved(uint64_t descriptor, uint32_t bytes) {
    return descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + bytes / 16);
  }
};

template <typename Arithmetic, bool Transposed>
constexpr bool kSuitsWarpgroups = sizeof(Element<Arithmetic>) == 2 || (std::is_same_v<Arithmetic, Tf32> && !Transposed);

template <typename Arithmetic, int Rows, int Columns, bool Transposed>
using TensorCoreProduct =
    std::conditional_t<ptx::kHasWarpgroups && kSuitsWarpgroups<Arithmetic, Transposed> && Rows == 128,
                       WarpgroupProduct<Arithmetic, Rows, Columns, Transposed>,
                       WarpProduct<Arithmetic, Rows, Columns, Transposed>>;

// Only warpgroups have the registers and the shared memory for 256 columns.
template <int Columns>
constexpr bool kInThisImage = FATOPS_ARCH >= kTensorArch && (Columns <= 128 || ptx::kHasWarpgroups);

inline bool has_warpgroups(const Gpu& gpu) { return std::strstr(gpu.image.name, "_90a") != nullptr; }

// The stages, and after them whatever else the kernel keeps in shared memory.
struct Ring {
  int stages;
  int stage_bytes;

  // The most stages with which `blocks` still share a multiprocessor, or fewer blocks if those are under `fewest`.
  Ring(int bytes, int other_bytes, int blocks, const Gpu& gpu, int fewest = 3) : stage_bytes(bytes) {
    constexpr int kReservedBytes = 1024;
    const auto room = [&](int sharing) {
      return ((gpu.shared_bytes_per_block + kReservedBytes) / sharing - kReservedBytes - kStageAlignment -
              other_bytes) /
             bytes;
    };
    while (blocks > 1 && room(blocks) < fewest) --blocks;
    stages = greater(lesser(room(blocks), 4), 2);
  }

  size_t shared_bytes(int other_bytes) const { return kStageAlignment + stages * stage_bytes + other_bytes; }

  static __device__ __forceinline__ char* first_stage() {
    char* memory = dynamic_shared<char>();
    return memory + (-ptx::shared_address(memory) & (kStageAlignment - 1));
  }

  template <typename Other>
  __device__ __forceinline__ Other& other() const {
    return *reinterpret_cast<Other*>(first_stage() + stages * stage_bytes);
  }

  // Adds `steps` products. `fill(stage)` starts the copies for each in turn, and returns whether this warp's rows have
  // anything in it. A barrier must come between one run and the next.
  template <typename Product, typename Fill>
  __device__ __forceinline__ void run(Product& product, int steps, Fill&& fill) const {
    unsigned wanted = 0;  // A bit for each stage.
#pragma unroll 1
    for (int step = 1 - stages, filling = 0; step < steps; ++step) {
      const int ready = filling + 1 == stages ? 0 : filling + 1;
      const bool multiplies = step >= 0 && (wanted >> ready & 1) != 0;
      if (step >= 0) {
        stages == 4 ? ptx::wait_for_copies<2>() : stages == 3 ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
        product.publish();
        __syncthreads();
      }
      if (multiplies) product.start(first_stage() + ready * Product::kBytes);
      if (step + stages - 1 < steps) {
        wanted = (wanted & ~(1U << filling)) | (fill(first_stage() + filling * Product::kBytes) ? 1U << filling : 0);
      }
      ptx::commit_copies();
      if (multiplies || Product::kIsAsynchronous) product.finish(first_stage() + ready * Product::kBytes);
      filling = ready;
    }
  }
};

// Calls `body(Tag<the arithmetic>{})` and returns true if these kernels take the dtype in this image.
template <typename Body>
bool with_arithmetic(DType dtype, const Call& call, const Body& body) {
  const int arch = call.gpu().image.arch;
  // The other cards' TF32 is no faster than their fp32, so two products would be slower than one.
  const bool splits = arch == 80 || arch == 90 || arch / 10 == 10;
  if (arch < kTensorArch || kSparseTensorCoresVariant.is_skipped()) return false;
  if (dtype == DType::f16) return body(Tag<Half>{}), true;
  if (dtype == DType::bf16) return body(Tag<BFloat16>{}), true;
  if (dtype == DType::f32 && call.allows_tf32()) return body(Tag<Tf32>{}), true;
  if (dtype == DType::f32 && splits) return body(Tag<SplitTf32>{}), true;
  return false;
}

}  // namespace fatops::detail::convolution
