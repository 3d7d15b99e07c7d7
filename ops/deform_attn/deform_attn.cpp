#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "core/layout.h"
#include "deform_attn/problem.h"

namespace fatops {
namespace {

using namespace detail;
using namespace detail::deform_attn;

void check_table(const char* name, const View& table, std::initializer_list<int64_t> shape, Device device) {
  Operand::optional(name, table).integer().shape(shape).on(table.device.is_cuda() ? device : Device::cpu());
}

DeviceTable device_table(const View& table) {
  if (!table.present() || !table.device.is_cuda()) return {};
  return {table.data, table.dtype == DType::i64, table.strides[0], table.strides[1]};
}

// Takes the host tables' values, and checks whatever can be checked without reading the device.
void read_levels(const DeformAttnInputs& inputs, Problem& problem) {
  const View& shapes = inputs.spatial_shapes;
  const View& starts = inputs.level_starts;
  problem.device_shapes = device_table(shapes);
  problem.device_starts = device_table(starts);
  problem.running_starts = !starts.present();
  problem.must_cover = problem.running_starts || inputs.levels_cover_value;
  const bool host_shapes = !shapes.device.is_cuda();
  const bool host_starts = starts.present() && !starts.device.is_cuda();
  int64_t covered = 0;
  for (int index = 0; index < problem.level_count; ++index) {
    const int64_t height = host_shapes ? host_integer(shapes, index * shapes.strides[0]) : 0;
    const int64_t width = host_shapes ? host_integer(shapes, index * shapes.strides[0] + shapes.strides[1]) : 0;
    const int64_t start = host_starts              ? host_integer(starts, index * starts.strides[0])
                          : problem.running_starts ? covered
                                                   : 0;
    if (!level_fits(height, width, start, problem.pixels)) {
      reject("spatial_shapes and level_starts must put every level inside value's ", problem.pixels,
             " pixels, got level ", index, " of ", height, " x ", width, " from pixel ", start);
    }
    covered += height * width;
    Level& level = problem.levels[index];
    level.height = static_cast<int>(height);
    level.width = height == 0 ? 0 : static_cast<int>(width);
    level.start = static_cast<int>(start);
  }
  if (host_shapes && problem.must_cover && covered != problem.pixels) {
    reject("spatial_shapes must cover value's ", problem.pixels, " pixels",
           problem.running_starts ? " when there are no level_starts" : "", ", got ", covered);
  }
}

void read_points(const DeformAttnInputs& inputs, Problem& problem) {
  const View& counts = inputs.points_per_level;
  const int64_t batch = problem.batch;
  const bool fused = inputs.reference_points.present();
  const Operand locations(fused ? "the offsets in locations" : "locations", inputs.locations);
  locations.floating().on(inputs.value.device);
  if (counts.present()) {
    Operand("points_per_level", counts).integer().shape({problem.level_count}).on(Device::cpu());
    locations.rank(5, "[N, Q, M, T, 2] with points_per_level").shape({batch, kAnySize, problem.heads, kAnySize, 2});
  } else {
    locations.rank(6, "[N, Q, M, L, P, 2]").shape({batch, kAnySize, problem.heads, problem.level_count, kAnySize, 2});
  }
  View per_sample = inputs.locations;
  --per_sample.rank;
  Operand(fused ? "the logits in weights" : "weights", inputs.weights)
      .floating()
      .shape_of(per_sample)
      .on(inputs.value.device);
  expect_in_range("the number of queries", per_sample.sizes[1], 0, kMaxQueries);
  problem.queries = static_cast<int>(per_sample.sizes[1]);

  for (int level = 0; level < problem.level_count; ++level) {
    const int64_t points = counts.present() ? host_integer(counts, level * counts.strides[0]) : per_sample.sizes[4];
    expect_in_range("the points of a level", points, 0, kMaxPointsPerHead - problem.points);
    problem.levels[level].points = static_cast<int>(points);
    problem.points += static_cast<int>(points);
    problem.first_points[level + 1] = problem.points;
  }
  const int each = problem.levels[0].points;
  const auto has_each = [&](const Level& level) { return level.points == each; };
  if (each > 0 && problem.points <= 1 << Problem::kLevelShift / 2 &&
      std::all_of(problem.levels, problem.levels + problem.level_count, has_each)) {
    problem.level_multiplier = ceil_div(1 << Problem::kLevelShift, each);
  }
  if (counts.present() && problem.points != per_sample.sizes[3]) {
    reject("points_per_level must sum to the ", per_sample.sizes[3], " points of locations, got ", problem.points);
  }
}

void read_references(const DeformAttnInputs& inputs, Problem& problem) {
  const View& references = inputs.reference_points;
  if (!references.present()) return;
  Operand("reference_points", references)
      .floating()
      .shape({problem.batch, problem.queries, kAnySize, kAnySize})
      .on(inputs.value.device);
  if ((references.sizes[2] != 1 && references.sizes[2] != problem.level_count) ||
      (references.sizes[3] != 2 && references.sizes[3] != 4)) {
    reject("reference_points must have shape [N, Q, ", problem.level_count, " or 1, 2 or 4], got ",
           shape_text(references));
  }
  problem.reference_levels = static_cast<int>(references.sizes[2]);
  problem.reference_size = static_cast<int>(references.sizes[3]);
  if (!std::isfinite(inputs.box_scale)) reject("box_scale must be finite, got ", inputs.box_scale);
  problem.box_scale = inputs.box_scale;
}

Problem check_inputs(const DeformAttnInputs& inputs) {
  const View& value = inputs.value;
  Operand("value", value).floating().rank(4, "[N, S, M, D]");
  expect_in_range("value's pixels S", value.sizes[1], 0, kMaxPixels);
  expect_in_range("value's M * D", greater<int64_t>(value.sizes[2], 1) * greater<int64_t>(value.sizes[3], 1), 0,
                  kMaxPixelChannels);
  Operand("spatial_shapes", inputs.spatial_shapes).rank(2, "[L, 2]");
  const int64_t levels = inputs.spatial_shapes.sizes[0];
  expect_in_range("the number of levels in spatial_shapes", levels, 0, kMaxLevels);
  check_table("spatial_shapes", inputs.spatial_shapes, {levels, 2}, value.device);
  check_table("level_starts", inputs.level_starts, {levels}, value.device);

  Problem problem{};
  problem.batch = value.sizes[0];
  problem.pixels = static_cast<int>(value.sizes[1]);
  problem.heads = static_cast<int>(value.sizes[2]);
  problem.channels = static_cast<int>(value.sizes[3]);
  problem.level_count = static_cast<int>(levels);
  problem.dtype = value.dtype;
  problem.discrete = inputs.discrete;
  read_points(inputs, problem);
  read_levels(inputs, problem);
  read_references(inputs, problem);
  return problem;
}

Operand check_like_output(const char* name, const View& view, const Problem& problem, Device device) {
  return Operand(name, view).floating().shape({problem.batch, problem.queries, problem.pixel_pitch()}).on(device);
}

bool has_elements(const DeformAttnGradients& gradients) {
  return gradients.value.count() > 0 || gradients.locations.count() > 0 || gradients.weights.count() > 0 ||
         gradients.reference_points.count() > 0;
}

void bind_inputs(const DeformAttnInputs& inputs, Call& call, Problem& problem) {
  problem.value = call.input(inputs.value).data;
  problem.locations = any_floats(call.input(inputs.locations));
  problem.weights = any_floats(call.input(inputs.weights));
  problem.references = any_floats(call.input(inputs.reference_points));
}

}  // namespace

namespace detail::deform_attn {

void check_gradient(const char* name, const View& gradient, const View& operand) {
  if (!gradient.present()) return;
  if (!operand.present()) reject(name, " must be absent when its operand is, got shape ", shape_text(gradient));
  Operand(name, gradient).floating().shape_of(operand).on(operand.device).writable();
}

Status run_forward(const Problem& problem, void* output, Call& call) {
  return call.run([&](auto isa) { forward_cpu<isa>(problem, output, call); },
                  [&] { forward_cuda(problem, output, call); });
}

Status run_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  return call.run([&](auto isa) { backward_cpu<isa>(problem, gradients, call); },
                  [&] { backward_cuda(problem, gradients, call); });
}

}  // namespace detail::deform_attn

Status ms_deformable_im2col(const DeformAttnInputs& inputs, const View& output, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = check_inputs(inputs);
    check_like_output("output", output, problem, inputs.value.device).dtype(problem.dtype).writable();
    if (output.count() == 0) problem.batch = 0;  // Empty operands can have billions of heads to loop over.

    Call call(function, Operator::deform_attn, inputs.locations, context);
    bind_inputs(inputs, call, problem);
    return run_forward(problem, call.output(output).data, call);
  });
}

Status ms_deformable_col2im(const DeformAttnInputs& inputs, const View& output, const View& grad_output,
                            const DeformAttnGradients& gradients, const Context& context) {
  return guarded(__func__, [&, function = __func__] {
    Problem problem = check_inputs(inputs);
    const bool fused = inputs.reference_points.present();
    check_like_output("grad_output", grad_output, problem, inputs.value.device);
    if (fused) check_like_output("output", output, problem, inputs.value.device);
    check_gradient("gradients.value", gradients.value, inputs.value);
    check_gradient("gradients.locations", gradients.locations, inputs.locations);
    check_gradient("gradients.weights", gradients.weights, inputs.weights);
    check_gradient("gradients.reference_points", gradients.reference_points, inputs.reference_points);
    if (!has_elements(gradients)) problem.batch = 0;

    Call call(function, Operator::deform_attn, inputs.locations, context);
    bind_inputs(inputs, call, problem);
    Gradients bound{};
    bound.grad_output = call.input(grad_output, problem.dtype).data;
    bound.output = fused ? call.input(output, problem.dtype).data : nullptr;
    bound.value = gradients.value.count() > 0 ? call.output(gradients.value, problem.dtype).data : nullptr;
    bound.locations = any_floats(call.output(gradients.locations));
    bound.weights = any_floats(call.output(gradients.weights));
    bound.references = any_floats(call.output(gradients.reference_points));
    if (bound.references) {
      bound.raw_locations = call.scratch_bytes(inputs.locations.count(), size_of(accumulator_dtype(problem.dtype)));
    }
    return run_backward(problem, bound, call);
  });
}

}  // namespace fatops
