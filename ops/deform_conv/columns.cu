// A few lanes share a sample's channels, and take a run of samples in a row. They hold the four pixels round the
// current cell and the sums for them in registers, and add those to memory only when the cell changes. On a step to the
// next cell along a row, two of the four pixels stay.
#include "deform_conv/columns.cuh"

namespace fatops::detail::deformable {

constexpr int kColumnThreads = 128;
constexpr int kPieces = 2;  // Of channels, for each lane.

// Samples are numbered [pixel / kAdjacent][tap][offset group][pixel % kAdjacent]. Then neighbours read whole sectors
// both of the offsets, where pixels are adjacent, and of the columns, where the offset groups are.
constexpr int kAdjacent = 16;

struct Round {
  Sampler sampler;
  Divisor offset_groups;
  Divisor taps;
  Divisor out_area;
  Divisor out_width;
  Divisor cells;  // A cell is the square between four pixels, so a plane has (H + 1) (W + 1).
  int first_pixel;
  int pixels;
  int first_item;
  int samples;

  struct Found {
    bool exists;
    int row;  // Of the columns.
    OutputPixel at;
    Tap tap;
  };

  __device__ __forceinline__ Found find(int number) const {
    int rest = number / kAdjacent;
    const int offset_group = offset_groups.split(rest), tap = taps.split(rest);
    const int row = rest * kAdjacent + number % kAdjacent;
    int item = first_pixel + min(row, pixels - 1), y = out_area.split(item);
    const int x = out_width.split(y);
    return {row < pixels, row, {item, y, x}, {offset_group, tap}};
  }

  template <typename Real>
  __device__ __forceinline__ int cell_of(const Found& found, const Sample<Real>& sample) const {
    const Shape& shape = sampler.shape;
    const int plane = (found.at.item - first_item) * shape.offset_groups + found.tap.offset_group;
    return (plane * (shape.height + 1) + sample.top + 1) * (shape.width + 1) + sample.left + 1;
  }
};

constexpr int kSortThreads = 256;

// The counting sort leaves each cell's samples in any order, and each warp's worth of cells anywhere.
struct CountingSort {
  int32_t* counts;  // For each cell, and one more for all. They become the cells' starts.
  int2* ranks;      // For each sample, its cell and its place there.
  int32_t* sorted;
};

// A sample outside the image adds to no pixel, so any cell can take it. A few dozen go to each of some cells.
template <typename Real>
__global__ void __launch_bounds__(kSortThreads)
    cells_kernel(const FATOPS_GRID_CONSTANT Round round, const Buckets::Entries entries, const CountingSort sort) {
  pdl_launch_dependents();
  if (global_thread() >= round.samples) return;
  const auto number = static_cast<int>(global_thread());
  const Round::Found found = round.find(number);
  const Sample<Real> sample = round.sampler.locate<Real>(found.at, found.tap);
  int spread = number / 64;
  const int cell = sample.corners != 0 ? round.cell_of(found, sample) : round.cells.split(spread);
  if (sort.counts == nullptr) return entries.put(number, cell);
  sort.ranks[number] = make_int2(cell, atomicAdd(sort.counts + cell, 1));
}

// A thread takes four cells.
__global__ void __launch_bounds__(kSortThreads) starts_kernel(const CountingSort sort, const int quads) {
  pdl_launch_dependents();
  pdl_wait();
  int4* const own = reinterpret_cast<int4*>(sort.counts) + lesser<int64_t>(global_thread(), quads);
  const int4 counts = global_thread() < quads ? __ldcg(own) : int4{};
  const int total = counts.x + counts.y + counts.z + counts.w;
  int end = total;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, end, distance);
    end += warp_lane() >= distance ? before : 0;
  }
  const int taken = warp_lane() == kWarpSize - 1 ? atomicAdd(sort.counts + ptrdiff_t{4} * quads, end) : 0;
  const int start = __shfl_sync(kWholeWarp, taken, kWarpSize - 1) + end - total;
  if (global_thread() < quads)
    *own = make_int4(start, start + counts.x, start + counts.x + counts.y, start + total - counts.w);
}

__global__ void __launch_bounds__(kSortThreads) place_kernel(const CountingSort sort, const int samples) {
  pdl_launch_dependents();
  pdl_wait();
  if (global_thread() >= samples) return;
  const int2 rank = __ldcg(sort.ranks + global_thread());
  sort.sorted[__ldcg(sort.counts + rank.x) + rank.y] = static_cast<int>(global_thread());
}

struct Walk {
  const void* input;
  void* input_sums;
  void* columns;
  int pixel_width;  // These three count padded channels.
  int offset_group_width;
  Divisor group_width;
  int stretch;  // Channels that lie in a row in the columns too, or else make whole groups.
  int lanes;
  int run;
  Buckets::Contents sorted;  // Null if the samples go as they are numbered.
  // If each cell has an owner, a launch takes every other cell both ways, since those share no pixel.
  int parity;  // Or else -1.
  Divisor owners_across;
  Divisor owners_down;
  int planes;

  // From a tap's place in a column's first group to one of its channels.
  __device__ __forceinline__ int place_of(int channel, int taps) const {
    return channel + group_width.quotient(channel) * group_width.value() * (taps - 1);
  }

  // The positions in the order of the samples that the lanes numbered `team` take.
  __device__ __forceinline__ int2 range_of(const Round& round, int64_t team) const {
    if (parity < 0) {
      const auto first = static_cast<int>(lesser<int64_t>(team * run, round.samples));
      return make_int2(first, min(first + run, round.samples));
    }
    const Shape& shape = round.sampler.shape;
    auto plane = static_cast<int>(team);
    const int x = 2 * owners_across.split(plane) + parity % 2, y = 2 * owners_down.split(plane) + parity / 2;
    if (plane >= planes || y > shape.height || x > shape.width) return make_int2(0, 0);
    const int cell = (plane * (shape.height + 1) + y) * (shape.width + 1) + x;
    return make_int2(sorted.starts[cell], sorted.starts[cell + 1]);
  }
};

template <typename Real>
struct alignas(16) WalkEntry {
  static constexpr uint32_t kExists = 1 << kCorners;

  Real weights[kCorners];
  int cell;        // Negative for a sample outside the image.
  uint32_t flags;  // Its corners, `kExists`, and above those the first channel of its stretch, in pairs.
  int pixel;
  int column;  // Where that stretch starts in the columns.
};

// One lane's channels of the four pixels round a cell.
template <typename T>
class HeldCell {
  using Real = Accumulator<T>;

 public:
  static constexpr int kPiece = lesser(kPerVector<T>, 4);
  using Piece = Pack<T, kPiece>;

  __device__ __forceinline__ HeldCell(const Walk& walk, int width) : walk_(walk), width_(width) {}

  // `channel` is the first piece's place in a stretch. Adjacent lanes have adjacent pieces, so that each access covers
  // whole sectors. Nothing may be held.
  __device__ __forceinline__ void take_channels(int channel) {
    channel_ = channel;
    cell_ = kNone;
    corners_ = 0;
  }

  __device__ __forceinline__ int channel_of(int piece) const { return channel_ + piece * walk_.lanes * kPiece; }
  __device__ __forceinline__ bool has(int piece) const { return channel_of(piece) < walk_.stretch; }

  __device__ __forceinline__ void move_to(const WalkEntry<Real>& entry) {
    if (entry.cell == cell_) return;
    const bool is_next = entry.cell == cell_ + 1;
    flush(0);
    if (!is_next) flush(1);
    cell_ = entry.cell;
    corners_ = entry.flags;
    first_ =
        int64_t{entry.pixel} * walk_.pixel_width + static_cast<int>((entry.flags >> (kCorners + 1)) * 2 + channel_);
    Piece loaded[kCorners][kPieces] = {};
    const auto load = [&](int corner, int piece, const T* from) { loaded[corner][piece] = Piece::load_constant(from); };
    for_each_piece(1, static_cast<const T*>(walk_.input), load);
    if (!is_next) for_each_piece(0, static_cast<const T*>(walk_.input), load);
    const auto start = [&](int side) {
#pragma unroll
      for (int index = 0; index < 2 * kPieces; ++index) {
        const int corner = index / kPieces * 2 + side, piece = index % kPieces;
        widen_pack(loaded[corner][piece], values_[corner][piece]);
#pragma unroll
        for (Real& sum : sums_[corner][piece]) sum = 0;
      }
    };
    if (is_next) {
#pragma unroll
      for (int index = 0; index < 2 * kPieces * kPiece; ++index) {
        const int corner = index % 2 * 2, piece = index / 2 % kPieces, own = index / 2 / kPieces;
        values_[corner][piece][own] = values_[corner + 1][piece][own];
        sums_[corner][piece][own] = sums_[corner + 1][piece][own];
      }
    } else {
      start(0);
    }
    start(1);
  }

  // Takes a piece of a sample's gradient, and returns that piece of the sample.
  __device__ __forceinline__ Piece visit(const WalkEntry<Real>& entry, int piece, const Piece& gradient,
                                         Real (&dots)[kCorners]) {
    Real grads[kPiece], sample[kPiece] = {};
    widen_pack(gradient, grads);
#pragma unroll
    for (int index = 0; index < kCorners * kPiece; ++index) {
      const int corner = index % kCorners, own = index / kCorners;
      dots[corner] += grads[own] * values_[corner][piece][own];
      sums_[corner][piece][own] += entry.weights[corner] * grads[own];
      sample[own] += entry.weights[corner] * values_[corner][piece][own];
    }
    return narrow_pack<T>(sample);
  }

  // Adds the sums of the left (0) or the right (1) pixels to memory.
  __device__ __forceinline__ void flush(int side) const {
    if (walk_.input_sums == nullptr) return;
    for_each_piece(side, static_cast<Real*>(walk_.input_sums),
                   [&](int corner, int piece, Real* to) { atomic_add(to, sums_[corner][piece]); });
  }

  static constexpr int kOutside = -2;

 private:
  static constexpr int kNone = -4;

  template <typename Element, typename Body>
  __device__ __forceinline__ void for_each_piece(int side, Element* rows, const Body& body) const {
#pragma unroll
    for (int below = 0; below < 2; ++below) {
      const int corner = 2 * below + side;
      Element* const pixel = row_at(rows + first_, below * width_ + side, walk_.pixel_width * int{sizeof(Element)});
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if ((corners_ >> corner & 1) != 0 && has(piece)) body(corner, piece, pixel + piece * walk_.lanes * kPiece);
      }
    }
  }

  const Walk& walk_;
  int width_;
  int channel_ = 0;
  int cell_ = kNone;
  uint32_t corners_ = 0;
  int64_t first_ = 0;
  Real values_[kCorners][kPieces][kPiece] = {};
  Real sums_[kCorners][kPieces][kPiece] = {};
};

// Adds each of `dots`, summed over the aligned group of `lanes` lanes, to `totals`.
template <typename Real>
__device__ __forceinline__ void add_over_lanes(const Real (&dots)[kCorners], int lanes, int lane,
                                               Real (&totals)[kCorners]) {
  const bool is_odd = warp_lane() % 2 != 0, is_second = warp_lane() / 2 % 2 != 0;
  Real two[2];
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const Real given = is_odd ? dots[2 * index] : dots[2 * index + 1];
    two[index] = (is_odd ? dots[2 * index + 1] : dots[2 * index]) + __shfl_xor_sync(kWholeWarp, given, 1);
  }
  if (lanes == 2) {
    totals[lane] += two[0];
    totals[2 + lane] += two[1];
    return;
  }
  Real one = (is_second ? two[1] : two[0]) + __shfl_xor_sync(kWholeWarp, is_second ? two[0] : two[1], 2);
#pragma unroll
  for (int distance = 4; distance < kWarpSize; distance *= 2) {
    const Real other = __shfl_xor_sync(kWholeWarp, one, distance);
    one = distance < lanes ? one + other : one;
  }
  if (lane < kCorners) totals[lane] += one;
}

template <typename T>
__global__ void __launch_bounds__(kColumnThreads, sizeof(T) < 8 ? 4 : 2)
    columns_kernel(const FATOPS_GRID_CONSTANT Round round, const FATOPS_GRID_CONSTANT Walk walk) {
  using Real = Accumulator<T>;
  using Cell = HeldCell<T>;
  using Piece = typename Cell::Piece;
  using Entry = WalkEntry<Real>;
  struct alignas(16) Record {
    Entry entry;
    Real dots[kCorners];
  };
  __shared__ Record all_records[kColumnThreads];
  const Sampler& sampler = round.sampler;
  const Shape& shape = sampler.shape;
  const int lane = block_thread() & (walk.lanes - 1), part_width = walk.lanes * kPieces * Cell::kPiece;
  Record* const records = all_records + block_thread() - lane;
  pdl_wait();
  const int2 range = walk.range_of(round, global_thread() >> (__ffs(walk.lanes) - 1));
  // If the lanes have all the channels at once, a cell can be held from one batch to the next.
  const bool has_parts = part_width < walk.offset_group_width || walk.stretch < walk.offset_group_width;
  Cell cell(walk, shape.width);
  cell.take_channels(lane * Cell::kPiece);

  // In each batch, each lane locates one sample.
  FATOPS_KEEP_LOOP
  for (int first = range.x; __any_sync(kWholeWarp, first < range.y) != 0; first += walk.lanes) {
    const bool is_wanted = first + lane < range.y;
    const int number = !is_wanted ? 0 : walk.sorted.items != nullptr ? walk.sorted.items[first + lane] : first + lane;
    Sample<Real> sample;
    {
      const Round::Found found = round.find(number);
      const bool exists = is_wanted && found.exists;
      if (exists) sample = sampler.locate<Real>(found.at, found.tap);
      const int channel = found.tap.offset_group * walk.offset_group_width;
      records[lane] = {{{sample.weight(0), sample.weight(1), sample.weight(2), sample.weight(3)},
                        sample.corners != 0 ? round.cell_of(found, sample) : Cell::kOutside,
                        static_cast<uint32_t>(channel) << kCorners | (exists ? Entry::kExists : 0) | sample.corners,
                        sample.pixel(shape, found.at.item),
                        (exists ? found.row : 0) * walk.pixel_width * shape.taps +
                            found.tap.tap * walk.group_width.value() + walk.place_of(channel, shape.taps)},
                       {}};
    }
    int count = max(min(range.y - first, walk.lanes), 0);
    for (int distance = walk.lanes; distance < kWarpSize; distance *= 2)
      count = max(count, __shfl_xor_sync(kWholeWarp, count, distance));
    __syncwarp();

    FATOPS_KEEP_LOOP
    for (int part = 0, left = walk.offset_group_width; left > 0;) {
      if (has_parts) cell.take_channels(part + lane * Cell::kPiece);
      T* columns[kPieces];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        columns[piece] = static_cast<T*>(walk.columns) + walk.place_of(cell.channel_of(piece), shape.taps);
      const auto for_each_piece = [&](int column, const auto& body) {
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          T* const own = row_at(columns[piece], column, sizeof(T));
          if (cell.has(piece)) body(piece, own);
        }
      };
      const auto column_at = [&](int index) { return records[min(index, count - 1)].entry.column; };
      const auto prefetch = [](int, const T* from) { ptx::prefetch_to_l2(from); };
      Piece next[kPieces] = {};
      const auto load = [&](int piece, const T* from) { next[piece] = Piece::load(from); };
      for_each_piece(column_at(0), load);
      FATOPS_KEEP_LOOP
      for (int index = 1; index < min(tuning::kPrefetchDistance, count); ++index)
        for_each_piece(column_at(index), prefetch);

      FATOPS_KEEP_LOOP
      for (int index = 0; index < count; ++index) {
        const Entry entry = records[index].entry;
        Piece pieces[kPieces] = {next[0], next[1]};
        for_each_piece(column_at(index + 1), load);
        if (index + tuning::kPrefetchDistance < count)
          for_each_piece(records[index + tuning::kPrefetchDistance].entry.column, prefetch);
        cell.move_to(entry);
        Real dots[kCorners] = {};
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) pieces[piece] = cell.visit(entry, piece, pieces[piece], dots);
        const bool stores = sampler.grad.weight && (entry.flags & Entry::kExists) != 0;
        for_each_piece(entry.column, [&](int piece, T* to) {
          if (stores) pieces[piece].store(to);
        });
        add_over_lanes(dots, walk.lanes, lane, records[index].dots);
      }
      if (!has_parts) break;
      cell.flush(0);
      cell.flush(1);
      part += part_width;
      if (part < walk.stretch) continue;
      part = 0;
      left -= walk.stretch;
      __syncwarp();
      Entry& own = records[lane].entry;
      const auto channel = static_cast<int>(own.flags >> (kCorners + 1)) * 2;
      own.column += walk.place_of(channel + walk.stretch, shape.taps) - walk.place_of(channel, shape.taps);
      own.flags += walk.stretch << kCorners;
      __syncwarp();
    }

    __syncwarp();
    if (const Round::Found found = round.find(number); is_wanted && found.exists && sampler.wants_sample_gradients())
      sampler.store_gradients(sampler.index_of(found.at, found.tap), sample, records[lane].dots);
    __syncwarp();
  }
  if (has_parts) return;
  cell.flush(0);
  cell.flush(1);
}

ColumnPass::ColumnPass(const Problem& problem, const BackwardPlan& plan, const PixelRows& input, void* input_sums,
                       Call& call)
    : problem_(problem),
      plan_(plan),
      input_(input),
      input_sums_(input_sums),
      columns_(call.scratch_bytes(int64_t{plan.round} * input.width * problem.shape.taps, size_of(problem.dtype))),
      samples_(round_up(plan.round, kAdjacent) * problem.shape.offset_groups * problem.shape.taps) {
  const Shape& shape = problem.shape;
  planes_ = greater(lesser(ceil_div(plan.round - 1, shape.out_area()) + 1, shape.batch), 1) * shape.offset_groups;
  const int cells = planes_ * (shape.height + 1) * (shape.width + 1);
  if (plan.order == Order::by_cell) buckets_.emplace(call, samples_, cells);
  if (plan.order != Order::sorted) return;
  counts_ = call.scratch<int32_t>(round_up(cells, 4) + 1);
  ranks_ = call.scratch<int2>(samples_);
  sorted_ = call.scratch<int32_t>(samples_);
}

void ColumnPass::run(int first, int count, const Call& call) const {
  const Shape& shape = problem_.shape;
  const Round round{Sampler(problem_),
                    Divisor(shape.offset_groups),
                    Divisor(shape.taps),
                    Divisor(shape.out_area()),
                    Divisor(shape.out_width),
                    Divisor(int64_t{planes_} * (shape.height + 1) * (shape.width + 1)),
                    first,
                    count,
                    first / shape.out_area(),
                    samples_};
  const int group_width = input_.width / shape.groups, offset_group_width = input_.width / shape.offset_groups;
  const bool nests = group_width % offset_group_width == 0 || offset_group_width % group_width == 0;
  Walk walk{input_.rows,
            input_sums_,
            columns_,
            input_.width,
            offset_group_width,
            Divisor(group_width),
            nests ? offset_group_width : input_.padding.padded_count(shape.segment),
            plan_.lanes,
            plan_.run,
            {},
            -1,
            Divisor(shape.width / 2 + 1),
            Divisor(shape.height / 2 + 1),
            planes_};
  with_float_type(problem_.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    const Grid each_sample = grid_for(samples_, kSortThreads);
    if (buckets_) {
      launch(call, cells_kernel<Accumulator<T>>, each_sample, round, buckets_->entries(), {});
      walk.sorted = buckets_->run(call);
    } else if (counts_ != nullptr) {
      const CountingSort sort{counts_, ranks_, sorted_};
      const int quads = ceil_div(round.cells.value(), 4);
      fill_bytes(call, counts_, 0, (int64_t{4} * quads + 1) * int64_t{sizeof(int32_t)});
      launch(call, cells_kernel<Accumulator<T>>, each_sample, round, {}, sort);
      launch(call, starts_kernel, grid_for(quads, kSortThreads).with_pdl(), sort, quads);
      launch(call, place_kernel, each_sample.with_pdl(), sort, samples_);
      walk.sorted.items = sorted_;
    }
    const auto launch_teams = [&](int64_t teams) {
      launch(call, columns_kernel<T>, grid_for(teams * plan_.lanes, kColumnThreads).with_pdl(counts_ != nullptr), round,
             walk);
    };
    if (plan_.order != Order::by_cell) return launch_teams(ceil_div(samples_, plan_.run));
    for (walk.parity = 0; walk.parity < 4; ++walk.parity)
      launch_teams(int64_t{planes_} * walk.owners_down.value() * walk.owners_across.value());
  });
}

}  // namespace fatops::detail::deformable
