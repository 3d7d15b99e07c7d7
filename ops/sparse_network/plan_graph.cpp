#include <algorithm>

#include "sparse_network/graph.h"

namespace fatops::detail::network {
namespace {

// Each halving of this leaves one more bit of a sort key for the rows' masks. With 32, a 3 x 3 x 3 kernel keeps all 27.
constexpr size_t kMostSearchesAtOnce = 32;
// A wider table, such as a stem's 5 x 5 x 5, is larger than all the others together. Searched alone, it never has to
// be in memory beside them.
constexpr int64_t kWidestInBatch = 32;

// A part is computed in its columns of the concatenation, unless it lies elsewhere already or its rows would then lose
// the alignment that the products need.
void concatenate_in_place(Graph& graph, int whole, Concatenate& step) {
  const int64_t element_bytes = size_of(graph.values[whole].dtype);
  if (graph.values[whole].channels * element_bytes % 16 != 0) return;
  std::vector<Concatenate::Part> copied;
  for (const Concatenate::Part& part : step.parts) {
    Value& value = graph.values[part.value];
    if (value.parent == kNone && value.output == kNone && part.first_column * element_bytes % 16 == 0) {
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

}  // namespace

void plan_graph(Graph& graph) {
  for (Step& step : graph.steps) {
    if (auto* concatenate = std::get_if<Concatenate>(&step.work)) concatenate_in_place(graph, step.result, *concatenate);
  }
  point_at_roots(graph);
  batch_searches(graph);
}

}  // namespace fatops::detail::network
