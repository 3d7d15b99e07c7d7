// The implicit matrix product on the tensor cores of sm_80 and later.
//
// Its depth is the 16-byte chunks of all the offsets that some row of the tile has, end to end. So a stage holds two
// offsets of 32 channels, eight of 3, or two thirds of one of 96, and no width is padded by more than a chunk.
#include "sparse_conv/packing.cuh"
#include "sparse_conv/tensor_kernels.cuh"
#include "sparse_conv/tile_parts.cuh"

namespace fatops::detail::convolution {
namespace {

constexpr int kRows = 128;
constexpr int kSlabRows = 16;  // A warp loads the neighbours of one slab.

__host__ __device__ constexpr int blocks_per_sm(int columns) { return columns == 32 ? 3 : columns <= 128 ? 2 : 1; }

}  // namespace

// The row at this lane's place in its warp's slab of a tile.
__device__ __forceinline__ int place_in_tile() { return block_warp() * kSlabRows + warp_lane() % kSlabRows; }

// For the whole warp, each of whose lanes brings its `row` and takes an offset. Returns the offsets that the slab has.
__device__ __forceinline__ unsigned load_slab(const GatherProblem& problem, int row, int offset,
                                              int (&found)[kSlabRows]) {
  const int32_t* column = problem.neighbors + (problem.mirrored ? problem.volume - 1 - offset : offset);
#pragma unroll
  for (int index = 0; index < kSlabRows; ++index) {
    const int source = __shfl_sync(kWholeWarp, row, index);
    found[index] = offset < problem.volume && source >= 0
                       ? __ldg(row_at(column, source, problem.volume * int{sizeof(int32_t)}))
                       : -1;
  }
  bool any = false;
#pragma unroll
  for (const int neighbor : found) any = any || within(neighbor, problem.source_rows);
  return __ballot_sync(kWholeWarp, any);
}

// What a block knows of its rows under up to 32 offsets. Lives in shared memory.
template <int Columns>
struct alignas(16) TileTable {
  int rows[kRows];
  float bias[Columns];
  unsigned present[kRows / kSlabRows];  // The offsets that some row of each slab has.
  PartFinder finder;

  // The neighbours follow the table, an offset at a time.
  static constexpr int kPitch = kRows + 4;
  static int bytes(int volume) {
    return static_cast<int>(sizeof(TileTable) + sizeof(int) * lesser(volume, kWarpSize) * kPitch);
  }
  __device__ __forceinline__ int4* neighbors(int offset) {
    return reinterpret_cast<int4*>(this + 1) + offset * (kPitch / 4);
  }

  // For the whole block. `row` is that of the lane's place in its warp's slab.
  __device__ __forceinline__ void load(const GatherProblem& problem, int row, int first_offset) {
    const int offset = first_offset + warp_lane();
    int found[kSlabRows];
    const unsigned offsets = load_slab(problem, row, offset, found);
    if (first_offset > 0) __syncthreads();
    if (warp_lane() == 0) present[block_warp()] = offsets;
#pragma unroll
    for (int index = 0; index < kSlabRows && offset < problem.volume; index += 4) {
      neighbors(warp_lane())[(block_warp() * kSlabRows + index) / 4] =
          make_int4(found[index], found[index + 1], found[index + 2], found[index + 3]);
    }
    __syncthreads();
  }

  template <int Rows>
  __device__ __forceinline__ unsigned offsets_of(int row) const {
    unsigned offsets = 0;
#pragma unroll
    for (int slab = 0; slab < Rows / kSlabRows; ++slab) offsets |= present[row / Rows * (Rows / kSlabRows) + slab];
    return offsets;
  }
};

// The column that a line of the right operand holds. In this order a lane's sums are whole 16-byte runs of the result.
template <typename T>
__device__ __forceinline__ int column_of_line(int line) {
  constexpr int kRun = kPerVector<T>;
  return line / (4 * kRun) * (4 * kRun) + line % 8 / 2 * kRun + line % (4 * kRun) / 8 * 2 + line % 2;
}

// One thread's share of the copies: the same chunk of four rows and of every 32nd column.
template <typename Product, int Columns>
class Filler {
  using T = typename Product::T;

 public:
  __device__ Filler(const GatherProblem& problem, TileTable<Columns>& table, int first_column, int first_offset,
                    const TilePart& part)
      : problem_(problem),
        table_(table),
        row_chunks_(problem.depth / kPerVector<T>),
        column_(first_column + column_of_line<T>(line())),
        weights_(static_cast<const uint4*>(problem.weight) +
                 (int64_t{first_offset} * problem.columns + column_) * row_chunks_),
        own_offsets_(table.template offsets_of<Product::kRowsTogether>(Product::first_row())),
        offsets_(part.share_of(table.template offsets_of<kRows>(0))),
        chunk_(block_thread() % kLineChunks) {}

  __device__ int steps() const { return ceil_div(__popc(offsets_) * row_chunks_, kLineChunks); }

  __device__ __forceinline__ bool operator()(char* stage) {
    FATOPS_KEEP_LOOP
    for (; chunk_ >= row_chunks_; chunk_ -= row_chunks_) offsets_ &= offsets_ - 1;
    const bool exists = offsets_ != 0;
    const int offset = exists ? __ffs(static_cast<int>(offsets_)) - 1 : 0;
    const int4 four = table_.neighbors(offset)[line()];
    const int neighbors[] = {four.x, four.y, four.z, four.w};
    const uint4* source = static_cast<const uint4*>(problem_.source) + chunk_;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const bool present = exists && within(neighbors[index], problem_.source_rows);
      copy(stage, 4 * line() + index, row_at(source, neighbors[index], 16 * row_chunks_), present);
    }
    const uint4* weights = row_at(weights_ + chunk_, offset * problem_.columns, 16 * row_chunks_);
#pragma unroll
    for (int column = 0; column < Columns; column += kLinesAtOnce) {
      copy(stage, kRows + column + line(), row_at(weights, column, 16 * row_chunks_),
           exists && column_ + column < problem_.columns);
    }
    chunk_ += kLineChunks;
    return __any_sync(kWholeWarp, exists && (own_offsets_ >> offset & 1) != 0) != 0;
  }

 private:
  static __device__ __forceinline__ int line() { return static_cast<int>(threadIdx.x / kLineChunks); }

  static __device__ __forceinline__ void copy(char* stage, int line, const uint4* from, bool present) {
    ptx::copy_async_or_clear(stage + Product::chunk_at(line, static_cast<int>(threadIdx.x % kLineChunks)), from,
                             present);
  }

  const GatherProblem& problem_;
  TileTable<Columns>& table_;
  int row_chunks_;
  int column_;
  const uint4* weights_;
  unsigned own_offsets_;
  unsigned offsets_;  // Those that remain, from the one that `chunk_` counts in.
  int chunk_;
};

template <typename T>
__device__ __noinline__ void store_ragged(T* to, Pack<T, kPerVector<T>> run, int count) {
  T elements[kPerVector<T>];
  memcpy(elements, &run, sizeof(run));
#pragma unroll
  for (int index = 0; index < kPerVector<T>; ++index) {
    if (index < count) to[index] = elements[index];
  }
}

template <typename Product, int Columns>
__device__ __forceinline__ void write_tile(const GatherProblem& problem, const Product& product,
                                           const TileTable<Columns>& table, int first_column) {
  using T = typename Product::T;
  constexpr int kRun = kPerVector<T>;
#pragma unroll
  for (int block = 0; block < Product::kAcross; block += kRun / 2) {
    const int column = Product::first_column() + 8 * block + warp_lane() % 4 * kRun;
    const int inside = problem.columns - first_column - column;
    float bias[kRun];
    widen_pack(Pack<float, kRun>::load(table.bias + column), bias);
#pragma unroll
    for (int eight = 0; eight < 2 * Product::kDown; ++eight) {
      const int row = table.rows[Product::first_row() + 8 * eight + warp_lane() / 4];
      float values[kRun];
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        values[index] = problem.activate(
            bias[index] +
            product.sums[(eight / 2 * Product::kAcross + block + index / 2) * 4 + eight % 2 * 2 + index % 2]);
      }
      if (row < 0 || inside <= 0) continue;
      T* to = row_at(static_cast<T*>(problem.result) + first_column + column, row, problem.columns * int{sizeof(T)});
      problem.columns % kRun == 0 ? store_narrowed(to, values) : store_ragged(to, narrow_pack<T>(values), inside);
    }
  }
}

// Here `problem.weight` is [K, columns, depth], and the depth is whole chunks.
template <typename Arithmetic, int Columns>
__global__ void __launch_bounds__(kTensorThreads, blocks_per_sm(Columns))
    tensor_gather_kernel(const GatherProblem problem, const Ring ring, const TileParts parts) {
  if constexpr (kInThisImage<Columns>) {
    using Product = TensorCoreProduct<Arithmetic, kRows, Columns, false>;
    auto& table = ring.other<TileTable<Columns>>();
    const unsigned across = ceil_div(problem.columns, Columns);
    const auto first_column = static_cast<int>(blockIdx.x % across * Columns);
    // Later parts come first, and then the tiles from the last, since rows with the most neighbours sort last. That
    // keeps long blocks out of the grid's tail.
    const auto item = static_cast<int>(blockIdx.x / across);
    const bool is_spare = item < parts.spare;
    TilePart part{parts.tiles - 1 - (item - parts.spare)};
    const auto find_part = [&] {
      pdl_wait();
      pdl_launch_dependents();
      if (parts.spare > 0) part = table.finder.find(parts, is_spare ? item : -1, part.tile);
    };
    if (is_spare) find_part();
    if (part.tile < 0) return;
    const int row = problem.row_at(int64_t{part.tile} * kRows + place_in_tile());
    if (block_thread() < Columns) {
      const bool has_bias = problem.bias && first_column + block_thread() < problem.columns;
      table.bias[block_thread()] = has_bias ? problem.bias.load<float>(first_column + block_thread()) : 0;
    }
    if (warp_lane() < kSlabRows) table.rows[place_in_tile()] = row;

    Product product;
#pragma unroll 1
    for (int first_offset = 0; first_offset < problem.volume; first_offset += kWarpSize) {
      table.load(problem, row, first_offset);
      if (first_offset == 0 && !is_spare) find_part();
      // Read again where it is needed, the part takes no registers from the products.
      Filler<Product, Columns> filler(problem, table, first_column, first_offset,
                                      parts.spare > 0 ? table.finder.found() : TilePart{0});
      ring.run(product, filler.steps(), filler);
    }
    if (parts.spare > 0 && table.finder.found().count > 1 &&
        !merge_parts(parts, table.finder.found(), blockIdx.x % across, across, product.sums))
      return;
    write_tile(problem, product, table, first_column);
  }
}

namespace {

// All that comes before the products, in one launch: a block for each tile that may be cut, and then the packing. It
// does not release the next kernel early: the first multiprocessors to come free would each take two of the longest
// tiles.
struct Preparation {
  Packing source;
  Packing weight;
  unsigned across = 0;
  unsigned tile_blocks = 0;
  unsigned source_blocks = 0;
};

template <typename T>
__global__ void __launch_bounds__(kTensorThreads)
    prepare_kernel(const GatherProblem problem, const TileParts parts, const Preparation work) {
  if constexpr (FATOPS_ARCH >= kTensorArch) {
    __shared__ unsigned present[kTensorWarps];
    if (const unsigned tile = blockIdx.x; tile < work.tile_blocks) {
      int found[kSlabRows];
      const unsigned offsets =
          load_slab(problem, problem.row_at(int64_t{tile} * kRows + place_in_tile()), warp_lane(), found);
      if (warp_lane() == 0) present[block_warp()] = offsets;
      __syncthreads();
      unsigned all = 0;
      for (const unsigned of_slab : present) all |= of_slab;
      if (block_thread() == 0) parts.offset_counts[tile] = static_cast<uint8_t>(__popc(all));
      for (unsigned index = threadIdx.x; index < work.across; index += kTensorThreads)
        parts.arrivals[tile * work.across + index] = 0;
    } else if (const unsigned block = blockIdx.x - work.tile_blocks; block < work.source_blocks) {
      work.source.copy<T>(block * kTensorWarps + block_warp());
    } else {
      work.weight.copy<T>((block - work.source_blocks) * kTensorWarps + block_warp());
    }
    pdl_wait();
  }
}

template <typename T>
void prepare(const GatherProblem& problem, const TileParts& parts, Preparation work, PdlChain& chain,
             const Call& call) {
  work.tile_blocks = parts.spare > 0 ? round_up(parts.tiles, 4) : 0;
  work.source_blocks = ceil_div(work.source.warps<T>(), kTensorWarps);
  const int64_t blocks = ceil_div(work.weight.warps<T>(), kTensorWarps) + work.tile_blocks + work.source_blocks;
  launch(call, prepare_kernel<T>, chain.next({blocks, kTensorThreads}), problem, parts, work);
}

template <typename Arithmetic, int Columns>
void launch_tiles(const GatherProblem& problem, const TileParts& parts, PdlChain& chain, const Call& call) {
  const int table_bytes = TileTable<Columns>::bytes(problem.volume);
  const int64_t blocks = int64_t{parts.tiles + parts.spare} * ceil_div(problem.columns, Columns);
  // A third narrow block hides more than a third stage does, unless one tile's latency sets the time.
  const bool prefers_blocks =
      Columns == 32 && (std::is_same_v<Arithmetic, SplitTf32> || blocks > int64_t{8} * call.gpu().multiprocessors);
  const Ring ring((kRows + Columns) * kLineBytes, table_bytes, blocks_per_sm(Columns), call.gpu(),
                  prefers_blocks ? 2 : 3);
  launch(call, tensor_gather_kernel<Arithmetic, Columns>,
         chain.next({blocks, kTensorThreads, ring.shared_bytes(table_bytes)}), problem, ring, parts);
}

// Reserves workspace. A part must be long enough to pay for its sums' trip through memory.
template <typename Arithmetic>
TileParts plan_parts(const GatherProblem& problem, int columns, Call& call) {
  // Measured on an H100. The slower the arithmetic, the more an even load is worth.
  constexpr bool kIsSlow = std::is_same_v<Arithmetic, SplitTf32>;
  constexpr int kFewestSteps = kIsSlow ? 8 : 24;
  constexpr double kMostWaves = kIsSlow ? 4 : 1.5;
  constexpr double kSpareWaves = kIsSlow ? 2 : sizeof(Element<Arithmetic>) == 4 ? 1 : 0.7;
  TileParts parts{ceil_div(problem.rows, kRows)};
  const int across = ceil_div(problem.columns, columns);
  const int resident = call.gpu().multiprocessors * blocks_per_sm(columns) / across;
  parts.fewest_offsets = ceil_div(kFewestSteps * kLineChunks, problem.depth / kPerVector<Element<Arithmetic>>);
  if (problem.volume > kWarpSize || problem.volume < 2 * parts.fewest_offsets ||
      parts.tiles > lesser<double>(kMostWaves * resident, TileParts::kMostTiles))
    return parts;
  parts.spare =
      lesser(static_cast<int>(kSpareWaves * resident), ceil_div(parts.tiles * problem.volume, parts.fewest_offsets));
  parts.offset_counts = call.scratch<uint8_t>(round_up(parts.tiles, 4));
  parts.arrivals = call.scratch<unsigned>(int64_t{round_up(parts.tiles, 4)} * across);
  parts.sums =
      call.scratch<float4>(int64_t{parts.spare + lesser(parts.spare, parts.tiles)} * across * kRows * columns / 4);
  return parts;
}

// The widest tile reads the least, unless it is mostly empty or leaves multiprocessors idle, as coarse levels can.
int tile_columns(const GatherProblem& problem, int widest, const Gpu& gpu) {
  int columns = widest;
  const auto is_wasteful = [&] {
    const int64_t blocks = int64_t{ceil_div(problem.rows, kRows)} * ceil_div(problem.columns, columns);
    return 4 * round_up(problem.columns, columns / 2) <= 3 * round_up(problem.columns, columns) ||
           (columns > 64 && 2 * blocks <= gpu.multiprocessors);
  };
  while (columns > 32 && is_wasteful()) columns /= 2;
  return columns;
}

}  // namespace

TensorGather plan_tensor_gather(const Problem& problem, Call& call) {
  TensorGather plan;
  if (problem.gather.result == nullptr || problem.gather.depth == 0) return plan;
  with_arithmetic(problem.dtype, call, [&](auto type) {
    using Arithmetic = typename decltype(type)::Type;
    using T = Element<Arithmetic>;
    GatherProblem gather = problem.gather;
    const Packing source(dense_view(gather.source, problem.dtype, {}, {1, gather.source_rows, gather.depth}),
                         problem.dtype, call);
    const Packing weight(swap_axes(problem.gather_weight, 1, 2), problem.dtype, call);
    gather.source = source.result();
    gather.weight = weight.result();
    gather.depth = round_up(gather.depth, kPerVector<T>);
    const bool warpgroups = kSuitsWarpgroups<Arithmetic, false> && has_warpgroups(call.gpu());
    const int columns = tile_columns(gather, warpgroups ? 256 : 128, call.gpu());
    plan.variant = warpgroups                              ? "implicit GEMM, wgmma"
                   : std::is_same_v<Arithmetic, SplitTf32> ? "implicit GEMM, split TF32"
                                                           : "implicit GEMM, mma";
    const TileParts parts = plan_parts<Arithmetic>(gather, columns, call);
    const Preparation preparation{source, weight, static_cast<unsigned>(ceil_div(gather.columns, columns))};
    plan.run = [=, &call](PdlChain& chain) {
      prepare<T>(gather, parts, preparation, chain, call);
      if (columns == 32) return launch_tiles<Arithmetic, 32>(gather, parts, chain, call);
      if (columns == 64) return launch_tiles<Arithmetic, 64>(gather, parts, chain, call);
      if (columns == 128) return launch_tiles<Arithmetic, 128>(gather, parts, chain, call);
      if constexpr (kSuitsWarpgroups<Arithmetic, false>) launch_tiles<Arithmetic, 256>(gather, parts, chain, call);
    };
  });
  return plan;
}

}  // namespace fatops::detail::convolution
