// From sm_90 a source costs one 16-byte atomic, where adding to each pixel that it hits would take twelve.
#include <optional>

#include "core/cuda/buckets.cuh"
#include "core/cuda/marker.cuh"
#include "core/cuda/packs.cuh"
#include "flow_projection/holes.cuh"
#include "flow_projection/problem.h"
#include "flow_projection/tuning.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::flow_projection>();

namespace projection {
namespace {

constexpr int kTilePixels = kTileSide * kTileSide;
constexpr int kRowsPerWarp = kTileSide / (kThreads / kWarpSize);

template <typename Real>
struct Sums {
  Real of[kSumsPerCell];

  __device__ __forceinline__ void add(const Sums& other, Real times) {
#pragma unroll
    for (int sum = 0; sum <= kSumWeight; ++sum) of[sum] += times * other.of[sum];
  }

  __device__ __forceinline__ Real mean(int sum) const { return is_hole(of[kSumWeight]) ? 0 : of[sum] / of[kSumWeight]; }
};

template <typename Real>
__device__ __forceinline__ Sums<Real> terms_of(const Source<Real>& source) {
  return {{-source.weight * source.flow_x, -source.weight * source.flow_y, source.weight, 0}};
}

// The sums over the hits on pixel (x, y), given `cell_at(rows up, columns left)`. A cell in the last column or row hits
// it twice.
template <typename Real, typename CellAt>
__device__ __forceinline__ Sums<Real> sum_cells(const FrameShape& shape, int x, int y, const CellAt& cell_at) {
  Sums<Real> total{};
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int up = corner / 2;
    const int left = corner % 2;
    total.add(cell_at(up, left),
              (left == 0 && x == shape.width - 1 ? 2 : 1) * (up == 0 && y == shape.height - 1 ? 2 : 1));
  }
  return total;
}

template <typename Real>
__device__ __forceinline__ Sums<Real> hits_on(const Sums<Real>* cells, const FrameShape& shape, int item, int x,
                                              int y) {
  const Sums<Real>* own = cells + (item * shape.area() + y * shape.width + x);
  return sum_cells<Real>(shape, x, y, [&](int up, int left) {
    Sums<Real> cell{};
    if (x >= left && y >= up) load_widened((own - (up * shape.width + left))->of, cell.of);
    return cell;
  });
}

// Adds each source to its cell, or with `entries` only says which cell that is.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    land_kernel(const Problem problem, const Pixels pixels, Sums<Real>* cells, const Buckets::Entries entries) {
  if (global_thread() >= pixels.count()) return;
  const FrameShape& shape = problem.shape;
  const auto index = static_cast<int>(global_thread());
  const auto [item, y, x] = pixels[index];
  const Source<Real> source(problem, item, y * shape.width + x);
  const Landing<Real> landing(shape, x, y, source.flow_x, source.flow_y);
  const int cell = item * shape.area() + landing.row * shape.width + landing.column;
  if (entries.keys != nullptr) return entries.put(index, landing.inside ? cell : shape.pixels());
  if (!landing.inside) return;
  const Sums<Real> terms = terms_of(source);
  if constexpr (FATOPS_ARCH >= kVectorAtomicsArch && std::is_same_v<Real, float>) {
    atomic_add(cells[cell].of, terms.of);
  } else {
#pragma unroll
    for (int sum = 0; sum <= kSumWeight; ++sum) atomic_add(&cells[cell].of[sum], terms.of[sum]);
  }
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    sum_in_order_kernel(const Problem problem, const Buckets::Contents sources, Sums<Real>* cells) {
  if (global_thread() >= problem.shape.pixels()) return;
  const auto cell = static_cast<int>(global_thread());
  const int item = cell / problem.shape.area();
  Sums<Real> total{};
#pragma unroll 1
  for (int position = sources.starts[cell]; position < sources.starts[cell + 1]; ++position) {
    total.add(terms_of(Source<Real>(problem, item, sources.items[position] - item * problem.shape.area())), 1);
  }
  store_narrowed(cells[cell].of, total.of);
}

template <typename Real>
__device__ __forceinline__ void store_mean(const Problem& problem, int item, int pixel, const Sums<Real>& sums) {
  problem.output.store(item, pixel, sums.mean(kSumX));
  problem.output.store(item, problem.shape.area() + pixel, sums.mean(kSumY));
}

// A small frame takes less time than the launches that zero, land and average. So here each block reads all the frame's
// sources, and keeps in shared memory those that land in its tile's cells.
template <typename Real>
__global__ void __launch_bounds__(kTilePixels)
    small_frame_kernel(const Problem problem, const Tiles tiles, const Divisor width) {
  constexpr int kSide = kTileSide + 1;  // With the cells above and to the left.
  constexpr int kCells = kSide * kSide;
  __shared__ Real cells[kSumWeight + 1][kCells];
  for (int cell = block_thread(); cell < kCells; cell += kTilePixels) {
    for (auto& sums : cells) sums[cell] = 0;
  }
  __syncthreads();
  const FrameShape& shape = problem.shape;
  const Tile tile = tiles[blockIdx.x];
#pragma unroll 1
  for (int pixel = block_thread(); pixel < shape.area(); pixel += kTilePixels) {
    const Source<Real> source(problem, tile.item, pixel);
    int y = pixel;
    const int x = width.split(y);
    const Landing<Real> landing(shape, x, y, source.flow_x, source.flow_y);
    const int row = landing.row - tile.top + 1, column = landing.column - tile.left + 1;
    if (!landing.inside || !within(row, kSide) || !within(column, kSide)) continue;
    const Sums<Real> terms = terms_of(source);
#pragma unroll
    for (int sum = 0; sum <= kSumWeight; ++sum) atomic_add(&cells[sum][row * kSide + column], terms.of[sum]);
  }
  __syncthreads();
  const int x = tile.left + warp_lane(), y = tile.top + block_warp();
  if (x >= shape.width || y >= shape.height) return;
  const Sums<Real> sums = sum_cells<Real>(shape, x, y, [&](int up, int left) {
    const int cell = (block_warp() + 1 - up) * kSide + warp_lane() + 1 - left;
    return Sums<Real>{{cells[kSumX][cell], cells[kSumY][cell], cells[kSumWeight][cell], 0}};
  });
  store_mean(problem, tile.item, y * shape.width + x, sums);
  if (problem.count) problem.count.store(tile.item, y * shape.width + x, sums.of[kSumWeight]);
}

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    average_kernel(const Problem problem, const Tiles tiles, const Sums<Real>* cells, TileMarks* marks) {
  __shared__ uint32_t row_stops[kTileSide];
  const FrameShape& shape = problem.shape;
  const Tile tile = tiles[blockIdx.x];
  const int first_row = block_thread() / kWarpSize * kRowsPerWarp;
  const int x = tile.left + warp_lane();
  Sums<Real> sums[kRowsPerWarp];
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row) {
    const int y = tile.top + first_row + row;
    sums[row] = hits_on(cells, shape, tile.item, lesser(x, shape.width - 1), lesser(y, shape.height - 1));
  }
#pragma unroll
  for (int row = 0; row < kRowsPerWarp; ++row) {
    const int y = tile.top + first_row + row;
    const bool exists = x < shape.width && y < shape.height;
    const Real count = sums[row].of[kSumWeight];
    if (exists) store_mean(problem, tile.item, y * shape.width + x, sums[row]);
    if (exists && problem.count) problem.count.store(tile.item, y * shape.width + x, count);
    const uint32_t holes = __ballot_sync(kWholeWarp, exists && is_hole(count));
    const uint32_t stops = __ballot_sync(kWholeWarp, exists && count != 0);
    if (marks != nullptr && warp_lane() == 0) {
      marks[blockIdx.x].holes[first_row + row] = holes;
      row_stops[first_row + row] = stops;
    }
  }
  if (marks == nullptr) return;
  __syncthreads();
  if (block_thread() >= kWarpSize) return;
  uint32_t column_stops = 0;
#pragma unroll
  for (int row = 0; row < kTileSide; ++row) column_stops |= (row_stops[row] >> warp_lane() & 1) << row;
  marks[blockIdx.x].stops[kAlongRow][warp_lane()] = row_stops[warp_lane()];
  marks[blockIdx.x].stops[kAlongColumn][warp_lane()] = column_stops;
}

// A warp for each side of each row and column.
__global__ void __launch_bounds__(kHoleThreads)
    link_kernel(const FrameShape shape, const Tiles tiles, TileMarks* marks) {
  const int64_t warp = global_thread() / kWarpSize;
  const auto side = static_cast<int>(warp % 2);
  const auto lines = static_cast<uint32_t>(shape.height + shape.width);
  const auto item = static_cast<int>(static_cast<uint32_t>(warp / 2) / lines);
  const auto line = static_cast<int>(static_cast<uint32_t>(warp / 2) % lines);
  if (item >= shape.batch) return;
  TileMarks* frame = marks + item * tiles.across() * tiles.down();
  if (line < shape.height) {
    link_line(frame + line / kTileSide * tiles.across(), tiles.across(), 1, kAlongRow, side, line % kTileSide);
  } else {
    const int column = line - shape.height;
    link_line(frame + column / kTileSide, tiles.down(), tiles.across(), kAlongColumn, side, column % kTileSide);
  }
}

// Neighbours are averaged again from the cells, since the output may have been rounded to 16 bits.
template <typename Real>
__global__ void __launch_bounds__(kHoleThreads)
    fill_kernel(const Problem problem, const Tiles tiles, const Sums<Real>* cells, const TileMarks* marks) {
  const Tile tile = tiles[blockIdx.x];
  const TileMarks& own = marks[blockIdx.x];
  const int column = warp_lane();
  const int x = tile.left + column;
#pragma unroll 1
  for (int row = block_thread() / kWarpSize; row < kTileSide; row += kHoleThreads / kWarpSize) {
    if ((own.holes[row] >> column & 1) == 0) continue;
    const int y = tile.top + row;
    Sums<Real> neighbors[4] = {};
#pragma unroll
    for (int side = kBefore; side <= kAfter; ++side) {
      const int other_x = own.nearest(kAlongRow, side, row, tile.left, column);
      const int other_y = own.nearest(kAlongColumn, side, column, tile.top, row);
      if (other_x >= 0) neighbors[side] = hits_on(cells, problem.shape, tile.item, other_x, y);
      if (other_y >= 0) neighbors[2 + side] = hits_on(cells, problem.shape, tile.item, x, other_y);
    }
    Sums<Real> total{};
#pragma unroll
    for (const Sums<Real>& neighbor : neighbors) {
      if (!is_hole(neighbor.of[kSumWeight])) total.add({{neighbor.mean(kSumX), neighbor.mean(kSumY), 1, 0}}, 1);
    }
    store_mean(problem, tile.item, y * problem.shape.width + x, total);
  }
}

template <typename Real>
__global__ void __launch_bounds__(kBackwardThreads) backward_kernel(const Problem problem, const Pixels pixels) {
  if (global_thread() >= pixels.count()) return;
  const auto [item, y, x] = pixels[static_cast<int>(global_thread())];
  differentiate<Real>(problem, item, x, y);
}

template <typename Real>
void project(const Problem& problem, Call& call) {
  const FrameShape& shape = problem.shape;
  const Tiles tiles(shape);
  const Kernel kernel = choose_kernel(problem, call.deterministic(), call.gpu(), call.refusals());
  if (kernel == Kernel::small_frames) {
    if (!call.start("small frames") || shape.pixels() == 0) return;
    return launch(call, small_frame_kernel<Real>, {tiles.count(), kTilePixels}, problem, tiles, Divisor(shape.width));
  }
  auto* cells = call.scratch<Sums<Real>>(shape.pixels());
  TileMarks* marks = problem.fill_holes ? call.scratch<TileMarks>(tiles.count()) : nullptr;
  std::optional<Buckets> sources;
  if (kernel == Kernel::sorted) sources.emplace(call, shape.pixels(), shape.pixels());
  if (!call.start(sources ? "sorted by cell" : "atomics") || shape.pixels() == 0) return;

  const Grid each_pixel = grid_for(shape.pixels(), kThreads);
  if (sources) {
    launch(call, land_kernel<Real>, each_pixel, problem, Pixels(shape), cells, sources->entries());
    launch(call, sum_in_order_kernel<Real>, each_pixel, problem, sources->run(call), cells);
  } else {
    fill_bytes(call, cells, 0, shape.pixels() * sizeof(*cells));
    launch(call, land_kernel<Real>, each_pixel, problem, Pixels(shape), cells, Buckets::Entries{});
  }
  launch(call, average_kernel<Real>, {tiles.count(), kThreads}, problem, tiles, cells, marks);
  if (!problem.fill_holes) return;
  const int64_t lines = int64_t{shape.batch} * (shape.height + shape.width);
  launch(call, link_kernel, grid_for(2 * lines * kWarpSize, kHoleThreads), shape, tiles, marks);
  launch(call, fill_kernel<Real>, {tiles.count(), kHoleThreads}, problem, tiles, cells, marks);
}

}  // namespace

void forward_cuda(const Problem& problem, Call& call) {
  with_accumulator_type(problem.dtype, [&](auto type) { project<typename decltype(type)::Type>(problem, call); });
}

void backward_cuda(const Problem& problem, Call& call) {
  if (!call.start("gather")) return;
  with_accumulator_type(problem.dtype, [&](auto type) {
    launch(call, backward_kernel<typename decltype(type)::Type>, grid_for(problem.shape.pixels(), kBackwardThreads),
           problem, Pixels(problem.shape));
  });
}

}  // namespace projection
}  // namespace fatops::detail
