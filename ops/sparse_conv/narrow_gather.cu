// The forward pass and the features' gradient of a narrow layer, on the tensor cores of sm_80 and later.
//
// A block keeps 32 columns of the whole weight in shared memory. So its warps need no stages and no barriers: each
// takes a slab of 16 rows at a time, and loads their neighbours straight into the registers that it multiplies. A slab
// has fewer offsets than a tile, and an absent neighbour costs no load.
#include "sparse_conv/gather_rows.cuh"
#include "sparse_conv/kernels.cuh"
#include "sparse_conv/tensor_epilogue.cuh"

namespace fatops::detail::convolution {

// One of the offsets that a slab has.
struct alignas(kChunkBytes) SlabOffset {
  int2 neighbors[kSlabRows / 2];  // Of rows g and g + 8.
  int first_chunk;                // Of its weight.
};

// A warp's part of shared memory. The offsets that the slab has, of one pass, follow it.
struct alignas(kChunkBytes) SlabTable {
  int rows[kSlabRows];

  __device__ __forceinline__ SlabOffset* offsets() { return reinterpret_cast<SlabOffset*>(this + 1); }
};

// A weight that fits has under 2^9 chunks in a column, so a reciprocal of this precision divides exactly.
[[maybe_unused]] constexpr int kReciprocalBits = 20;

// The start of shared memory. The weight follows it, and then the warps' tables.
struct alignas(kChunkBytes) NarrowBlock {
  float bias[kNarrowGatherN];
  int next_turn;
  int reciprocal;  // Of an offset's chunks.

  // `chunk` counts through all the offsets. A quarter of a warp reads two lines of four chunks, which the swizzle
  // spreads over all banks.
  __device__ __forceinline__ uint4* weight(int chunk, int line) {
    return reinterpret_cast<uint4*>(this + 1) + chunk * kNarrowGatherN + (line ^ (chunk & 3) * 2);
  }

  __device__ __forceinline__ SlabTable& table(int volume, int chunks) {
    char* first = reinterpret_cast<char*>(weight(0, 0) + volume * chunks * kNarrowGatherN);
    return *reinterpret_cast<SlabTable*>(first + block_warp() * slab_table_bytes(volume));
  }
};

static_assert(sizeof(NarrowBlock) <= kNarrowHeaderBytes &&
              sizeof(SlabTable) + sizeof(SlabOffset) == slab_table_bytes(1));

// A slab's 16 x 32 sums. Lane (g, t) loads chunk t of a step from rows g and g + 8 of A, and from column g of each of
// B's fragments. That is not the order of K that `mma` expects, but it is the same for both, so the sum is right.
template <typename Arithmetic>
class SlabMma {
  static constexpr int kStepChunks = 4;
  static constexpr int kStepsInFlight = std::is_same_v<Arithmetic, SplitTf32> ? 2 : 4;

 public:
  using T = Element<Arithmetic>;
  static constexpr int kFragmentsM = 1;
  static constexpr int kFragmentsN = kNarrowGatherN / 8;

  float accumulators[kFragmentsN * 4] = {};

  static __device__ __forceinline__ int first_row() { return 0; }
  static __device__ __forceinline__ int first_column() { return 0; }

  // Adds the products under the table's first `count` offsets, whose chunks are taken end to end.
  __device__ __forceinline__ void add(const GatherProblem& problem, NarrowBlock& block, SlabTable& table, int count) {
    const int chunks = problem.k / kPerVector<T>, end = count * chunks, g = warp_lane() / 4;
#pragma unroll 1
    for (int first = 0; first < end; first += kStepsInFlight * kStepChunks) {
      const int pitch = pinned(problem.a.pitch * int{sizeof(T)});
      uint4 upper[kStepsInFlight], lower[kStepsInFlight];
      const uint4* b[kStepsInFlight];
#pragma unroll
      for (int step = 0; step < kStepsInFlight; ++step) {
        const int wanted = first + step * kStepChunks + warp_lane() % kStepChunks, position = min(wanted, end - 1);
        const int rank = position * block.reciprocal >> kReciprocalBits, chunk = position - rank * chunks;
        const SlabOffset& offset = table.offsets()[rank];
        const int2 rows = offset.neighbors[g];
        const int limit = wanted < end ? problem.a_rows : 0;
        const uint4* a = row_at(static_cast<const uint4*>(problem.a.data), chunk, kChunkBytes);
        const uint4 *from_upper = row_at(a, rows.x, pitch), *from_lower = row_at(a, rows.y, pitch);
        upper[step] = within(rows.x, limit) ? *from_upper : uint4{};
        lower[step] = within(rows.y, limit) ? *from_lower : uint4{};
        b[step] = block.weight(offset.first_chunk + chunk, g);
      }
#pragma unroll
      for (int step = 0; step < kStepsInFlight; ++step) {
        if (first + step * kStepChunks < end) multiply(upper[step], lower[step], b[step]);
      }
    }
  }

 private:
  __device__ __forceinline__ void multiply(uint4 upper, uint4 lower, const uint4* first_line) {
    uint4 b[kFragmentsN];
#pragma unroll
    for (int j = 0; j < kFragmentsN; ++j) b[j] = first_line[8 * j];
#pragma unroll
    for (int j = 0; j < kFragmentsN; ++j)
      mma_fragment<Arithmetic>(accumulators + 4 * j, {upper.x, lower.x, upper.y, lower.y}, {b[j].x, b[j].y});
#pragma unroll
    for (int j = 0; j < kFragmentsN; ++j)
      mma_fragment<Arithmetic>(accumulators + 4 * j, {upper.z, lower.z, upper.w, lower.w}, {b[j].z, b[j].w});
  }
};

// For the whole block, and it ends with a barrier. A warp copies four chunks of eight lines at a time.
template <typename T>
__device__ __forceinline__ void load_weight(const GatherProblem& problem, NarrowBlock& block, int first_column) {
  const int chunks = problem.k / kPerVector<T>, line = block_warp() % 4 * 8 + warp_lane() / 4;
  const int column = first_column + column_of_line<T>(line);
  FATOPS_KEEP_LOOP
  for (int chunk = block_warp() / 4 * 4 + warp_lane() % 4; chunk < problem.volume * chunks;
       chunk += block_size() / kWarpSize) {
    const int offset = static_cast<unsigned>(chunk) / static_cast<unsigned>(chunks);
    const uint4* from = static_cast<const uint4*>(problem.b) + (int64_t{offset} * (problem.n - 1) + column) * chunks;
    ptx::copy_async_or_clear(block.weight(chunk, line), from + chunk, column < problem.n);
  }
  if (block_thread() == 0) {
    block.next_turn = block_size() / kWarpSize;
    block.reciprocal = ceil_div(1 << kReciprocalBits, chunks);
  }
  if (const AnyFloats& bias = problem.epilogue.bias; bias && block_thread() < kNarrowGatherN) {
    const int own = first_column + block_thread();
    block.bias[block_thread()] = own < problem.n ? bias.load<float>(own) : 0;
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

// `problem.b` is [volume, n, k], and `k` is whole chunks. The block has a multiple of four warps.
template <typename Arithmetic>
__global__ void __launch_bounds__(kMaxNarrowGatherWarps* kWarpSize, 1)
    narrow_gather_kernel(const GatherProblem problem, const int workers) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    using T = Element<Arithmetic>;
    auto& block = *dynamic_shared<NarrowBlock>();
    SlabTable& table = block.table(problem.volume, problem.k / kPerVector<T>);
    const unsigned tiles_n = ceil_div(problem.n, kNarrowGatherN);
    const auto first_column = static_cast<int>(blockIdx.x % tiles_n * kNarrowGatherN);
    // The blocks take the slabs in turn from the last, since rows with the most neighbours sort last.
    const int first_slab = ceil_div(problem.m, kSlabRows) - 1 - static_cast<int>(blockIdx.x / tiles_n);
    int slab = first_slab - block_warp() * workers;
#pragma unroll 1
    for (bool has_weight = false; slab >= 0 || !has_weight;) {
      const SlabRows<kSlabRows> rows(problem, slab * kSlabRows);
      SlabMma<Arithmetic> mma;
#pragma unroll 1
      for (int first_offset = 0; first_offset < problem.volume; first_offset += kOffsetsPerPass) {
        SlabNeighbors<kSlabRows> neighbors;
        neighbors.load(problem, rows, first_offset);
        if (!has_weight) {
          pdl_wait();
          pdl_launch_dependents();
          load_weight<T>(problem, block, first_column);
          has_weight = true;
        }
        if (first_offset == 0 && warp_lane() < kSlabRows) {
          table.rows[warp_lane()] = rows.own(problem);
          prefetch_residual<T>(problem, rows.own(problem), first_column, kNarrowGatherN);
        }
        const unsigned present = neighbors.present(problem, first_offset);
        if ((present >> warp_lane() & 1) != 0) {
          SlabOffset& own = table.offsets()[__popc(present & lanes_before())];
          neighbors.store<8>(&own.neighbors[0].x);
          own.first_chunk = (first_offset + warp_lane()) * (problem.k / kPerVector<T>);
        }
        __syncwarp();
        mma.add(problem, block, table, __popc(present));
        __syncwarp();
      }
      TensorEpilogue<SlabMma<Arithmetic>>(problem, table.rows, block.bias, first_column).run(mma.accumulators);
      __syncwarp();
      const int turn = warp_lane() == 0 ? atomicAdd(&block.next_turn, 1) : 0;
      slab = first_slab - __shfl_sync(kWholeWarp, turn, 0) * workers;
    }
  }
}

void launch_narrow_gather(const GatherProblem& problem, const GatherPlan& plan, Grid grid, const Call& call) {
  with_arithmetic(plan.math, [&](auto type) {
    launch(call, narrow_gather_kernel<typename decltype(type)::Type>, grid, problem, plan.schedule.workers);
  });
}

}  // namespace fatops::detail::convolution
