// Samples a tile's A into the stages of the tensor cores' mainloop. Eight lanes take the eight chunks of a row's line.
#pragma once

#include "deform_conv/sample_table.cuh"

namespace fatops::detail::deformable {

// `Warps` share the tile. Each row that a lane has in flight takes 16 registers.
template <typename Arithmetic, int Warps>
class TileSampler {
  using T = convolution::Element<Arithmetic>;
  using Stage = convolution::StageLayout<Arithmetic, kTileM, kTileM, convolution::Major::k>;
  using Table = SampleTable<Arithmetic, Warps>;
  static constexpr int kLinesAtOnce = kWarpSize / kStepChunks;

 public:
  // `warp` counts among those that sample.
  __device__ __forceinline__ TileSampler(const ForwardGemm& gemm, const TableShape& shape, char* tables, int warp,
                                         const ForwardGemm::Tile& tile, int first_step)
      : gemm_(gemm),
        shape_(shape),
        table_(gemm, shape, tables, warp, tile),
        in_stage_(Stage::chunk_at(warp * Table::kRows + warp_lane() / kStepChunks, warp_lane() % kStepChunks)),
        k_(first_step * kStepChunks) {
    const DepthOrder::Place place = gemm.order[k_ + warp_lane() % kStepChunks];
    slot_ = shape.streams ? shape.sample_chunks.quotient(k_ + warp_lane() % kStepChunks) : place.tap;
    tap_ = place.tap;
    chunk_ = place.chunk;
    span_end_ = (gemm.order.span.quotient(chunk_) + 1) * gemm.order.span.value();
  }

  // Samples the next step into `stage`, and calls `meanwhile()` while the first loads are in flight.
  template <int RowsAtOnce, typename Meanwhile>
  __device__ __forceinline__ void sample(char* stage, const Meanwhile& meanwhile) {
    if (k_ + kStepChunks > end_) fill_table();
    const bool exists = chunk_ < gemm_.group_chunks;  // The last step may reach beyond K.
    const char* const first_chunk = kept(group_start_ + static_cast<uint32_t>(exists ? chunk_ * kChunkBytes : 0));
    const int entry = (slot_ - first_sample_) * Table::kPitch + warp_lane() / kStepChunks;
    advance();
#pragma unroll
    for (int first = 0; first < Table::kRows; first += RowsAtOnce * kLinesAtOnce) {
      uint4 corners[RowsAtOnce][kCorners];
#pragma unroll
      for (int row = 0; row < RowsAtOnce; ++row)
        load_corners(first_chunk, table_.places(entry + first + row * kLinesAtOnce), corners[row]);
      if (first == 0) meanwhile();
#pragma unroll
      for (int row = 0; row < RowsAtOnce; ++row) {
        const int line = first + row * kLinesAtOnce;
        const auto weights = table_.weights(entry + line);
        // The lines of a lane lie four apart, so their chunks differ in one bit of the swizzle.
        auto* const to = reinterpret_cast<uint4*>(stage + (in_stage_ ^ line % 8 * kChunkBytes) + line * kLineBytes);
        *to = interpolate<T>(corners[row], weights);
        asm volatile("" ::: "memory");  // A second store takes fewer instructions than a choice of each word.
        if (TableEntry<T>::is_outside(weights) || !exists) *to = {};
      }
    }
  }

 private:
  // As `gemm.order` gives a step further on. Multiplications are slow beside the tensor cores' work.
  __device__ __forceinline__ void advance() {
    const int span = gemm_.order.span.value(), taps = gemm_.order.taps.value();
    k_ += kStepChunks;
    chunk_ += shape_.chunks_per_step;
    const bool carries = chunk_ >= span_end_;
    const int spans = shape_.spans_per_step + (carries ? 1 : 0);
    chunk_ -= carries ? span : 0;
    FATOPS_KEEP_LOOP
    for (tap_ += spans; tap_ >= taps; tap_ -= taps) {
      chunk_ += span;
      span_end_ += span;
    }
    slot_ = shape_.streams ? slot_ + spans * shape_.samples_per_span : tap_;
  }

  __device__ __forceinline__ void fill_table() {
    first_sample_ = shape_.streams ? shape_.sample_chunks.quotient(k_) : 0;
    end_ = shape_.streams ? (first_sample_ + shape_.slots) * shape_.sample_chunks.value() : INT32_MAX;
    group_start_ = table_.group_start();
    table_.fill(first_sample_);
  }

  const ForwardGemm& gemm_;
  const TableShape& shape_;
  Table table_;
  const char* group_start_ = nullptr;
  int in_stage_;  // Of this lane's chunk of its first line.
  int k_;         // Of the step's first chunk. The next four are of this lane's.
  int slot_;
  int tap_;
  int chunk_;
  int span_end_;
  int first_sample_ = 0;
  int end_ = 0;  // Of the chunks along K that the table serves.
};

}  // namespace fatops::detail::deformable
