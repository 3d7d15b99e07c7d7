// StyleGAN3's factors in fp32 arithmetic. A lane walks down four columns of samples, a row of inputs at a step, and
// from the input to the output nothing leaves the registers.
//
// The quads of all planes lie end to end, so that narrow planes fill their warps too. A warp's last lanes only lend
// their samples to those before them, and the next warp begins with the same quads.
#include "filtered_lrelu/stages.cuh"

namespace fatops::detail::filtered {
namespace {

using strips::kThreads;
constexpr int kWarps = kThreads / kWarpSize;

struct Params {
  unsigned blocks;  // Of one segment.
  int quads;        // Of a plane.
  int output_lanes;
  Rectifier<float> rectifier;
  int piece_pitch;
  int segments;
  int segment_rows;  // Of outputs. Even, so that all segments begin at the same phase.
  int shift;         // The tap at which a quad's first input meets its first sample.
  // Upsampling gives rows in groups that begin at a phase of its own. So a segment begins `lead` rows early, and with
  // `delay` each row waits for the next to be made.
  int lead;
  int delay;
  int* saw_non_finite;  // Null unless a filter is short.
};

template <typename T, typename Upper, typename Downer>
class Lane {
  static constexpr int kUp = Upper::kFactor, kDown = Downer::kFactor;
  static constexpr int kInputs = kQuadInputs<kUp>;
  using Bits = Word<sizeof(T)>;

 public:
  static constexpr int kOwnLanes = kWarpSize - Downer::kNextLanes;

  __device__ __forceinline__ Lane(const Problem& problem, const Params& params) : problem_(problem), params_(params) {
    const Stage &up = problem.up, &down = problem.down;
    const int64_t warp = int64_t{blockIdx.x % params.blocks} * kWarps + block_warp();
    const int64_t index = warp * kOwnLanes + warp_lane();
    const auto segment = static_cast<int>(blockIdx.x / params.blocks);
    const int64_t plane = lesser(index / params.quads, problem.planes() - 1);
    const auto quad = static_cast<int>(index % params.quads);
    const bool owns = warp_lane() < kOwnLanes && index / params.quads == plane;
    bias_ = problem.bias_of<float>(plane % up.channels);

    top_ = segment * params.segment_rows;
    bottom_ = lesser(top_ + params.segment_rows, down.y.out);
    output_row_ = top_ - params.lead / kDown - (kTapsPerPhase - 1);
    output_ = static_cast<T*>(down.output.elements.data) +
              ((plane * down.y.out + top_) * down.x.out + quad * Downer::kOutputs);
    outputs_ = owns ? down.x.out - quad * Downer::kOutputs : 0;
    sum_at_ = (plane * params.segments + segment) * params.output_lanes + quad;

    const int column = quad * kQuad - down.x.pad;
    sample_row_ = top_ * kDown - down.y.pad - params.lead;
    byte_ = reinterpret_cast<uintptr_t>(problem.pieces) + plane * problem.piece_bytes +
            int64_t{sample_row_} * problem.piece_pitch() + (column >> 2);
    byte_rows_ = within(column >> 2, problem.piece_pitch()) && (owns || problem.mode == Mode::replay) ? up.y.out : 0;
    next_byte_rows_ = column % kQuad != 0 && within((column >> 2) + 1, problem.piece_pitch()) ? up.y.out : 0;

    const int input_column = (column - up.x.pad + params.shift) / kUp;
    input_row_ = (sample_row_ + params.delay - up.y.pad + kUp - 1) / kUp;
    input_ =
        static_cast<const Bits*>(up.input.elements.data) + ((plane * up.y.in + input_row_) * up.x.in + input_column);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) columns_ |= within(input_column + input, up.x.in) ? 1U << input : 0;
  }

  __device__ __forceinline__ void run(const typename Upper::Taps& up_taps, const typename Downer::Taps& down_taps,
                                      const PartialSums& partial) {
    fetch();
    if (problem_.mode == Mode::replay) fetch_pieces();
    // The mainloop. Its first steps only fill the upsampling's rows.
#pragma unroll 1
    for (int step = 1 - kTapsPerPhase; output_row_ < bottom_; ++step) {
      __syncwarp();  // Keeps the loads of taps that have no room in the registers inside the loop.
      float inputs[kInputs];
      take_fetched(inputs);
      fetch();
      Quad samples[kUp] = {};
      upper_.push(inputs, up_taps, params_.shift, samples);
      if (step < 0) continue;
      delay(samples);
      act(samples);
      if (kUp < kDown && step % 2 == 1) {
        downsample<kUp % kDown>(samples, down_taps);
      } else {
        downsample<0>(samples, down_taps);
      }
    }
    if (partial.of_task != nullptr && outputs_ > 0) partial.of_task[sum_at_] = sum_;
    if (params_.saw_non_finite == nullptr) return;
    pdl_wait();
    if (!isfinite(sum_)) *params_.saw_non_finite = 1;
  }

 private:
  // Starts to load the next row of inputs.
  __device__ __forceinline__ void fetch() {
    present_ = within(input_row_++, problem_.up.y.in) ? columns_ : 0;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      if ((present_ >> input & 1) != 0) fetched_[input] = __ldg(input_ + input);
    }
    input_ = row_at(input_, problem_.up.x.in, sizeof(T));
  }

  __device__ __forceinline__ void take_fetched(float (&inputs)[kInputs]) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input)
      inputs[input] = (present_ >> input & 1) != 0 ? widen(bit_cast<T>(fetched_[input])) + bias_ : 0;
  }

  __device__ __forceinline__ void delay(Quad (&samples)[kUp]) {
#pragma unroll
    for (int column = 0; column < kQuad; ++column) {
      const float last = samples[kUp - 1][column];
#pragma unroll
      for (int row = kUp - 1; row >= 0; --row) {
        if (params_.delay != 0) samples[row][column] = row > 0 ? samples[row - 1][column] : delayed_[column];
      }
      delayed_[column] = last;
    }
  }

  __device__ __forceinline__ uint8_t* byte_of(int row) const {
    return row_at(reinterpret_cast<uint8_t*>(byte_), row, params_.piece_pitch);
  }

  // A quad of the adjoint problem straddles two bytes.
  __device__ __forceinline__ void fetch_pieces() {
#pragma unroll
    for (int row = 0; row < kUp; ++row) {
      if (within(sample_row_ + row, byte_rows_)) bytes_[row][0] = __ldg(byte_of(row));
      if (within(sample_row_ + row, next_byte_rows_)) bytes_[row][1] = __ldg(byte_of(row) + 1);
    }
  }

  __device__ __forceinline__ void act(Quad (&samples)[kUp]) {
    uint32_t pieces[kUp] = {};
    const Rectifier<float>& rectifier = params_.rectifier;
    const auto each = [&](const auto& body) {
#pragma unroll
      for (int index = 0; index < kUp * kQuad; ++index)
        body(samples[index / kQuad][index % kQuad], pieces[index / kQuad], index % kQuad * 2);
    };
    if (problem_.mode == Mode::replay) {
#pragma unroll
      for (int row = 0; row < kUp; ++row)
        pieces[row] = (bytes_[row][0] | bytes_[row][1] << 8) >> (-problem_.down.x.pad & 3) * 2;
      each([&](float& sample, uint32_t bits, int shift) { rectifier.replay(sample, bits >> shift); });
    } else if (problem_.mode == Mode::record) {
      each([&](float& sample, uint32_t& bits, int shift) { bits |= rectifier.activate(sample) << shift; });
      // Where segments overlap, they write the same bytes.
#pragma unroll
      for (int row = 0; row < kUp; ++row) {
        if (sample_row_ + row >= top_ * kDown && sample_row_ + row < byte_rows_)
          *byte_of(row) = static_cast<uint8_t>(pieces[row]);
      }
    } else {
      each([&](float& sample, uint32_t, int) { rectifier.activate(sample); });
    }
    sample_row_ += kUp;
    byte_ += kUp * int64_t{params_.piece_pitch};
    if (problem_.mode == Mode::replay) fetch_pieces();
  }

  template <int FirstPhase>
  __device__ __forceinline__ void downsample(const Quad (&samples)[kUp], const typename Downer::Taps& taps) {
#pragma unroll
    for (int row = 0; row < kUp; ++row) {
      downer_.push(samples[row], (FirstPhase + row) % kDown, taps);
      if ((FirstPhase + row + 1) % kDown != 0) continue;
      typename Downer::Outputs outputs;
      downer_.finish(taps, outputs);
      write(outputs);
    }
  }

  __device__ __forceinline__ void write(const typename Downer::Outputs& outputs) {
    if (within(output_row_++ - top_, bottom_ - top_)) {
#pragma unroll
      for (int output = 0; output < Downer::kOutputs; ++output) {
        if (output >= outputs_) continue;
        output_[output] = narrow<T>(outputs[output]);
        sum_ += outputs[output];
      }
      output_ = row_at(output_, problem_.down.x.out, sizeof(T));
    }
  }

  const Problem& problem_;
  const Params& params_;
  Upper upper_;
  Downer downer_;
  float bias_;
  int top_, bottom_;
  // This lane's next elements, which may lie outside their arrays, and their rows.
  const Bits* input_;
  uintptr_t byte_;  // Of the pieces, which may be absent.
  T* output_;
  int input_row_, sample_row_, output_row_;
  uint32_t columns_ = 0;            // A bit for each input that lies inside a row.
  uint32_t present_ = 0;            // The same for `fetched_`.
  int byte_rows_, next_byte_rows_;  // 0 where the byte lies outside a row.
  int outputs_;                     // From this lane's first to the end of the row.
  int64_t sum_at_;
  Bits fetched_[kInputs] = {};
  uint32_t bytes_[kUp][2] = {};  // Samples that have none are 0, whatever these still hold.
  Quad delayed_ = {};
  float sum_ = 0;
};

template <typename Upper, typename Downer>
constexpr int kBlocksPerSm =
    Upper::kIsDense || Downer::kIsDense || (kIsShortOfRegisters && Upper::kFactor != Downer::kFactor)
        ? strips::kDenseBlocksPerSm
        : strips::kBlocksPerSm;

template <typename T, typename Upper, typename Downer>
__global__ void __launch_bounds__(kThreads, (kBlocksPerSm<Upper, Downer>))
    quad_kernel(const Problem problem, const Params params, const PartialSums partial) {
  __shared__ typename Upper::Taps shared_up;
  __shared__ typename Downer::Taps shared_down;
  pdl_launch_dependents();
  shared_up.read(problem.up, params.shift);
  shared_down.read(problem.down);
  __syncthreads();
  // A 2-D filter takes all the registers that there are for taps. The others stay in shared memory.
  using UpTaps = std::conditional_t<Downer::kIsDense || (Upper::kIsDense && kIsShortOfRegisters),
                                    const typename Upper::Taps&, const typename Upper::Taps>;
  using DownTaps = std::conditional_t<Upper::kIsDense && (!Downer::kIsDense || kIsShortOfRegisters),
                                      const typename Downer::Taps&, const typename Downer::Taps>;
  UpTaps up_taps = shared_up;
  DownTaps down_taps = shared_down;
  Lane<T, Upper, Downer>(problem, params).run(up_taps, down_taps, partial);
}

// Unlike a memset, it lets the strips start meanwhile.
__global__ void clear_kernel(int* flag) {
  pdl_launch_dependents();
  *flag = 0;
}

template <typename Upper, typename Downer>
void run(const Planar& planar, Call& call) {
  const Problem& problem = planar.problem();
  const Stage &up = problem.up, &down = problem.down;
  Params params{};
  params.output_lanes = ceil_div(down.x.out, Downer::kOutputs);
  params.quads = params.output_lanes + Downer::kNextLanes;
  params.rectifier = problem.rectifier<float>();
  params.piece_pitch = problem.piece_pitch();
  const int64_t warps = ceil_div(problem.planes() * params.quads, Lane<float, Upper, Downer>::kOwnLanes);
  params.blocks = static_cast<unsigned>(ceil_div(warps, kWarps));
  params.segment_rows = rows_per_segment(down.y.out, warps, call.gpu());
  params.segments = ceil_div(down.y.out, params.segment_rows);
  params.shift = floor_mod(down.x.pad + up.x.pad, up.x.up);
  const int skew = floor_mod(up.y.up - 1 - down.y.pad - up.y.pad, up.y.up);
  params.lead = round_up(skew, down.y.down);
  params.delay = skew % 2;
  const bool may_spoil = has_short_filter(problem);
  params.saw_non_finite = may_spoil ? call.scratch<int>(1) : nullptr;
  const PartialSums partial(problem, int64_t{params.segments} * params.output_lanes, call);
  if (!planar.start("strips", call)) return;
  clear_spare_pieces(problem, call);
  if (may_spoil) launch(call, clear_kernel, {1, 1}, params.saw_non_finite);
  launch(call,
         up.input.elements.dtype == DType::f16 ? quad_kernel<Half, Upper, Downer> : quad_kernel<float, Upper, Downer>,
         Grid{ceil_div(warps, kWarps) * params.segments, kThreads}.with_pdl(may_spoil), problem, params, partial);
  if (may_spoil) redo_non_finite(problem, PieceLayout::rows, params.saw_non_finite, call);
  partial.finish(problem, may_spoil, call);
  planar.finish(call);
}

template <typename Upper, int Down>
void run_with_upper(const Planar& planar, Call& call) {
  if constexpr (Down == 2) {
    if (!planar.problem().down.separable) return run<Upper, DenseDown>(planar, call);
  }
  run<Upper, SeparableDown<Down>>(planar, call);
}

}  // namespace

void filter_by_strips(const Planar& planar, Call& call) {
  with_factors(planar.problem(), [&](auto up, auto down) {
    if constexpr (up == 2) {
      if (!planar.problem().up.separable) return run_with_upper<DenseUp, down>(planar, call);
    }
    run_with_upper<SeparableUp<up>, down>(planar, call);
  });
}

}  // namespace fatops::detail::filtered
