#include "fatops/normalize_rows.h"

#include "core/checks.h"
#include "core/layout.h"
#include "normalize_rows/problem.h"

namespace fatops {

using namespace detail;
using normalization::PerChannel;

namespace {

void check_features(const View& features) {
  Operand("features", features).floating().rank(2, "[rows, C]");
  expect_in_range("the channels of features", features.sizes[1], 0, 1 << 30);
}

PerChannel per_channel(const Operand& operand, const View& view, const View& features) {
  operand.floating().shape({features.sizes[1]}).on(features.device);
  return {any_floats(view), view.strides[0]};
}

PerChannel optional_input(const char* name, const View& view, const View& features) {
  return per_channel(Operand::optional(name, view), view, features);
}

PerChannel optional_output(const char* name, const View& view, const View& features) {
  return per_channel(Operand::optional(name, view).writable(), view, features);
}

normalization::Statistics checked_statistics(const ChannelStatistics& given, const View& features) {
  return {per_channel(Operand("mean", given.mean), given.mean, features),
          per_channel(Operand("variance", given.variance), given.variance, features),
          optional_input("weight", given.weight, features), optional_input("bias", given.bias, features)};
}

// All but the features' address, which a call may stage.
normalization::Problem checked_problem(const View& features, const normalization::Statistics& statistics,
                                       double epsilon, bool from_batch, Activation activation, double slope) {
  if (!(epsilon >= 0)) reject("epsilon must be at least 0, got ", epsilon);
  if (activation != Activation::linear && activation != Activation::relu && activation != Activation::lrelu)
    reject("activation must be linear, relu or lrelu, got number ", static_cast<int>(activation));
  if (activation == Activation::lrelu && !(slope >= 0)) reject("negative_slope must be at least 0, got ", slope);
  const auto channels = static_cast<int>(features.sizes[1]);
  const int64_t rows = channels > 0 ? features.sizes[0] : 0;
  return {features.dtype, rows, channels, nullptr, statistics, epsilon, from_batch, activation, slope};
}

const void* rows_in(Call& call, const View& view) { return view.present() ? call.input(view).data : nullptr; }
void* rows_out(Call& call, const View& view) { return view.present() ? call.output(view).data : nullptr; }

// Such as a range of the columns of a wider array, which is what the gradient of a concatenation gives.
bool has_aligned_rows(const View& view) {
  constexpr int kVectorBytes = 16;
  return view.strides[1] == 1 && is_aligned(view.data, kVectorBytes) &&
         view.strides[0] * size_of(view.dtype) % kVectorBytes == 0;
}

Status run_forward(const char* function, normalization::Forward& problem, const View& features, const View& residual,
                   const View& output, const Context& context) {
  Operand::optional("residual", residual).like(features);
  Operand::optional("output", output).like(features).writable();
  Call call(function, Operator::sparse_conv, features, context);
  problem.features = rows_in(call, features);
  problem.residual = rows_in(call, residual);
  problem.output = rows_out(call, output);
  return call.run([&](auto isa) { normalization::forward_cpu<isa>(problem, call); },
                  [&] { normalization::forward_cuda(problem, call); });
}

Status normalize(const char* function, const View& features, const ChannelStatistics& statistics,
                 const NormEpilogue& epilogue, const View& output, const Context& context) {
  return guarded(function, [&] {
    check_features(features);
    normalization::Forward problem{};
    static_cast<normalization::Problem&>(problem) =
        checked_problem(features, checked_statistics(statistics, features), statistics.epsilon, false,
                        epilogue.activation, epilogue.negative_slope);
    Operand("output", output).floating();
    return run_forward(function, problem, features, epilogue.residual, output, context);
  });
}

}  // namespace

Status normalize_rows(const View& features, const ChannelStatistics& statistics, const View& output,
                      const Context& context) {
  return normalize(__func__, features, statistics, {}, output, context);
}

Status normalize_rows_fused(const View& features, const ChannelStatistics& statistics, const NormEpilogue& epilogue,
                            const View& output, const Context& context) {
  return normalize(__func__, features, statistics, epilogue, output, context);
}

Status batch_norm_rows(const View& features, const BatchNormLayer& layer, const NormEpilogue& epilogue,
                       const View& statistics, const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    check_features(features);
    normalization::Statistics given{
        {}, {}, optional_input("weight", layer.weight, features), optional_input("bias", layer.bias, features)};
    if (layer.frozen) {
      given.mean = per_channel(Operand("running_mean", layer.running_mean), layer.running_mean, features);
      given.variance =
          per_channel(Operand("running_variance", layer.running_variance), layer.running_variance, features);
    }
    Operand("statistics", statistics)
        .dtype(accumulator_dtype(features.dtype))
        .shape({4, features.sizes[1]})
        .on(features.device)
        .writable();
    Operand::optional("batches", layer.batches).dtype(DType::i64).on(features.device);
    if (layer.batches.present() && layer.batches.count() != 1)
      reject("batches must have one element, got shape ", shape_text(layer.batches));
    normalization::Forward problem{};
    static_cast<normalization::Problem&>(problem) =
        checked_problem(features, given, layer.epsilon, !layer.frozen, epilogue.activation, epilogue.negative_slope);
    problem.saved = checked_statistics(unpack_statistics(statistics, 0), features);
    if (!layer.frozen) {
      problem.running_mean = optional_output("running_mean", layer.running_mean, features);
      problem.running_variance = optional_output("running_variance", layer.running_variance, features);
      problem.batches = layer.batches.present() ? static_cast<int64_t*>(layer.batches.data) : nullptr;
      problem.momentum = layer.momentum;
    }
    return run_forward(function, problem, features, epilogue.residual, output, context);
  });
}

Status batch_norm_rows_backward(const View& grad_output, const BatchNormSaved& saved,
                                const BatchNormGradients& gradients, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    const View& features = saved.features;
    check_features(features);
    Operand("grad_output", grad_output).like(features);
    Operand::optional("output", saved.output).like(features);
    Operand::optional("grad_features", gradients.features).like(features).writable();
    Operand::optional("grad_residual", gradients.residual).like(features).writable();
    const bool activates = saved.activation != Activation::linear;
    if (activates && gradients.residual.present() && !saved.output.present())
      reject("output must be given if there is both a residual and an activation, got none");
    normalization::Problem shared =
        checked_problem(features, checked_statistics(saved.statistics, features), saved.statistics.epsilon,
                        !saved.frozen, saved.activation, saved.negative_slope);
    const PerChannel grad_weight = optional_output("grad_weight", gradients.weight, features);
    const PerChannel grad_bias = optional_output("grad_bias", gradients.bias, features);

    Call call(function, Operator::sparse_conv, features, context);
    shared.features = rows_in(call, features);
    const bool is_in_place = has_aligned_rows(grad_output);
    const normalization::Backward problem{shared,
                                          is_in_place ? grad_output.data : rows_in(call, grad_output),
                                          is_in_place ? grad_output.strides[0] : shared.channels,
                                          activates ? rows_in(call, saved.output) : nullptr,
                                          rows_out(call, gradients.features),
                                          rows_out(call, gradients.residual),
                                          grad_weight,
                                          grad_bias};
    return call.run([&](auto isa) { normalization::backward_cpu<isa>(problem, call); },
                    [&] { normalization::backward_cuda(problem, call); });
  });
}

}  // namespace fatops
