// A frame's steps, once the sizes of its maps are known. They are all queued with no wait and one allocation.
#include <algorithm>
#include <cstring>

#include "coordinates/calls.h"
#include "core/checks.h"
#include "core/layout.h"
#include "sparse_conv/layer.h"
#include "sparse_network/arena.h"
#include "sparse_network/frame_maps.h"
#include "sparse_network/network.h"

namespace fatops::detail::network {
namespace {

// The arrays that the arena holds for a table, each built when a step first needs it.
enum class Part : uint8_t { links, orders, starts, entries, tiles };
constexpr size_t kParts = 5;

View some_columns(View view, int64_t first, int64_t count) {
  if (view.sizes[0] > 0) view.data = static_cast<char*>(view.data) + first * view.strides[1] * size_of(view.dtype);
  view.sizes[1] = count;
  return view;
}

// One column stands for all of them.
Matrix matrix_of(const View& view) {
  return {any_floats(view), view.strides[0], view.sizes[1] == 1 ? 0 : view.strides[1]};
}

// Whether a GPU takes all its operands as they lie.
bool needs_no_workspace(const convolution::Layer& layer) {
  constexpr int64_t kPerChunk = 8;
  const View &input = layer.features, &output = layer.output;
  return input.device.is_cuda() && size_of(input.dtype) == 2 && is_aligned(input.data, 16) &&
         input.sizes[1] % kPerChunk == 0 && input.strides[0] % kPerChunk == 0 && output.strides[1] == 1;
}

class Executor {
 public:
  Executor(const Network& network, const Frame& frame, NetworkOutput* outputs, Supplies& supplies)
      : network_(network),
        graph_(network.graph),
        frame_(frame),
        outputs_(outputs),
        supplies_(supplies),
        call_(supplies.function(), Operator::sparse_conv, frame.features, supplies.context()),
        maps_(graph_, frame, supplies, call_),
        arena_(graph_.values.size() + kParts * graph_.tables.size(), supplies.pool()) {}

  void run() {
    for (const int value : graph_.outputs) place_output(graph_.values[value]);
    go_through_steps();
    arena_.start(supplies_.array(DType::u8, {arena_.place()}).data);
    go_through_steps();
    if (!frame_.capacity.present()) return;
    for (const int value : graph_.outputs) seal_output(graph_.values[value]);
  }

 private:
  void go_through_steps() {
    is_built_.assign(kParts * graph_.tables.size(), false);
    follows_layer_ = false;
    for (const Step& step : graph_.steps) std::visit([&](const auto& work) { take(work, step.result); }, step.work);
  }

  // Each step first has its tables built, which are steps of the arena too, and only then asks for its arrays.

  void take(const Convolve& step, int result) {
    const bool is_scheduled = step.table != kNone && build_schedule(step.table);
    if (step.table != kNone) build_links(step.table);
    convolution::Layer layer{
        value(step.input),
        constant(step.weight),
        {step.table == kNone ? NeighborTable{} : neighbor_table(step.table), {}, {}},
        {constant(step.bias), step.residual == kNone ? View{} : value(step.residual), step.activation, step.slope},
        {is_scheduled ? tiles(step.table) : View{}},
        value(result),
        follows_layer_};
    // Split-K gets only what is free anyway, since all that it would like raises MinkUNet34C's peak on a scan from 42
    // to 60 MiB. That costs 0.3 ms on an H200, so a frame with a capacity, which is there for speed, gives it all.
    const bool saves_memory = !frame_.capacity.present();
    // The GPU is idle while the frame is planned, so the usual layer is not asked.
    if (saves_memory && arena_.is_planning() && needs_no_workspace(layer)) return arena_.plan_step(0);
    queue([&](const Context& context) {
      if (saves_memory)
        layer.max_partial_bytes = std::max<int64_t>(spare_bytes_ - convolution::kSplitKOverheadBytes, 0);
      return convolution::run_layer(supplies_.function(), layer, context);
    });
    follows_layer_ = layer.output.count() > 0;
  }

  void take(const Reduce& step, int result) {
    const bool scatters = step.direction == Direction::scatter;
    scatters ? build_groups(step.table) : build_links(step.table);
    const RowReduction how{scatters ? grouped_links(step.table) : RowLinks{links(step.table)}, step.direction,
                           step.reduction};
    const View input = value(step.input), output = value(result);
    queue([&](const Context& context) { return reduce_rows(input, constant(step.weight), how, output, {}, context); });
  }

  void take(const Pointwise& step, int result) {
    for (const Pointwise::Term& term : step.terms) {
      if (term.table != kNone) build_links(term.table);
    }
    Program program = program_into(value(result), step.channels, step.fold);
    for (const Pointwise::Term& term : step.terms) {
      Instruction instruction{term.function, {}, {}, 0};
      if (term.constant != kNone) {
        const View& row = network_.constants[term.constant];
        instruction.operand = {any_floats(row), 0, row.sizes[0] == 1 ? 0 : 1};
      } else if (term.value != kNone) {
        const View operand = value(term.value);
        instruction.operand = matrix_of(operand);
        instruction.operand_rows = operand.sizes[0];
      }
      if (term.table != kNone) {
        const View index = links(term.table);
        instruction.index = {index.data, index.dtype};
      }
      program.is_double |= instruction.operand.elements.dtype == DType::f64;
      program.instructions[program.length++] = instruction;
    }
    queue_program(program);
  }

  void take(const Concatenate& step, int result) {
    for (const Concatenate::Part& part : step.parts) {
      const View from = value(part.value);
      Program copy =
          program_into(some_columns(value(result), part.first_column, from.sizes[1]), from.sizes[1], Fold::none);
      copy.instructions[copy.length++] = {Function::load, matrix_of(from), {}, 0};
      queue_program(copy);
    }
  }

  void take(const ToDense& step, int result) {
    if (graph_.values[result].output == kNone) return;
    const View input = value(step.input), &dense = outputs_[graph_.values[result].output].features;
    const int64_t channels = input.sizes[1], bytes = dense.count() * size_of(dense.dtype);
    arena_.use_pool();
    const ScatterDense job{maps_.grid_of(step), dense.count() / (step.sizes[0] * channels), matrix_of(input),
                           any_floats(dense)};
    queue_own([&] {
      if (!dense.device.is_cuda()) {
        std::memset(dense.data, 0, bytes);
      } else if constexpr (kHasCuda) {
        clear_cuda(dense.data, bytes, call_);
      }
      for_each(job, input.sizes[0] * ceil_div(channels, ScatterDense::kRun), call_, dense.device);
    });
  }

  static Program program_into(const View& result, int64_t channels, Fold fold) {
    return {result.sizes[0], static_cast<int>(channels), 0, {}, fold, matrix_of(result), result.dtype == DType::f64};
  }

  void queue_program(const Program& program) {
    queue_own([&] {
      if (!network_.device.is_cuda()) {
        with_cpu_isa([&](auto isa) { pointwise_cpu<isa>(program, call_); });
      } else if constexpr (kHasCuda) {
        pointwise_cuda(program, follows_layer_, call_);
      }
    });
    follows_layer_ = program.rows > 0;
  }

  // Tables.

  // True the first time.
  bool must_build(int table, Part part) {
    const size_t index = kParts * table + static_cast<size_t>(part);
    if (is_built_[index]) return false;
    return is_built_[index] = true;
  }

  void build_links(int index) {
    const Table& table = graph_.tables[index];
    if (table.kind == Table::Kind::neighbors) return search(graph_.batches[table.batch]);
    if (table.kind == Table::Kind::firsts || !must_build(index, Part::links)) return;
    arena_.use_pool();
    const CoordinateMap& from = maps_[table.rows];
    const View rows = links(index);
    queue([&](const Context& context) {
      return coordinates::locate(supplies_.function(), from.coordinates, from.count, maps_[table.among],
                                 host_list(table.cell), rows, {}, context);
    });
  }

  void search(const std::vector<int>& batch) {
    if (!must_build(batch[0], Part::links)) return;
    arena_.use_pool();
    std::vector<coordinates::Search> searches;
    searches.reserve(batch.size());
    for (const int index : batch) {
      const Table& table = graph_.tables[index];
      searches.push_back({maps_[table.rows].coordinates, maps_[table.rows].count, maps_[table.among],
                          host_rows(table.displacements, graph_.dimension), host_list(table.stride), table.reversed,
                          links(index)});
    }
    const View all_orders = orders(batch);
    queue([&](const Context& context) {
      return coordinates::search(supplies_.function(), searches, all_orders, context,
                                 graph_.tables[batch[0]].is_sorted);
    });
  }

  void build_groups(int table) {
    build_links(table);
    if (!must_build(table, Part::starts)) return;
    const RowLinks groups = grouped_links(table);
    queue([&](const Context& context) { return group_links(groups, context); });
  }

  // A schedule costs a launch and saves at most one in each layer. Returns whether the table has one.
  bool build_schedule(int table) {
    if (!network_.device.is_cuda() || graph_.tables[table].convolutions < 2) return false;
    build_links(table);
    if (!must_build(table, Part::tiles)) return true;
    const NeighborTable neighbors = neighbor_table(table);
    const View schedule = tiles(table);
    queue([&](const Context& context) { return schedule_sparse_conv(neighbors, schedule, context); });
    return true;
  }

  // Arrays. Asking for one keeps it alive up to the current step.

  View value(int index) {
    if (index == kInputFeatures) return frame_.features;
    const Value& own = graph_.values[index];
    if (own.parent != kNone) return some_columns(value(own.parent), own.first_column, own.channels);
    if (own.output != kNone) return outputs_[own.output].features;
    return block(index, own.dtype, {maps_.rows(own.map), own.channels});
  }

  View constant(int index) const { return index == kNone ? View{} : network_.constants[index]; }

  View links(int index) {
    const Table& table = graph_.tables[index];
    if (table.kind != Table::Kind::firsts) return part(index, Part::links, {maps_.rows(table.rows), table.volume});
    arena_.use_pool();
    return maps_.firsts(table.rows);
  }

  View orders(const std::vector<int>& batch) {
    int64_t rows = 0;
    for (const int index : batch) rows += maps_.rows(graph_.tables[index].rows);
    return part(batch[0], Part::orders, {rows});
  }

  NeighborTable neighbor_table(int index) {
    const std::vector<int>& batch = graph_.batches[graph_.tables[index].batch];
    int64_t first = 0;
    for (size_t other = 0; batch[other] != index; ++other) first += maps_.rows(graph_.tables[batch[other]].rows);
    return {links(index), some_rows(orders(batch), first, maps_.rows(graph_.tables[index].rows))};
  }

  RowLinks grouped_links(int table) {
    const View targets = links(table);
    return {targets,
            {},
            part(table, Part::starts, {maps_.rows(graph_.tables[table].among) + 1}),
            part(table, Part::entries, {targets.count()})};
  }

  View tiles(int table) { return part(table, Part::tiles, {kSparseConvScheduleSize}); }

  template <int32_t Rank>
  View part(int table, Part which, const int64_t (&sizes)[Rank]) {
    return block(graph_.values.size() + kParts * table + static_cast<size_t>(which), DType::i32, sizes);
  }

  template <int32_t Rank>
  View block(size_t index, DType dtype, const int64_t (&sizes)[Rank]) {
    View view = dense_view(nullptr, dtype, network_.device, sizes);
    view.data = arena_.use(index, view.count() * size_of(dtype));
    return view;
  }

  // Ends a step of the arena with a call that may need workspace.
  template <typename Inner>
  void queue(const Inner& inner) {
    follows_layer_ = false;
    Context context = supplies_.context();
    context.size_only = arena_.is_planning();
    if (!context.size_only) {
      const Arena::Workspace workspace = arena_.take_step();
      context.workspace = workspace.data;
      context.workspace_bytes = workspace.bytes;
      spare_bytes_ = workspace.spare_bytes;
    }
    Status status = inner(context);
    if (status.code == Code::needs_workspace) {  // As when the weights were laid out for a kernel that is now skipped.
      context.workspace = supplies_.array(DType::u8, {static_cast<int64_t>(status.workspace_bytes)}).data;
      context.workspace_bytes = status.workspace_bytes;
      status = inner(context);
    }
    throw_unless_ok(status);
    if (context.size_only) arena_.plan_step(static_cast<int64_t>(status.workspace_bytes));
  }

  // The same for this folder's kernels, which need none.
  template <typename Body>
  void queue_own(const Body& body) {
    if (arena_.is_planning()) return arena_.plan_step(0);
    arena_.take_step();
    body();
    follows_layer_ = false;
  }

  // Outputs.

  void place_output(const Value& value) {
    NetworkOutput& output = outputs_[value.output];
    const bool is_dense = !value.dense_shape.empty();
    const Integers shape = is_dense ? value.dense_shape : Integers{maps_.rows(value.map), value.channels};
    output.map = is_dense || value.map == kPoints ? CoordinateMap{} : maps_[value.map];
    if (!output.storage.present()) {
      output.features = supplies_.array(value.dtype, shape);
      return;
    }
    const Operand storage("an output's storage", output.storage);
    storage.dtype(value.dtype).on(network_.device).writable();
    if (is_dense) {
      storage.shape_of(dense_view(nullptr, value.dtype, {}, shape.data(), static_cast<int32_t>(shape.size())))
          .contiguous();
    } else {
      storage.shape({kAnySize, value.channels});
      expect_in_range("the rows of an output's storage", output.storage.sizes[0], shape[0], INT64_MAX);
    }
    output.features = some_rows(output.storage, 0, shape[0]);
  }

  void seal_output(const Value& value) const {
    View result = outputs_[value.output].features;
    coordinates::RowsInUse rows = maps_.rows_in_use(value.map);
    if (!value.dense_shape.empty()) {  // It has no padding, and any way of cutting it into rows will do.
      rows = {result.count() / value.channels, nullptr};
      result = dense_view(result.data, result.dtype, result.device, {rows.room, value.channels});
    }
    const SealOutput job{static_cast<const int32_t*>(frame_.report.data), rows, value.channels, matrix_of(result)};
    for_each(job, rows.room, call_, network_.device);
  }

  const Network& network_;
  const Graph& graph_;
  const Frame& frame_;
  NetworkOutput* outputs_;
  Supplies& supplies_;
  Call call_;
  FrameMaps maps_;
  Arena arena_;
  std::vector<bool> is_built_;
  int64_t spare_bytes_ = 0;     // Of the workspace of the step that is being queued.
  bool follows_layer_ = false;  // The last kernel that was queued is a convolution's or a program's.
};

}  // namespace

void run_frame(const Network& network, const Frame& frame, NetworkOutput* outputs, Supplies& supplies) {
  Executor(network, frame, outputs, supplies).run();
}

}  // namespace fatops::detail::network
