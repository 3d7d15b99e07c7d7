// A few lanes share a sample's channels, and take a run of samples in a row. They hold the four pixels round the
// current cell and the sums for them in registers, and add those to memory only when the cell changes. On a step to the
// next cell along a row, two of the four pixels stay.
#pragma once

#include "deform_conv/sample_order.cuh"

namespace fatops::detail::deformable {

constexpr int kPieces = 2;  // Of channels, for each lane.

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

}  // namespace fatops::detail::deformable
