// The warps of the gather that load. Each has a slab of the tile's rows, and a quarter of B's lines.
#pragma once

#include "sparse_conv/gather_pipeline.cuh"
#include "sparse_conv/gather_rows.cuh"
#include "sparse_conv/tensor_epilogue.cuh"

namespace fatops::detail::convolution {

// Walks K, which is the chunks of some offsets end to end. Each lane of eight has its own chunk of a step.
class ChunkCursor {
 public:
  __device__ ChunkCursor(unsigned offsets, int chunks_per_offset)
      : offsets_(offsets), chunks_per_offset_(chunks_per_offset), chunk_(warp_lane() % kLineChunks - kLineChunks) {}

  // Before the first `advance`.
  __device__ __forceinline__ int steps() const { return ceil_div(__popc(offsets_) * chunks_per_offset_, kLineChunks); }

  __device__ __forceinline__ void advance() {
    chunk_ += kLineChunks;
    FATOPS_KEEP_LOOP
    for (; chunk_ >= chunks_per_offset_; chunk_ -= chunks_per_offset_) offsets_ &= offsets_ - 1;
  }

  __device__ __forceinline__ int chunk() const { return chunk_; }
  // This lane's offset, as a bit and as a number. Both are 0 past the end.
  __device__ __forceinline__ unsigned bit() const { return offsets_ & -offsets_; }
  __device__ __forceinline__ int offset() const { return __popc(bit() - 1) % kOffsetsPerPass; }

  // For the whole warp: whether the step has any of `offsets`.
  __device__ __forceinline__ bool meets(unsigned offsets) const {
    return __any_sync(kWholeWarp, (offsets & bit()) != 0) != 0;
  }

 private:
  unsigned offsets_;  // Those that remain, from the one that `chunk_` counts in.
  int chunks_per_offset_;
  int chunk_;
};

// `RowsTogether` multiply a stage, or skip it, as one.
template <typename T, int N, int RowsTogether>
class GatherProducer {
  using Layout = StageLayout<T, kGatherTileM, N, Major::k>;
  static constexpr int kRows = kProducerRows;
  static constexpr int kWarpLines = kWarpSize / kLineChunks;  // That one instruction copies.
  static constexpr int kBlockLines = kWarpLines * kProducerWarps;
  static constexpr int kRowsPerLane = kRows / kWarpLines;

 public:
  __device__ GatherProducer(const GatherProblem& problem, GatherPipeline<N>& pipeline, int stages, int first_column)
      : problem_(problem), pipeline_(pipeline), stages_(stages), first_column_(first_column) {}

  // Each load is started a tile before its result is needed: while a tile's stages are filled, the next one's
  // neighbours are on their way, as are the rows of the one after it and the ticket for a third.
  __device__ __forceinline__ void run(const TileSchedule& schedule, bool releases_early) {
    const auto& scheduler = pipeline_.scheduler;
    int tile = scheduler.tile_of(schedule.plan, 0), next = scheduler.tile_of(schedule.plan, 1);
    SlabRows<kRows> rows = rows_of(tile), next_rows = rows_of(next);
    load_bias();
    SlabNeighbors<kRows> neighbors;
    neighbors.load(problem_, rows, 0);
    unsigned ticket = 0;
    RingPosition note_at;
#pragma unroll 1
    for (int turn = 0, first_offset = 0; tile >= 0; note_at.advance(kTilesInFlight)) {
      TileNote& note = pipeline_.notes[note_at.slot];
      pipeline_.note_ring.wait_until_empty(note_at);
      if (thread() == 0) {
        note.tile = tile;
        note.has_next = next >= 0 ? 1 : 0;
        note.after_next = next >= 0 ? scheduler.tile_of(schedule.plan, turn + 2, ticket) : -1;
      }
      const int row = rows.own(problem_);
      publish(note, row, neighbors, first_offset);
      pipeline_.note_ring.fill(note_at);

      const bool ends_tile = first_offset + kOffsetsPerPass >= problem_.volume;
      const int next_offset = ends_tile ? 0 : first_offset + kOffsetsPerPass;
      if (ends_tile) rows = next_rows;
      if (!ends_tile || next >= 0) neighbors.load(problem_, rows, next_offset);
      pipeline_.note_ring.wait_until_full(note_at);
      pdl_wait();
      if (releases_early) pdl_launch_dependents();
      if (first_offset == 0) prefetch_residual<T>(problem_, row, first_column_, N);
      const unsigned offsets = scheduler.share_of(tile, note.offsets_of<kGatherTileM>(0));
      if (ends_tile) {
        tile = next;
        next = note.after_next;
        next_rows = rows_of(next);
        if (thread() == 0 && next >= 0) ticket = scheduler.draw(schedule);
        ++turn;
      }
      fill_stages(offsets, note.offsets_of<greater(RowsTogether, kRows)>(warp() * kRows), first_offset);
      first_offset = next_offset;
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  static __device__ __forceinline__ int thread() { return block_thread() - kTensorThreads; }
  static __device__ __forceinline__ int warp() { return block_warp() - kTensorWarps; }

  __device__ __forceinline__ SlabRows<kRows> rows_of(int tile) const {
    return {problem_, tile >= 0 ? tile * kGatherTileM + warp() * kRows : -1};
  }

  // The first note makes it visible to the consumers.
  __device__ __forceinline__ void load_bias() const {
    const AnyFloats& bias = problem_.epilogue.bias;
    FATOPS_KEEP_LOOP
    for (int column = thread(); bias && column < N; column += kProducerThreads)
      pipeline_.bias[column] = first_column_ + column < problem_.n ? bias.load<float>(first_column_ + column) : 0;
  }

  // A lane will copy every fourth row of the slab.
  __device__ __forceinline__ void publish(TileNote& note, int row, const SlabNeighbors<kRows>& neighbors,
                                          int first_offset) const {
    note.rows[thread()] = row;
    const unsigned present = neighbors.present(problem_, first_offset);
    if (warp_lane() == 0) note.present[warp()] = present;
    __syncwarp();
    if (first_offset + warp_lane() < problem_.volume)
      neighbors.template store<kWarpLines>(pipeline_.neighbors(warp_lane()) + warp() * kRows);
  }

  // The slab's rows are copied only into the stages that have some of `wanted`.
  __device__ __forceinline__ void fill_stages(unsigned offsets, unsigned wanted, int first_offset) {
    const int chunks = problem_.k / kPerVector<T>;
    const int line = warp_lane() / kLineChunks, chunk = warp_lane() % kLineChunks, b_line = thread() / kLineChunks;
    const int column = first_column_ + column_of_line<T>(b_line), columns = problem_.n - column;
    const uint4* b = static_cast<const uint4*>(problem_.b) + (int64_t{first_offset} * problem_.n + column) * chunks;
    const int* own_neighbors = pipeline_.neighbors(0) + warp() * kRows + line * kRowsPerLane;
    char* const first_stage = pipeline_.first_stage(problem_.volume);
    // The swizzle repeats after eight lines.
    const int a_places[] = {Layout::chunk_at(warp() * kRows + line, chunk),
                            Layout::chunk_at(warp() * kRows + kWarpLines + line, chunk)};
    const int b_place = Layout::chunk_at(kGatherTileM + b_line, chunk);
    ChunkCursor cursor(offsets, chunks);
#pragma unroll 1
    for (int steps = cursor.steps(); steps > 0; --steps, stage_at_.advance(stages_)) {
      cursor.advance();
      const bool exists = cursor.bit() != 0;
      const int offset = cursor.offset();
      int neighbors[kRowsPerLane];
#pragma unroll
      for (int index = 0; index < kRowsPerLane; index += 4) {
        const int4 four = *reinterpret_cast<const int4*>(own_neighbors + offset * kNeighborPitch + index);
        memcpy(neighbors + index, &four, sizeof(four));
      }
      const int a_pitch = pinned(problem_.a.pitch * int{sizeof(T)}), b_pitch = pinned(chunks * kChunkBytes);
      const uint4* from_a = static_cast<const uint4*>(problem_.a.data) + cursor.chunk();
      const uint4* from_b = row_at(b + cursor.chunk(), offset * problem_.n, b_pitch);
      char* const stage = first_stage + stage_at_.slot * pipeline_.kStageBytes;
      const bool is_wanted = cursor.meets(wanted);
      pipeline_.stage_ring.wait_until_empty(stage_at_);
      if (is_wanted) {
#pragma unroll
        for (int index = 0; index < kRowsPerLane; ++index) {
          ptx::copy_async_or_clear(stage + a_places[index % 2] + index / 2 * 2 * kWarpLines * kLineBytes,
                                   row_at(from_a, neighbors[index], a_pitch),
                                   exists && within(neighbors[index], problem_.a_rows));
        }
      }
#pragma unroll
      for (int later = 0; later < N; later += kBlockLines) {
        ptx::copy_async_or_clear(stage + b_place + later * kLineBytes,
                                 row_at(from_b, column_of_line<T>(later), b_pitch),
                                 exists && column_of_line<T>(later) < columns);
      }
      pipeline_.stage_ring.fill_by_copies(stage_at_);
    }
  }

  const GatherProblem& problem_;
  GatherPipeline<N>& pipeline_;
  int stages_;
  int first_column_;
  RingPosition stage_at_;
};

}  // namespace fatops::detail::convolution
