// The forward pass's launcher, and its kernels for every image and dtype.
#include "core/cuda/marker.cuh"
#include "deform_conv/sampling.cuh"
#include "sparse_conv/cublas.h"
#include "sparse_conv/portable_gemm.cuh"
#include "sparse_conv/tuning.h"

namespace fatops::detail {

template const void* marker_kernel<Operator::deform_conv>();

namespace deformable {

using convolution::kPortableThreads;
using convolution::kPortableTileM;

constexpr int kDirectThreads = 128;

// For groups of fewer channels than a chunk, as in a stem or a depthwise layer. It needs no workspace.
template <typename T, int Outputs>
__global__ void __launch_bounds__(kDirectThreads) direct_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm) {
  const ForwardGemm::Tile tile = gemm.tile(blockIdx.x, kDirectThreads, Outputs);
  const int row = tile.first_row + block_thread();
  if (row < gemm.sampler.shape.out_pixels())
    gemm.sampler.compute_directly<T, Outputs>(gemm.strips[row], tile.group, tile.first_column);
}

// `gemm.weight` is [groups, K, padded N]. A thread samples two adjacent chunks of one row of each stage.
template <typename T, int N>
__global__ void __launch_bounds__(kPortableThreads)
    portable_forward_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm) {
  using Real = Accumulator<T>;
  using Gemm = convolution::PortableGemm<T, N, false>;
  constexpr int kStageChunks = convolution::kTileK<T> / kPerVector<T>;
  constexpr int kOwnChunks = kPortableTileM * kStageChunks / kPortableThreads;
  __shared__ typename Gemm::Stages stages;
  const Sampler& sampler = gemm.sampler;
  const Shape& shape = sampler.shape;
  const ForwardGemm::Tile tile = gemm.tile(blockIdx.x, kPortableTileM, N);
  const int line = block_thread() * kOwnChunks / kStageChunks, first_own = block_thread() * kOwnChunks % kStageChunks;
  const OutputPixel at = gemm.strips[min(tile.first_row + line, shape.out_pixels() - 1)];
  const int width = gemm.tiles_n * N, depth = gemm.order.chunks * kPerVector<T>;
  const convolution::Matrix weight =
      convolution::dense_matrix<T>(static_cast<const T*>(gemm.weight) + int64_t{tile.group} * depth * width, width);

  Gemm products;
  Sample<Real> sample;
  int k = 0, unit = -1;
  products.mainloop(stages, ceil_div(gemm.order.chunks, kStageChunks), [&](auto& stage) {
    stage.b.load(weight, width, tile.first_column,
                 [&](int row) { return k * kPerVector<T> + row < depth ? k * kPerVector<T> + row : -1; });
    FATOPS_KEEP_LOOP
    for (int own = first_own; own < first_own + kOwnChunks; ++own) {
      const DepthOrder::Place place = gemm.order[k + own];
      if (place.unit != unit)
        sample =
            k + own < gemm.order.chunks ? sampler.locate<Real>(at, gemm.tap_of(tile.group, place)) : Sample<Real>{};
      unit = place.unit;
      gemm.chunk_of<T>(sample, at.item, tile.group, place).store(&stage.a.elements[line][own * kPerVector<T>]);
    }
    k += kStageChunks;
  });

  // The stages are free by now, but `for_each_quad` may use them.
  __shared__ Real bias[N];
  __shared__ T* rows[kPortableTileM];
  const int outputs = shape.group_outputs(), first_output = tile.group * outputs + tile.first_column;
  const int columns = outputs - tile.first_column;
  if (const Planes& given = sampler.given.bias; block_thread() < min(N, columns))
    bias[block_thread()] = given ? given.elements.load<Real>(given.at(first_output + block_thread(), 0, 0)) : 0;
  if (first_own == 0)
    rows[line] = tile.first_row + line < shape.out_pixels() ? sampler.output_element<T>(at, first_output) : nullptr;
  __syncthreads();
  products.for_each_quad(stages, [&](int quad, const Real(&values)[convolution::kQuad]) {
    T* const row = rows[Gemm::row_of(quad)];
#pragma unroll
    for (int index = 0; index < convolution::kQuad; ++index) {
      const int column = Gemm::column_of(quad) + index;
      if (row != nullptr && column < columns)
        row[column * sampler.output.channel_stride] = narrow<T>(values[index] + bias[column]);
    }
  });
}

constexpr int kRoundThreads = 256;

// Some output pixels in a row, for cuBLAS. Each of these kernels has a thread for each of `across` things of each
// pixel.
struct ForwardRound {
  int first;
  Divisor pixels;
  Divisor across;
};

// Writes the columns, [pixel, group, K], a chunk for each thread.
template <typename T>
__global__ void __launch_bounds__(kRoundThreads)
    im2col_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm, const ForwardRound round, const Divisor depth,
                  T* columns) {
  if (global_thread() >= int64_t{round.pixels.value()} * round.across.value()) return;
  auto row = static_cast<int>(global_thread());
  int group = round.across.split(row);
  const DepthOrder::Place place = gemm.order[depth.split(group)];
  const OutputPixel at = gemm.strips[round.first + row];
  const auto sample = gemm.sampler.locate<Accumulator<T>>(at, gemm.tap_of(group, place));
  gemm.chunk_of<T>(sample, at.item, group, place).store(columns + global_thread() * kPerVector<T>);
}

// Adds the bias to the sums, [output channel, pixel], and stores them.
template <typename Real>
__global__ void __launch_bounds__(kRoundThreads)
    store_sums_kernel(const FATOPS_GRID_CONSTANT ForwardGemm gemm, const ForwardRound round, const Real* sums,
                      const int pitch) {
  if (global_thread() >= int64_t{round.pixels.value()} * round.across.value()) return;
  const Planes &output = gemm.sampler.output, &bias = gemm.sampler.given.bias;
  auto slower = static_cast<int>(global_thread());
  const bool is_planar = output.channel_stride != 1;
  const int faster = is_planar ? round.pixels.split(slower) : round.across.split(slower);
  const int row = is_planar ? faster : slower, channel = is_planar ? slower : faster;
  const OutputPixel at = gemm.strips[round.first + row];
  output.elements.store(
      output.at(at.item, channel, at.y * gemm.sampler.shape.out_width + at.x),
      sums[int64_t{channel} * pitch + row] + (bias ? bias.elements.load<Real>(bias.at(channel, 0, 0)) : 0));
}

namespace {

// Reserves its workspace when it is made, which belongs before `Call::start`. `gemm.weight` is [groups, N, K].
class CublasForward {
 public:
  CublasForward(const ForwardGemm& gemm, int round, Call& call)
      : gemm_(gemm),
        shape_(gemm.sampler.shape),
        round_(round),
        pitch_(round_up(round, 4)),
        columns_(call.scratch_bytes(int64_t{round} * shape_.taps, gemm.pixel_bytes)),
        sums_(
            call.scratch_bytes(int64_t{pitch_} * shape_.out_channels, size_of(accumulator_dtype(gemm.sampler.dtype)))),
        workspace_(call.scratch<char>(convolution::tuning::kCublasWorkspaceBytes)) {}

  void run(const Call& call) const {
    for (int first = 0; first < shape_.out_pixels(); first += round_) {
      with_float_type(gemm_.sampler.dtype, [&](auto type) {
        run_round<typename decltype(type)::Type>(first, lesser(round_, shape_.out_pixels() - first), call);
      });
    }
  }

 private:
  template <typename T>
  void run_round(int first, int count, const Call& call) const {
    const int chunks = gemm_.order.chunks, depth = chunks * kPerVector<T>, outputs = shape_.group_outputs();
    const auto grid_of = [&](int64_t across) { return grid_for(count * across, kRoundThreads); };
    const int64_t column_chunks = int64_t{chunks} * shape_.groups;
    launch(call, im2col_kernel<T>, grid_of(column_chunks), gemm_, {first, Divisor(count), Divisor(column_chunks)},
           Divisor(chunks), static_cast<T*>(columns_));
    const DType dtype = gemm_.sampler.dtype;
    convolution::cublas_products({outputs,
                                  count,
                                  depth,
                                  shape_.groups,
                                  {const_cast<void*>(gemm_.weight), depth, int64_t{outputs} * depth},
                                  {columns_, depth * shape_.groups, depth, true},
                                  {sums_, pitch_, int64_t{outputs} * pitch_},
                                  dtype,
                                  accumulator_dtype(dtype)},
                                 call.allows_tf32(), workspace_, convolution::tuning::kCublasWorkspaceBytes,
                                 call.stream());
    launch(call, store_sums_kernel<Accumulator<T>>, grid_of(shape_.out_channels), gemm_,
           {first, Divisor(count), Divisor(shape_.out_channels)}, static_cast<const Accumulator<T>*>(sums_), pitch_);
  }

  const ForwardGemm& gemm_;
  const Shape& shape_;
  int round_;
  int pitch_;
  void* columns_;
  void* sums_;
  void* workspace_;
};

void run_directly(ForwardGemm gemm, const Call& call) {
  constexpr int kOutputs = 4;
  const Shape& shape = gemm.sampler.shape;
  const bool is_depthwise = shape.group_outputs() == 1;
  gemm.tiles_n = ceil_div(shape.group_outputs(), kOutputs);
  const Grid grid{int64_t{ceil_div(shape.out_pixels(), kDirectThreads)} * shape.groups * gemm.tiles_n, kDirectThreads};
  with_float_type(gemm.sampler.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    launch(call, is_depthwise ? direct_forward_kernel<T, 1> : direct_forward_kernel<T, kOutputs>, grid, gemm);
  });
}

}  // namespace

void forward_cuda(const Problem& problem, Call& call) {
  const Shape& shape = problem.shape;
  const ForwardPlan plan =
      plan_forward(problem, call.allows_tf32(), call.gpu(), convolution::has_cublas, call.refusals());
  const Strips strips(shape, tuning::kStripWidth);
  if (plan.kernel == ForwardKernel::direct) {
    if (call.start(plan.name)) run_directly({Sampler(problem), strips, nullptr, 0, 0, {}, {}, nullptr, 0}, call);
    return;
  }
  using Form = PackedWeight::Form;
  const Form in_stages = plan.mainloop == ForwardMainloop::in_registers ? Form::fragments : Form::stages;
  const Form form = plan.kernel == ForwardKernel::tensor   ? in_stages
                    : plan.kernel == ForwardKernel::cublas ? Form::rows
                                                           : Form::transposed;
  Preparation work;
  work.images[0] = {problem.given.input, shape.batch, shape.channels, shape.area(), shape.segment, problem.dtype, call};
  work.weight = {problem, form, plan.span, plan.tile_n, call};
  work.bias = problem.given.bias;
  const Chunks chunks(shape, problem.dtype);
  const ForwardGemm gemm{Sampler(problem),           strips,           static_cast<const char*>(work.images[0].rows),
                         chunks.pixel * kChunkBytes, chunks.group,     Divisor(chunks.offset_group),
                         work.weight.order,          work.weight.data, plan.tiles_n};
  const auto starts = [&] {
    if (!call.start(plan.name) || shape.batch == 0) return false;
    prepare(work, problem.dtype, call);
    return true;
  };
  if (plan.kernel == ForwardKernel::cublas) {
    const CublasForward kernels(gemm, plan.round, call);
    if (starts()) kernels.run(call);
  } else if (plan.kernel == ForwardKernel::tensor) {
    const TensorForward kernels(plan, work, call);
    if (starts()) kernels.run(gemm, call);
  } else if (starts()) {
    with_float_type(problem.dtype, [&](auto type) {
      using T = typename decltype(type)::Type;
      launch(call, portable_forward_kernel<T, portable_tile_n(sizeof(T))>, {plan.tiles, kPortableThreads}, gemm);
    });
  }
}

}  // namespace deformable
}  // namespace fatops::detail
