// StyleGAN3's factors in 16 bits, on contiguous planes. A warp walks down a strip, 16 rows of samples at a step, and
// warps share nothing. products.cuh has the arithmetic.
#include "filtered_lrelu/products.cuh"

namespace fatops::detail::filtered {
namespace {

using tensor_cores::kWarps;

template <typename T, int Up, int Down>
class Strip {
  using S = Shape<Up, Down>;
  using Samples = typename S::Samples;

 public:
  __device__ Strip(const Problem& problem, const StripParams& params, typename S::Shared& shared, int task)
      : problem_(problem), params_(params), shared_(shared), lane_(warp_lane()) {
    int plane = task;
    const int strip = params.strips.split(plane);
    first_block_ = params.segments.split(plane) * params.blocks_per_segment;
    int image = plane;
    const auto bias = problem.bias_of<float>(params.channels.split(image));
    bias_ = pair_of<T>(bias, bias);

    const int input_column = params.up.x.input + strip * (S::kOutputs * Down / Up) + 2 * lane_;
    input_row_ = params.up.y.input + first_block_ * (kBlockRows * Down / Up);
    input_ = words_of(problem.up.input) +
             ((int64_t{plane} * problem.up.y.in + input_row_) * problem.up.x.in + input_column) / 2;
#pragma unroll
    for (int load = 0; load < S::kLoadsPerRow; ++load) {
      const bool wanted =
          lane_ + load * kWarpSize < S::kInputWords && within(input_column + load * 2 * kWarpSize, problem.up.x.in);
      readable_rows_[load] = wanted ? problem.up.y.in : 0;
    }

    const int output_column = params.down.x.output + strip * S::kOutputs + 2 * lane_;
    output_row_ = params.down.y.output + first_block_ * kBlockRows;
    output_ = words_of(problem.down.output) +
              ((int64_t{plane} * problem.down.y.out + output_row_) * problem.down.x.out + output_column) / 2;
    writable_rows_ = 2 * lane_ < S::kOutputs && within(output_column, problem.down.x.out) ? problem.down.y.out : 0;

    tile_row_ = params.up.y.output / kStepRows + first_block_ * S::kStepsPerBlock;
    tile_column_ = params.up.x.output / kTileColumns + strip * S::kOwnTiles;
    tile_ = ((int64_t{plane} * params.tiles_down + tile_row_) * params.tiles_across + tile_column_) * kWarpSize + lane_;
    // The last tile is the next strip's first, which has all of it.
    const bool shares_last = problem.mode == Mode::record && strip + 1 < params.strips.value();
    tiles_end_ = lesser(params.tiles_across, tile_column_ + (shares_last ? S::kOwnTiles : S::kTiles));
  }

  // Returns the sum of the outputs that this lane wrote, if the problem has sums.
  __device__ float run() {
    fetch();
#pragma unroll 1
    for (int row = 0; row < kStepRows - S::kNewRows; row += S::kNewRows) {
      stash(row);
      fetch();
    }
    // A block of outputs is begun by one group of steps and ended by the next.
    const int steps = (lesser(params_.blocks_per_segment, params_.blocks - first_block_) + 1) * S::kStepsPerBlock;
    pdl_wait();
    const int up_terms = __ldcg(&params_.bands[0].count), down_terms = __ldcg(&params_.bands[1].count);
    // The mainloop.
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      stash((step * S::kNewRows - S::kNewRows) & (kStepRows - 1));
      __syncwarp();
      if (step + 1 < steps) fetch();
      uint32_t pieces[S::kTiles] = {};
      if (problem_.mode == Mode::replay)
        for_each_tile([&](int tile, const uint32_t* word) { pieces[tile] = __ldg(word); });

      Samples samples;
      upsample<T, Up, Down>(shared_.inputs[(step * S::kNewRows + lane_) % kStepRows], params_.bands[0], up_terms, lane_,
                            samples);
      act(samples, pieces);
      sums_.add(samples, params_.bands[1], down_terms, step % S::kStepsPerBlock, lane_);
      if (step % S::kStepsPerBlock == S::kStepsPerBlock - 1) end_block(step >= S::kStepsPerBlock);
      ++tile_row_;
      tile_ += int64_t{params_.tiles_across} * kWarpSize;
    }
    if (writable_rows_ != 0 && probe_ != 0) *params_.saw_non_finite = 1;
    return sum_;
  }

 private:
  static __device__ __forceinline__ uint32_t* words_of(const Planes& planes) {
    return static_cast<uint32_t*>(planes.elements.data);
  }

  // Starts to load the next rows of inputs. The padding gets the negated bias, which `stash` then turns to zero.
  __device__ void fetch() {
#pragma unroll
    for (int row = 0; row < S::kNewRows; ++row, ++input_row_, input_ = row_at(input_, 1, params_.input_pitch)) {
#pragma unroll
      for (int load = 0; load < S::kLoadsPerRow; ++load) {
        fetched_[row][load] =
            within(input_row_, readable_rows_[load]) ? __ldg(input_ + load * kWarpSize) : bias_ ^ kPairSigns;
      }
    }
  }

  __device__ void stash(int first_row) {
#pragma unroll
    for (int row = 0; row < S::kNewRows; ++row) {
#pragma unroll
      for (int load = 0; load < S::kLoadsPerRow; ++load) {
        const int word = lane_ + load * kWarpSize;
        if (word < 8 * S::kInputPairs) shared_.inputs[first_row + row][word] = add_pairs<T>(fetched_[row][load], bias_);
      }
    }
  }

  // Calls `body(tile, its word for this lane)` for the tiles of this step that exist.
  template <typename Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const int end = within(tile_row_, params_.tiles_down) ? greater(tiles_end_, 0) : 0;
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      if (within(tile_column_ + tile, end))
        body(tile, reinterpret_cast<uint32_t*>(problem_.pieces) + (tile_ + tile * kWarpSize));
    }
  }

  // The pieces are in `PieceLayout::fragments`.
  __device__ void act(Samples& samples, uint32_t (&pieces)[S::kTiles]) const {
    // A prmt selector has a nibble for each byte of the result, the lowest first. Nibble n takes byte n of the two
    // words, and 8 + n fills the result's byte with that byte's top bit.
    constexpr uint32_t kMasksFromBytes0And1 = 0x9988;  // 8, 8, 9, 9: all ones in a half whose byte has its top bit set.
    constexpr uint32_t kMasksFromBytes2And3 = 0xbbaa;  // 10, 10, 11, 11.
    constexpr uint32_t kSignsOfFourHalves = 0xfdb9;    // 9, 11, 13, 15: the top bits of bytes 1, 3, 5 and 7.
    const uint32_t slopes = params_.slopes, clamps = params_.clamps, ones = pair_of<T>(1, 1);
    if (problem_.mode == Mode::replay) {
#pragma unroll
      for (int index = 0; index < 2 * S::kOctets; ++index) {
        const uint32_t bits = pieces[index / 8] << (7 - index % 8);  // This pair's, at the top of each byte.
        const uint32_t negative = ptx::permute_bytes(bits, 0, kMasksFromBytes0And1);
        const uint32_t clamped = ptx::permute_bytes(bits, 0, kMasksFromBytes2And3);
        samples[index] = multiply_pairs<T>(samples[index], (negative & slopes) | (~negative & ones)) & ~clamped;
      }
    } else if (problem_.mode == Mode::record) {
#pragma unroll
      for (int index = 0; index < 2 * S::kOctets; ++index) {
        const uint32_t unclamped = leaky<T>(samples[index], slopes);
        // A sample is clamped where the room below the clamp is negative.
        const uint32_t bits = ptx::permute_bytes(samples[index], room_below<T>(clamps, unclamped), kSignsOfFourHalves);
        pieces[index / 8] |= bits & 0x01010101U << index % 8;
        samples[index] = clamp_pairs<T>(unclamped, clamps);
      }
      // Where segments overlap, they write the same words.
      for_each_tile([&](int tile, uint32_t* word) { *word = pieces[tile]; });
    } else {
#pragma unroll
      for (uint32_t& pair : samples) pair = clamp_pairs<T>(leaky<T>(pair, slopes), clamps);
    }
  }

  __device__ void end_block(bool is_own) {
    if (is_own) write_block();
    sums_.advance();
  }

  // The epilogue. The accumulators are transposed, with M along x. They go through shared memory, so that each store
  // covers one run of a row.
  __device__ void write_block() {
#pragma unroll
    for (int octet = 0; octet < 2 * S::kOutputBlocks; ++octet) {
      const float* pair = sums_.ending[octet / 2] + octet % 2 * 2;
      shared_.outputs[lane_ / 4][octet * 4 + lane_ % 4] = ptx::transpose_matrix(pair_of<T>(pair[0], pair[1]));
    }
    __syncwarp();
    // What is not finite before the last pass reaches all the rows of a block, so one row is enough to look at.
    const uint32_t first_row = shared_.outputs[0][lesser(lane_, S::kOutputs / 2 - 1)];
    probe_ = add_pairs<T>(probe_, multiply_pairs<T>(first_row, 0));
    uint32_t written[kBlockRows];
#pragma unroll
    for (int row = 0; row < kBlockRows; ++row, ++output_row_, output_ = row_at(output_, 1, params_.output_pitch)) {
      const bool inside = within(output_row_, writable_rows_);
      written[row] = inside ? shared_.outputs[row][lane_] : 0;
      if (inside) *output_ = written[row];
    }
    if (!problem_.sums) return;
#pragma unroll
    for (int index = 0; index < 2 * kBlockRows; ++index) sum_ += widen_element<T>(written, index);
  }

  const Problem& problem_;
  const StripParams& params_;
  typename S::Shared& shared_;
  int lane_;
  int first_block_;
  uint32_t bias_;
  // This lane's next words, which may lie outside their arrays, and their rows.
  const uint32_t* input_;
  uint32_t* output_;
  int64_t tile_;
  int input_row_, output_row_, tile_row_;
  int readable_rows_[S::kLoadsPerRow], writable_rows_;  // 0 where the lane's column is outside.
  int tile_column_, tiles_end_;
  uint32_t fetched_[S::kNewRows][S::kLoadsPerRow] = {};
  Downsampler<T, Up, Down> sums_;
  float sum_ = 0;
  uint32_t probe_ = 0;  // A pair of sums of 0 times an output, so +0 or NaN.
};

template <typename T, int Up, int Down>
__global__ void __launch_bounds__(kWarps* kWarpSize, tensor_cores::kBlocksPerSm<Down>)
    strip_kernel(const Problem problem, const StripParams params, const PartialSums partial) {
  if constexpr (FATOPS_ARCH >= kTensorCoreArch) {
    __shared__ typename Shape<Up, Down>::Shared shared[kWarps];
    pdl_launch_dependents();
    const auto task = static_cast<int>(global_thread() / kWarpSize);
    if (task >= params.tasks) return;
    partial.add_warp(task, Strip<T, Up, Down>(problem, params, shared[block_thread() / kWarpSize], task).run());
  }
}

template <int Up, int Down>
void run(const Planar& planar, Call& call) {
  const Problem& problem = planar.problem();
  StripParams params{};
  place_axis(problem.up.x, problem.down.x, kTileColumns, 2, params.up.x, params.down.x);
  place_axis(problem.up.y, problem.down.y, kStepRows, 1, params.up.y, params.down.y);
  const int64_t strips = ceil_div(problem.down.x.out - params.down.x.output, Shape<Up, Down>::kOutputs);
  params.blocks = ceil_div(problem.down.y.out - params.down.y.output, kBlockRows);
  params.blocks_per_segment = blocks_per_segment(params.blocks, problem.planes() * strips, call.gpu());
  const int64_t segments = ceil_div(params.blocks, params.blocks_per_segment);
  const int64_t tasks = problem.planes() * strips * segments;
  if (tasks > INT32_MAX) reject("the operands must fit 2^31 strips, got ", tasks);
  params.tasks = static_cast<int>(tasks);
  params.strips = Divisor(strips);
  params.segments = Divisor(segments);
  params.channels = Divisor(problem.up.channels);
  params.tiles_across = ceil_div(problem.up.x.out, kTileColumns);
  params.tiles_down = ceil_div(problem.up.y.out, kStepRows);
  params.input_pitch = 2 * problem.up.x.in;
  params.output_pitch = 2 * problem.down.x.out;
  params.slopes = twice(problem.slope, problem.up.dtype);
  params.clamps = twice(problem.clamp, problem.up.dtype);
  auto* bands = call.scratch<Bands>(2);
  params.bands = bands;
  params.saw_non_finite = call.scratch<int>(1);
  const PartialSums partial(problem, strips * segments, call);
  if (!planar.start("tensor cores", call)) return;

  make_bands(problem, params.up, params.down, bands, params.saw_non_finite, call);
  launch(call, problem.up.dtype == DType::f16 ? strip_kernel<Half, Up, Down> : strip_kernel<BFloat16, Up, Down>,
         Grid{ceil_div(tasks, kWarps), kWarps * kWarpSize}.with_pdl(), problem, params, partial);
  redo_non_finite(problem, PieceLayout::fragments, params.saw_non_finite, call);
  partial.finish(problem, true, call);
  planar.finish(call);
}

}  // namespace

void filter_on_tensor_cores(const Planar& planar, Call& call) {
  with_factors(planar.problem(), [&](auto up, auto down) { run<up, down>(planar, call); });
}

}  // namespace fatops::detail::filtered
