#include <algorithm>

#include "sparse_network/graph.h"

namespace fatops::detail::network {
namespace {

// Each halving of this leaves one more bit of a sort key for the rows' masks. With 32, a 3 x 3 x 3 kernel keeps all 27.
constexpr size_t kMostSearchesAtOnce = 32;
// A wider table, such as a stem's 5 x 5 x 5, is larger than all the others together. Searched alone, it never has to
// be in memory beside them.
constexpr int64_t kWidestInBatch = 32;
// Such a table's own sort takes longer than it saves a layer of few channels: on an H200, 54 us against 10 for a stem
// of 3 channels on 41,000 rows, and 87 against 33 on 332,000.
constexpr int64_t kWidestUnsortedInput = 4;

// A part is computed in its columns of the concatenation, unless it lies elsewhere already or its rows would then lose
// the alignment that the products need. The values before `first_recent` are copied too.
void concatenate_in_place(Graph& graph, int whole, int first_recent, Concatenate& step) {
  const int64_t element_bytes = size_of(graph.values[whole].dtype);
  if (graph.values[whole].channels * element_bytes % 16 != 0) return;
  std::vector<Concatenate::Part> copied;
  for (const Concatenate::Part& part : step.parts) {
    Value& value = graph.values[part.value];
    if (part.value >= first_recent && value.parent == kNone && value.output == kNone &&
        part.first_column * element_bytes % 16 == 0) {
      value.parent = whole;
      value.first_column = part.first_column;
    } else {
      copied.push_back(part);
    }
  }
  step.parts = std::move(copied);
}

// So that the executor finds a value's memory in one look.
void point_at_roots(Graph& graph) {
  for (Value& value : graph.values) {
    while (value.parent != kNone && graph.values[value.parent].parent != kNone) {
      value.first_column += graph.values[value.parent].first_column;
      value.parent = graph.values[value.parent].parent;
    }
  }
}

void batch_searches(Graph& graph) {
  int open = kNone;
  for (size_t index = 0; index < graph.tables.size(); ++index) {
    Table& table = graph.tables[index];
    if (table.kind != Table::Kind::neighbors) continue;
    const bool is_wide = table.volume > kWidestInBatch;
    table.batch = open;
    if (is_wide || open == kNone || graph.batches[open].size() == kMostSearchesAtOnce) {
      table.batch = static_cast<int>(graph.batches.size());
      graph.batches.emplace_back();
    }
    if (!is_wide) open = table.batch;
    graph.batches[table.batch].push_back(static_cast<int>(index));
  }
}

void choose_sorts(Graph& graph) {
  for (Table& table : graph.tables) table.is_sorted = table.volume <= kWidestInBatch;
  for (const Step& step : graph.steps) {
    const auto* layer = std::get_if<Convolve>(&step.work);
    if (layer != nullptr && layer->table != kNone && graph.values[layer->input].channels > kWidestUnsortedInput)
      graph.tables[layer->table].is_sorted = true;
  }
}

}  // namespace

void plan_graph(Graph& graph) {
  // A U-Net's outer skips wait while the inner levels are joined. In place, each would hold its whole concatenation
  // all that time, which in MinkUNet34C is four times its own size.
  std::vector<int> joined;
  for (Step& step : graph.steps) {
    auto* concatenate = std::get_if<Concatenate>(&step.work);
    if (concatenate == nullptr) continue;
    const auto is_elsewhere = [&](int other) { return graph.values[other].map != graph.values[step.result].map; };
    const auto inner = std::find_if(joined.rbegin(), joined.rend(), is_elsewhere);
    concatenate_in_place(graph, step.result, inner == joined.rend() ? 0 : *inner, *concatenate);
    joined.push_back(step.result);
  }
  for (const int output : graph.outputs) {
    const Value& value = graph.values[output];
    if (value.map != kPoints && value.dense_shape.empty()) graph.maps[value.map].is_result = true;
  }
  point_at_roots(graph);
  batch_searches(graph);
  choose_sorts(graph);
}

}  // namespace fatops::detail::network
