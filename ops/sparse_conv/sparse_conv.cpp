#include "fatops/sparse_conv.h"

#include "core/checks.h"
#include "core/copy.h"
#include "core/layout.h"
#include "sparse_conv/layer.h"
#include "sparse_conv/plan.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::convolution;

constexpr int64_t kMaxChannels = 1 << 15;
constexpr int64_t kMaxVolume = 1 << 20;

const int32_t* indices(const char* name, const View& view, std::initializer_list<int64_t> shape, Device device) {
  Operand(name, view).dtype(DType::i32).shape(shape).on(device).contiguous();
  return static_cast<const int32_t*>(view.data);
}

void check_sizes(const View& features, int64_t output_rows, int64_t volume, int64_t out_channels) {
  expect_in_range("the rows of features", features.sizes[0], 0, kMaxPoints);
  expect_in_range("the rows of the output", output_rows, 0, kMaxPoints);
  expect_in_range("weight's K", volume, 1, kMaxVolume);
  expect_in_range("weight's C_in", features.sizes[1], 0, kMaxChannels);
  expect_in_range("weight's C_out", out_channels, 0, kMaxChannels);
}

// Returns the number of output rows.
int64_t check_operands(const View& features, const View& weight, const KernelMap& map) {
  Operand("features", features).floating().rank(2, "[rows, C_in]");
  Operand("map.forward.neighbors", map.forward.neighbors).rank(2, "[output rows, K]");
  const int64_t rows = map.forward.neighbors.sizes[0], volume = map.forward.neighbors.sizes[1];
  Operand("weight", weight)
      .floating()
      .rank(3, "[K, C_in, C_out]")
      .shape({volume, features.sizes[1], kAnySize})
      .on(features.device);
  check_sizes(features, rows, volume, weight.sizes[2]);
  if (map.backward.neighbors.present())
    Operand("features", features).shape({map.backward.neighbors.sizes[0], kAnySize});
  return rows;
}

void check_result(const View& features, int64_t rows, int64_t channels, const Epilogue& epilogue, const View& output) {
  Operand::optional("bias", epilogue.bias).floating().shape({channels}).on(features.device);
  Operand("output", output).dtype(features.dtype).shape({rows, channels}).on(features.device).writable();
  Operand::optional("residual", epilogue.residual).like(output);
  const Activation activation = epilogue.activation;
  if (activation != Activation::linear && activation != Activation::relu && activation != Activation::lrelu)
    reject("activation must be linear, relu or lrelu, got number ", static_cast<int>(activation));
}

int32_t* checked_schedule(const char* name, const View& tiles, Device device) {
  Operand(name, tiles).dtype(DType::i32).shape({kSparseConvScheduleSize}).on(device).contiguous();
  return static_cast<int32_t*>(tiles.data);
}

// The dtype in which the kernels take their operands.
DType working_dtype(DType dtype, Device device) { return device.is_cuda() ? dtype : accumulator_dtype(dtype); }

// A copy in the working dtype that has first been rounded to `dtype`, so that every device multiplies the same numbers.
const void* rounded_input(Call& call, const View& view, DType dtype, DType working) {
  return call.input(view.dtype == dtype ? view : call.input(view, dtype), working).data;
}

// Whether the kernels can take `view` as a `Matrix` of `dtype` with no copy.
bool is_matrix(const View& view, DType dtype) {
  const bool has_pitch = view.strides[0] >= view.sizes[1] && view.strides[0] < INT32_MAX / size_of(dtype);
  return view.dtype == dtype && (view.sizes[1] <= 1 || view.strides[1] == 1) && (view.sizes[0] <= 1 || has_pitch);
}

Matrix as_matrix(const View& view) {
  const int64_t pitch = view.sizes[0] > 1 ? view.strides[0] : view.sizes[1];
  const uintptr_t ends = reinterpret_cast<uintptr_t>(view.data) | (pitch | view.sizes[1]) * size_of(view.dtype);
  return {view.data, static_cast<int>(pitch), 1 << __builtin_ctzll(ends | kChunkBytes)};
}

Matrix input_matrix(const View& view, DType dtype, Call& call) {
  return as_matrix(is_matrix(view, dtype) ? view : call.input(view, dtype));
}

// A dense product, until it is given a table. `b` is [volume, k, n], and is rounded to `dtype`.
GatherProblem describe_gemm(const View& a, const View& b, const View& d, DType dtype, Call& call) {
  const DType working = working_dtype(dtype, a.device);
  GatherProblem gather{};
  gather.m = static_cast<int>(d.sizes[0]);
  gather.n = static_cast<int>(b.sizes[2]);
  gather.k = static_cast<int>(b.sizes[1]);
  gather.volume = static_cast<int>(b.sizes[0]);
  gather.a_rows = static_cast<int>(a.sizes[0]);
  gather.a = input_matrix(a, working, call);
  if (!a.device.is_cuda()) gather.b = rounded_input(call, b, dtype, working);
  if (d.count() > 0) gather.d = as_matrix(is_matrix(d, working) ? d : call.output(d, working));
  return gather;
}

void add_table(const NeighborTable& table, Device device, GatherProblem& gather) {
  gather.neighbors = indices("the map's neighbors", table.neighbors, {gather.m, gather.volume}, device);
  gather.order = indices("the map's order", table.order, {gather.m}, device);
  gather.mirrored = table.mirrored;
}

// `weight` is the layer's, as [K, C_in, C_out].
Problem describe_forward(const Layer& layer, const View& weight, Call& call) {
  const View& features = layer.features;
  const Epilogue& epilogue = layer.epilogue;
  const DType working = working_dtype(features.dtype, features.device);
  Problem problem{working, describe_gemm(features, weight, layer.output, features.dtype, call), {}, weight};
  problem.follows_layer = layer.follows_layer;
  problem.gather.epilogue = {any_floats(call.input(epilogue.bias)),
                             epilogue.residual.present() ? input_matrix(epilogue.residual, working, call) : Matrix{},
                             epilogue.activation, epilogue.negative_slope};
  return problem;
}

WeightProblem describe_weight(const View& features, const View& grad_output, const void* grad_data,
                              const KernelMap& map, const SparseConvGradients& gradients, Call& call) {
  WeightProblem problem{};
  problem.dtype = working_dtype(features.dtype, features.device);
  problem.feature_rows = static_cast<int>(features.sizes[0]);
  problem.grad_rows = static_cast<int>(grad_output.sizes[0]);
  problem.volume = static_cast<int>(map.forward.neighbors.sizes[1]);
  problem.in_channels = static_cast<int>(features.sizes[1]);
  problem.out_channels = static_cast<int>(grad_output.sizes[1]);
  problem.grad = grad_data;
  problem.grad_bias = any_floats(call.output(gradients.bias));
  if (gradients.weight.count() == 0) return problem;
  problem.inputs = indices("map.pairs.inputs", map.pairs.inputs, {problem.volume, kAnySize}, features.device);
  expect_in_range("the capacity of map.pairs", map.pairs.inputs.sizes[1], 0, kMaxPoints);
  problem.capacity = static_cast<int>(map.pairs.inputs.sizes[1]);
  problem.outputs =
      indices("map.pairs.outputs", map.pairs.outputs, {problem.volume, problem.capacity}, features.device);
  problem.counts = indices("map.pairs.counts", map.pairs.counts, {problem.volume}, features.device);
  problem.features = call.input(features, problem.dtype).data;
  problem.grad_weight = any_floats(call.output(gradients.weight));
  return problem;
}

Status run(const Problem& problem, Call& call) {
  return call.run([&](auto isa) { convolve_cpu<isa>(problem, call); }, [&] { convolve_cuda(problem, call); });
}

Status convolve(const char* function, const Layer& layer, const Context& context) {
  const auto& [features, weight, map, epilogue, schedule, output, follows_layer, max_partial_bytes] = layer;
  const int64_t rows = check_operands(features, weight, map);
  check_result(features, rows, weight.sizes[2], epilogue, output);
  expect_in_range("schedule.expected_rows", schedule.expected_rows, 0, kMaxPoints);
  int32_t* const tiles =
      schedule.tiles.present() ? checked_schedule("schedule.tiles", schedule.tiles, features.device) : nullptr;

  Call call(function, Operator::sparse_conv, features, context);
  Problem problem = describe_forward(layer, weight, call);
  add_table(map.forward, features.device, problem.gather);
  problem.expected_m = static_cast<int>(lesser(schedule.expected_rows, rows));
  problem.schedule = tiles;
  problem.max_partial_bytes = max_partial_bytes;
  return run(problem, call);
}

// [C_in, C_out] as the weight of a kernel of one offset.
View with_one_offset(const View& weight) {
  return {weight.data,
          weight.dtype,
          weight.device,
          3,
          {1, weight.sizes[0], weight.sizes[1]},
          {0, weight.strides[0], weight.strides[1]}};
}

Status multiply(const char* function, const Layer& layer, const Context& context) {
  const View &features = layer.features, &weight = layer.weight;
  Operand("features", features).floating().rank(2, "[rows, C_in]");
  Operand("weight", weight)
      .floating()
      .rank(2, "[C_in, C_out]")
      .shape({features.sizes[1], kAnySize})
      .on(features.device);
  check_sizes(features, features.sizes[0], 1, weight.sizes[1]);
  check_result(features, features.sizes[0], weight.sizes[1], layer.epilogue, layer.output);

  Call call(function, Operator::sparse_conv, features, context);
  return run(describe_forward(layer, with_one_offset(weight), call), call);
}

}  // namespace

Status detail::convolution::run_layer(const char* function, const Layer& layer, const Context& context) {
  return (layer.map.forward.neighbors.present() ? convolve : multiply)(function, layer, context);
}

Status sparse_conv(const View& features, const View& weight, const View& bias, const KernelMap& map, const View& output,
                   const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    return convolve(function, {features, weight, map, {bias}, {}, output}, context);
  });
}

Status sparse_conv_relu(const View& features, const View& weight, const View& bias, const KernelMap& map,
                        const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    return convolve(function, {features, weight, map, {bias, {}, Activation::relu}, {}, output}, context);
  });
}

Status sparse_conv_fused(const View& features, const View& weight, const KernelMap& map, const Epilogue& epilogue,
                         const SparseConvSchedule& schedule, const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    return convolve(function, {features, weight, map, epilogue, schedule, output}, context);
  });
}

Status linear_rows(const View& features, const View& weight, const Epilogue& epilogue, const View& output,
                   const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    return multiply(function, {features, weight, {}, epilogue, {}, output}, context);
  });
}

Status schedule_sparse_conv(const NeighborTable& table, const View& tiles, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const View& neighbors = table.neighbors;
    Operand("table.neighbors", neighbors).rank(2, "[rows, K]");
    expect_in_range("the rows of table.neighbors", neighbors.sizes[0], 0, kMaxPoints);
    expect_in_range("table.neighbors' K", neighbors.sizes[1], 1, kMaxVolume);
    int32_t* const schedule = checked_schedule("tiles", tiles, neighbors.device);
    GatherProblem gather{};
    gather.m = static_cast<int>(neighbors.sizes[0]);
    gather.volume = static_cast<int>(neighbors.sizes[1]);
    gather.a_rows = kMaxPoints;
    add_table(table, neighbors.device, gather);

    Call call(function, Operator::sparse_conv, neighbors, context);
    return call.run([&](auto) { static_cast<void>(call.start("nothing")); },
                    [&] { schedule_cuda(gather, schedule, call); });
  });
}

Status pack_sparse_conv_weight(const View& weight, DType dtype, void* storage, View* packed, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Operand("weight", weight).floating();
    if (weight.rank != 2) Operand("weight", weight).rank(3, "[K, C_in, C_out] or [C_in, C_out]");
    if (packed == nullptr) reject("packed must point to a view, got a null pointer");
    View result = dense_view(storage, dtype, weight.device, weight.sizes, weight.rank);
    Operand("storage", result).floating();
    if (!is_aligned(storage, kChunkBytes)) reject("storage must be aligned to 16 bytes, got another address");

    Call call(function, Operator::sparse_conv, weight, context);
    const bool is_k_major = weight.device.is_cuda() &&
                            choose_math(dtype, call.allows_tf32(), call.gpu(), call.refusals()) != Math::portable;
    const int last = weight.rank - 1;
    if (is_k_major) result = swap_axes(row_major(swap_axes(result, last - 1, last)), last - 1, last);
    const auto copy = [&](auto...) {
      if (call.start(is_k_major ? "C_in contiguous" : "row-major")) copy_elements(weight, result, call);
    };
    const Status status = call.run(copy, copy);
    *packed = result;
    return status;
  });
}

Status sparse_conv_backward(const View& features, const View& weight, const KernelMap& map, const View& grad_output,
                            const SparseConvGradients& gradients, const Context& context) {
  return run_layer_backward(features, weight, map, grad_output, {}, gradients, context);
}

Status detail::convolution::run_layer_backward(const View& features, const View& weight, const KernelMap& map,
                                               const View& grad_output, const View& addend,
                                               const SparseConvGradients& gradients, const Context& context) {
  const char* const function = "sparse_conv_backward";
  return guarded(function, [&] {
    const int64_t rows = check_operands(features, weight, map);
    const Device device = features.device;
    Operand("grad_output", grad_output).floating().shape({rows, weight.sizes[2]}).on(device);
    Operand::optional("gradients.features", gradients.features).floating().shape_of(features).on(device).writable();
    Operand::optional("addend", addend).like(features);
    Operand::optional("gradients.weight", gradients.weight).floating().shape_of(weight).on(device).writable();
    Operand::optional("gradients.bias", gradients.bias).floating().shape({weight.sizes[2]}).on(device).writable();

    Call call(function, Operator::sparse_conv, features, context);
    const void* grad = rounded_input(call, grad_output, features.dtype, working_dtype(features.dtype, features.device));
    Problem problem{working_dtype(features.dtype, features.device),
                    {},
                    describe_weight(features, grad_output, grad, map, gradients, call),
                    swap_axes(weight, 1, 2)};
    if (gradients.features.present()) {
      const View rounded = dense_view(grad, problem.dtype, device, grad_output.sizes, 2);
      problem.gather = describe_gemm(rounded, problem.b, gradients.features, features.dtype, call);
      add_table(map.backward, device, problem.gather);
      if (addend.present()) problem.gather.epilogue.residual = input_matrix(addend, problem.dtype, call);
    }
    return run(problem, call);
  });
}

}  // namespace fatops
