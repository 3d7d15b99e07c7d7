// The kernel that walks a round's samples, and its launcher.
#include "deform_conv/cell_walk.cuh"
#include "deform_conv/columns.cuh"

namespace fatops::detail::deformable {

constexpr int kColumnThreads = 128;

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
