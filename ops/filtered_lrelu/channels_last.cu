// The tensor cores' strips with channels last, for inference.
//
// A block has one strip of 16 adjacent channels, a warp for each, and transposes them in shared memory on the way in
// and on the way out. Between two barriers it stores the last step's outputs, computes this step's, puts the next
// step's inputs in place, and has the loads for the step after that in flight.
#include "filtered_lrelu/products.cuh"

namespace fatops::detail::filtered {
namespace {

using channels_last::kChannels;
using channels_last::kVector;
constexpr int kVectors = kChannels / kVector;
constexpr int kDown = 2;
constexpr int kRingRows = kStepRows + kStepRows / 2;  // A step's inputs, and the next one's new rows.

// Prmt selectors: the low halves of two words, and their high halves.
[[maybe_unused]] constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;

// The planes of one vector of channels. Adjacent lanes take the two vectors of a pixel, which `skew` puts 16 banks
// apart.
template <int Up>
struct SharedPlanes {
  using S = Shape<Up, kDown>;
  alignas(16) uint32_t inputs[kVector][kRingRows][8 * S::kInputPairs + 4];  // A word is two columns.
  uint32_t outputs[2][kVector][kBlockRows / 2][S::kOutputs + 8];            // A word is two rows.
  uint32_t skew[16];
};

struct Place {
  int image, first_channel, strip, first_block, blocks;
};

// A thread's part in moving inputs: one vector of channels of two adjacent pixels.
template <typename T, int Up>
class Loader {
  using S = Shape<Up, kDown>;
  static_assert(kVectors * S::kInputWords * S::kNewRows <= kChannels * kWarpSize);

 public:
  __device__ __forceinline__ Loader(const Problem& problem, const StripParams& params, const Place& place,
                                    SharedPlanes<Up>* shared)
      : problem_(problem) {
    const Stage& up = problem.up;
    const int vector = block_thread() % kVectors, word = block_thread() / kVectors % S::kInputWords;
    const int row = block_thread() / kVectors / S::kInputWords, channel = place.first_channel + vector * kVector;
    const int column = params.up.x.input + place.strip * (S::kOutputs * kDown / Up) + 2 * word;
    to_ = row < S::kNewRows && channel < up.channels ? &shared[vector].inputs[0][row][word] : nullptr;
    row_ = params.up.y.input + place.first_block * S::kNewRows + row;
    from_ = static_cast<const T*>(up.input.elements.data) + up.input.offset(place.image, channel, row_, column);
#pragma unroll
    for (int pixel = 0; pixel < 2; ++pixel)
      rows_[pixel] = to_ != nullptr && within(column + pixel, up.x.in) ? up.y.in : 0;
    fetch();
    float scales[kVector] = {}, biases[kVector] = {};
#pragma unroll
    for (int index = 0; index < kVector; ++index) {
      if (channel + index >= up.channels) continue;
      scales[index] = Problem::scale_of<float>(problem.input_scales, place.image * up.channels + channel + index);
      biases[index] = problem.bias_of<float>(channel + index);
    }
    scales_ = bit_cast<Words>(narrow_pack<T>(scales));
    biases_ = bit_cast<Words>(narrow_pack<T>(biases));
  }

  // Puts the fetched rows into the ring from `first_row` on, and starts to load the next.
  __device__ __forceinline__ void advance(int first_row) {
    if (to_ == nullptr) return;
    constexpr int kPitch = sizeof(SharedPlanes<Up>::inputs[0][0]) / 4;
    uint32_t* to = to_ + first_row * kPitch;
#pragma unroll
    for (int word = 0; word < kVector / 2; ++word) {
      uint32_t pairs[2];
#pragma unroll
      for (int pixel = 0; pixel < 2; ++pixel) {
        pairs[pixel] = within(row_, rows_[pixel])
                           ? multiply_add_pairs<T>(fetched_[pixel].of[word], scales_.of[word], biases_.of[word])
                           : 0;
      }
      to[2 * word * kRingRows * kPitch] = ptx::permute_bytes(pairs[0], pairs[1], kLowHalves);
      to[(2 * word + 1) * kRingRows * kPitch] = ptx::permute_bytes(pairs[0], pairs[1], kHighHalves);
    }
    row_ += S::kNewRows;
    from_ += S::kNewRows * problem_.up.input.row_stride;
    fetch();
  }

 private:
  struct Words {
    uint32_t of[kVector / 2];
  };

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int pixel = 0; pixel < 2; ++pixel) {
      if (within(row_, rows_[pixel]))
        fetched_[pixel] =
            bit_cast<Words>(Pack<T, kVector>::load_constant(from_ + pixel * problem_.up.input.column_stride));
    }
  }

  const Problem& problem_;
  const T* from_;  // It may lie outside its array.
  uint32_t* to_;   // Null if the thread has no part.
  int row_;
  int rows_[2];  // 0 where the column is outside.
  Words fetched_[2] = {}, scales_, biases_;
};

// A thread's part in moving outputs: one vector of channels of two pixels, one above the other.
template <typename T, int Up>
class Storer {
  using S = Shape<Up, kDown>;

 public:
  __device__ __forceinline__ Storer(const Problem& problem, const StripParams& params, const Place& place,
                                    const SharedPlanes<Up>* shared)
      : problem_(problem) {
    const Stage& down = problem.down;
    // From the last thread back, since the first have more to load.
    const int thread = kChannels * kWarpSize - 1 - block_thread();
    const int vector = thread % kVectors, own = thread / kVectors % S::kOutputs, pair = thread / kVectors / S::kOutputs;
    const int channel = place.first_channel + vector * kVector;
    const int column = params.down.x.output + place.strip * S::kOutputs + own;
    const bool has_part =
        pair < kBlockRows / 2 && channel < down.channels + problem.spare_channels && within(column, down.x.out);
    from_ = has_part ? &shared[vector].outputs[0][0][pair][own] : nullptr;
    row_ = params.down.y.output + place.first_block * kBlockRows + 2 * pair;
    to_ = static_cast<T*>(down.output.elements.data) + down.output.offset(place.image, channel, row_, column);
  }

  __device__ __forceinline__ void advance(int buffer) {
    if (from_ == nullptr) return;
    constexpr int kPlane = sizeof(SharedPlanes<Up>::outputs[0][0]) / 4;
    uint32_t words[kVector];
#pragma unroll
    for (int index = 0; index < kVector; ++index) words[index] = from_[(buffer * kVector + index) * kPlane];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto join = [&](int first) {
        return ptx::permute_bytes(words[first], words[first + 1], row == 0 ? kLowHalves : kHighHalves);
      };
      if (within(row_ + row, problem_.down.y.out))
        *reinterpret_cast<uint4*>(to_ + row * problem_.down.output.row_stride) = {join(0), join(2), join(4), join(6)};
    }
    row_ += kBlockRows;
    to_ += kBlockRows * problem_.down.output.row_stride;
  }

 private:
  const Problem& problem_;
  const uint32_t* from_;  // Null if the thread has no part.
  T* to_;
  int row_;
};

// A warp's channel, from one shared plane to the other.
template <typename T, int Up>
class Channel {
  using S = Shape<Up, kDown>;

 public:
  __device__ __forceinline__ Channel(const Problem& problem, const StripParams& params, const Place& place,
                                     SharedPlanes<Up>* shared)
      : params_(params), shared_(shared[block_warp() / kVector]), terms_(params.bands[1].count) {
    const int channel = place.first_channel + block_warp();
    is_spare_ = channel >= problem.up.channels;
    if (!is_spare_) {
      scale_ = Problem::scale_of<float>(problem.output_scales, place.image * problem.up.channels + channel);
      return;
    }
    write(0);
    write(1);
  }

  // The step's inputs begin at `first_row` of the ring. Each step ends the block of outputs that the last one began.
  __device__ __forceinline__ void step(int first_row, int buffer) {
    if (is_spare_) return;
    const int row = first_row + warp_lane() % kStepRows;
    typename S::Samples samples;
    upsample<T, Up, kDown>(shared_.inputs[block_warp() % kVector][row < kRingRows ? row : row - kRingRows],
                           params_.bands[0], 1, warp_lane(), samples);
#pragma unroll
    for (uint32_t& pair : samples) pair = clamp_pairs<T>(leaky<T>(pair, params_.slopes), params_.clamps);
    sums_.add(samples, params_.bands[1], terms_, 0, warp_lane());
    write(buffer);
    sums_.advance();
  }

  __device__ __forceinline__ bool saw_non_finite() const { return probe_ != 0; }

 private:
  __device__ __forceinline__ void write(int buffer) {
    uint32_t* to = shared_.outputs[buffer][block_warp() % kVector][warp_lane() % 4] + warp_lane() / 4;
#pragma unroll
    for (int octet = 0; octet < 2 * S::kOutputBlocks; ++octet) {
      const float* rows = sums_.ending[octet / 2] + octet % 2 * 2;
      const uint32_t pair = pair_of<T>(rows[0] * scale_, rows[1] * scale_);
      to[octet * 8] = pair;
      probe_ = multiply_add_pairs<T>(pair, 0, probe_);
    }
  }

  const StripParams& params_;
  SharedPlanes<Up>& shared_;
  int terms_;
  bool is_spare_;
  float scale_ = 0;
  Downsampler<T, Up, kDown> sums_;
  uint32_t probe_ = 0;  // A pair of sums of 0 times an output, so +0 or NaN.
};

// `params.channels` counts groups of channels here. They are the fastest index, since they share cache lines.
template <typename T, int Up>
__global__ void __launch_bounds__(kChannels* kWarpSize, 1)
    channels_last_kernel(const Problem problem, const StripParams params) {
  if constexpr (FATOPS_ARCH >= kTensorCoreArch) {
    constexpr int kNewRows = Shape<Up, kDown>::kNewRows;
    auto* shared = dynamic_shared<SharedPlanes<Up>>();
    Place place{static_cast<int>(blockIdx.x)};
    place.first_channel = params.channels.split(place.image) * kChannels;
    place.strip = params.strips.split(place.image);
    place.first_block = params.segments.split(place.image) * params.blocks_per_segment;
    place.blocks = lesser(params.blocks_per_segment, params.blocks - place.first_block);
    Loader<T, Up> loader(problem, params, place, shared);
    Storer<T, Up> storer(problem, params, place, shared);
    Channel<T, Up> channel(problem, params, place, shared);
#pragma unroll 1
    for (int row = 0; row < kStepRows; row += kNewRows) loader.advance(row);

    const auto in_ring = [](int row) { return row < kRingRows ? row : row - kRingRows; };
    // Half of each scheduler's warps compute while the others move data. tuning.h has the gain.
    const bool computes_first = block_warp() >= kChannels / 2;
    // The mainloop. The first step's outputs belong to the segment above.
#pragma unroll 1
    for (int step = 0, first_row = 0; step <= place.blocks; ++step, first_row = in_ring(first_row + kNewRows)) {
      const auto move = [&] {
        if (step < place.blocks) loader.advance(in_ring(first_row + kStepRows));
        if (step >= 2) storer.advance((step - 1) % 2);
      };
      __syncthreads();
      if (!computes_first) move();
      channel.step(first_row, step % 2);
      if (computes_first) move();
    }
    __syncthreads();
    storer.advance(place.blocks % 2);
    if (channel.saw_non_finite()) *params.saw_non_finite = 1;
  }
}

template <int Up>
void run(const Problem& problem, Call& call) {
  static_assert(kVectors * sizeof(SharedPlanes<Up>) <= channels_last::kMostSharedBytes);
  StripParams params{};
  place_axis(problem.up.x, problem.down.x, kTileColumns, 2, params.up.x, params.down.x);
  place_axis(problem.up.y, problem.down.y, kStepRows, 1, params.up.y, params.down.y);
  const int64_t strips = ceil_div(problem.down.x.out - params.down.x.output, Shape<Up, kDown>::kOutputs);
  const int64_t groups = ceil_div(problem.up.channels + problem.spare_channels, kChannels);
  const int64_t columns = problem.up.batch * groups * strips;
  params.blocks = ceil_div(problem.down.y.out - params.down.y.output, kBlockRows);
  params.blocks_per_segment = blocks_per_channels_last_segment(params.blocks, columns, call.gpu());
  const int64_t segments = ceil_div(params.blocks, params.blocks_per_segment);
  if (columns * segments > INT32_MAX) reject("the operands must fit 2^31 strips, got ", columns * segments);
  params.strips = Divisor(strips);
  params.segments = Divisor(segments);
  params.channels = Divisor(groups);
  params.slopes = twice(problem.slope, problem.up.dtype);
  params.clamps = twice(problem.clamp, problem.up.dtype);
  auto* bands = call.scratch<Bands>(2);
  params.bands = bands;
  params.saw_non_finite = call.scratch<int>(1);
  if (!call.start("tensor cores, channels last")) return;

  make_bands(problem, params.up, params.down, bands, params.saw_non_finite, call);
  launch(call, problem.up.dtype == DType::f16 ? channels_last_kernel<Half, Up> : channels_last_kernel<BFloat16, Up>,
         {columns * segments, kChannels * kWarpSize, kVectors * sizeof(SharedPlanes<Up>)}, problem, params);
  redo_non_finite(problem, PieceLayout::fragments, params.saw_non_finite, call);
}

}  // namespace

void filter_channels_last(const Problem& problem, Call& call) {
  problem.up.x.up == 4 ? run<4>(problem, call) : run<2>(problem, call);
}

}  // namespace fatops::detail::filtered
