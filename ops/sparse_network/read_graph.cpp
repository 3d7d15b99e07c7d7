// From the text of a graph to a `Graph`. docs/recorded_networks.md describes each kind of line.
#include <algorithm>
#include <map>

#include "coordinates/calls.h"
#include "core/checks.h"
#include "sparse_network/graph.h"
#include "sparse_network/output_jobs.h"
#include "sparse_network/statement.h"

namespace fatops::detail::network {
namespace {

constexpr std::string_view kFormat = "fatops.sparse.Network";
constexpr std::string_view kVersion = "1";

constexpr size_t kMaxLines = 8192;
constexpr size_t kMaxParts = 64;
constexpr int64_t kMaxChannels = 1 << 15;
constexpr int64_t kMaxDenseElements = int64_t{1} << 40;

// One namespace of the graph. A name can only be used after its line, so there are no cycles.
class Names {
 public:
  explicit Names(const char* kind) : kind_(kind) {}

  void define(std::string_view name, int index) {
    if (!indices_.emplace(name, index).second)
      reject("a ", kind_, " must have a new name, got ", quoted(name), " again");
  }
  int find(const char* role, std::string_view name) const {
    const auto found = indices_.find(name);
    if (found == indices_.end()) reject(role, " must name an earlier ", kind_, ", got ", quoted(name));
    return found->second;
  }
  bool has(std::string_view name) const { return indices_.count(name) > 0; }

 private:
  const char* kind_;
  std::map<std::string_view, int> indices_;
};

template <typename T>
int append(std::vector<T>& items, T item) {
  items.push_back(std::move(item));
  return static_cast<int>(items.size()) - 1;
}

DType floating_dtype(std::string_view name) {
  const DType dtype = dtype_named(name);
  if (dtype > DType::f64) reject("dtype must be F16, BF16, F32 or F64, got ", quoted(name));
  return dtype;
}

int64_t dense_elements(const Integers& sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(product, size, &product) || product > kMaxDenseElements)
      reject("a dense output must have at most 2^40 elements, got more");
  }
  return product;
}

class GraphReader {
 public:
  explicit GraphReader(const SafetensorsFile& file) : file_(file) {}

  void read(Statement& line) {
    using Reader = void (GraphReader::*)(Statement&);
    constexpr Reader kReaders[] = {&GraphReader::input,   &GraphReader::map,       &GraphReader::neighbors,
                                   &GraphReader::cells,   &GraphReader::firsts,    &GraphReader::convolve,
                                   &GraphReader::reduce,  &GraphReader::pointwise, &GraphReader::concatenate,
                                   &GraphReader::columns, &GraphReader::dense,     &GraphReader::output};
    const int kind = choose("a line's kind", line.kind(),
                            {"input", "map", "neighbors", "cells", "firsts", "convolve", "reduce", "pointwise",
                             "concatenate", "columns", "dense", "output"});
    if ((kind == 0) != graph_.values.empty())
      reject("the first line, and no other, must be the input, got ", quoted(line.kind()));
    (this->*kReaders[kind])(line);
    line.finish();
  }

  Graph finish() {
    if (graph_.outputs.empty()) reject("the graph must have an output, got none");
    return std::move(graph_);
  }

 private:
  void input(Statement& line) {
    graph_.dimension = static_cast<int>(line.integer("dimension", 1, coordinates::kMaxColumns - 1));
    graph_.coordinate_dtype = dtype_named(line.word("coordinates"));
    if (graph_.coordinate_dtype > DType::i32)
      reject("coordinates must be I32 or floating-point, got ", graph_.coordinate_dtype);
    maps_.define("points", kPoints);
    define(line, {kPoints, line.integer("channels", 1, kMaxChannels), DType::f32, {}});
  }

  void map(Statement& line) {
    if (graph_.maps.size() == kMaxMaps) reject("a network must have at most ", kMaxMaps, " maps, got more");
    Map map;
    map.source = rows(line, "source");
    map.cell = per_axis(line, "cell", 0, false);
    if (line.has("displacements")) map.displacements = displacements(line);
    map.multiplier = per_axis(line, "multiplier", 1, false);
    map.bounds = line.integers("bounds", 0, INT64_MAX, 1 + graph_.dimension, false);
    map.in_cells = line.flag("in_cells");
    map.by_batch = line.flag("by_batch");
    map.nearest_batch = line.flag("nearest_batch");
    map.distinct = line.flag("distinct");
    maps_.define(line.name(), append(graph_.maps, std::move(map)));
  }

  void neighbors(Statement& line) {
    Table table;
    table.rows = hashed(line, "rows");
    table.among = hashed(line, "among");
    table.displacements = displacements(line);
    table.volume = static_cast<int64_t>(table.displacements.size()) / graph_.dimension;
    table.stride = per_axis(line, "stride", 1, false);
    table.reversed = line.flag("reversed");
    tables_.define(line.name(), append(graph_.tables, std::move(table)));
  }

  void cells(Statement& line) {
    Table table;
    table.kind = Table::Kind::cells;
    table.rows = rows(line, "rows");
    table.among = hashed(line, "among");
    table.cell = per_axis(line, "cell", 0, true);
    tables_.define(line.name(), append(graph_.tables, std::move(table)));
  }

  void firsts(Statement& line) {
    Table table;
    table.kind = Table::Kind::firsts;
    table.rows = hashed(line, "rows");
    Map& map = graph_.maps[table.rows];
    if (!map.displacements.empty()) reject("rows must be a map with no displacements, got a generated one");
    map.wants_indices = true;
    table.among = map.source;
    tables_.define(line.name(), append(graph_.tables, std::move(table)));
  }

  void convolve(Statement& line) {
    Convolve step{operand(line, "input"), kNone, kNone, kNone, kNone, Activation::linear, 0};
    Value result = like(step.input);
    Integers shape{result.channels, kAnySize};
    if (line.has("neighbors")) {
      step.table = tables_.find("neighbors", line.word("neighbors"));
      Table& table = graph_.tables[step.table];
      if (table.kind != Table::Kind::neighbors) reject("neighbors must name a table of neighbours, got another kind");
      expect_rows("input", step.input, table.among);
      ++table.convolutions;
      result.map = table.rows;
      shape.insert(shape.begin(), table.volume);
    }
    step.weight = constant("weight", line.word("weight"), shape, true);
    const StoredTensor& weight = graph_.constants[step.weight].tensor;
    if (weight.dtype != result.dtype) reject("weight must be ", result.dtype, " like the input, got ", weight.dtype);
    result.channels = weight.shape.back();
    if (line.has("bias")) step.bias = constant("bias", line.word("bias"), {result.channels});
    if (line.has("residual")) {
      step.residual = operand(line, "residual");
      expect_rows("residual", step.residual, result.map);
      expect_dtype("residual", step.residual, result.dtype);
      expect_in_range("the channels of residual", graph_.values[step.residual].channels, result.channels,
                      result.channels);
    }
    step.activation = line.choice<Activation>("activation", {"none", "relu", "leaky_relu"});
    if (step.activation == Activation::lrelu) step.slope = number("slope", line.word("slope"));
    add_step(line, result, step);
  }

  void reduce(Statement& line) {
    Reduce step{operand(line, "input"), tables_.find("links", line.word("links")), kNone,
                line.choice<Direction>("direction", {"gather", "scatter"}),
                line.choice<Reduction>("reduction", {"sum", "mean", "max"})};
    const Table& table = graph_.tables[step.table];
    if (table.kind == Table::Kind::firsts) reject("links must name a table of neighbours or cells, got one of firsts");
    const bool gathers = step.direction == Direction::gather;
    expect_rows("input", step.input, gathers ? table.among : table.rows);
    Value result = like(step.input);
    result.map = gathers ? table.rows : table.among;
    if (line.has("weight")) {
      if (step.reduction != Reduction::sum) reject("reduction must be a sum if there is a weight, got another");
      step.weight = constant("weight", line.word("weight"), {table.volume, result.channels});
    }
    add_step(line, result, step);
  }

  void pointwise(Statement& line) {
    const int map = rows(line, "rows");
    Pointwise step{{}, line.integer("channels", 1, kMaxChannels), line.choice<Fold>("fold", {"none", "sum", "max"})};
    for (const std::string_view piece :
         split(line.word("program"), ',', Program::kCapacity, "a program's instructions"))
      step.terms.push_back(term(piece, map, step.channels));
    if (step.terms[0].function != Function::load) reject("a program must start with a load, got another function");
    const Value result{map, step.fold == Fold::none ? step.channels : 1, floating_dtype(line.word("dtype")), {}};
    add_step(line, result, std::move(step));
  }

  // function, function:constant, function:value or function:value@table.
  Pointwise::Term term(std::string_view piece, int map, int64_t channels) {
    const size_t colon = piece.find(':');
    Pointwise::Term term{static_cast<Function>(
        choose("a function", piece.substr(0, colon),
               {"load",    "add",     "subtract",   "subtract_from", "multiply", "divide", "divide_into", "power",
                "maximum", "minimum", "leaky_relu", "elu",           "square",   "abs",    "sqrt",        "exp",
                "log",     "tanh",    "relu",       "sigmoid",       "silu",     "gelu",   "softplus"}))};
    if (has_operand(term.function) == (colon == piece.npos))
      reject("a function must have an operand just if it takes one, got ", quoted(piece));
    if (colon == piece.npos) return term;
    const std::string_view source = piece.substr(colon + 1), name = source.substr(0, source.find('@'));
    int64_t width = 0;
    if (name == source && !values_.has(name)) {
      term.constant = constant("an operand", name, {kAnySize});
      width = graph_.constants[term.constant].tensor.shape[0];
    } else {
      term.value = sparse_value("an operand", name);
      width = graph_.values[term.value].channels;
      if (name != source) {
        term.table = tables_.find("an operand's table", source.substr(name.size() + 1));
        const Table& table = graph_.tables[term.table];
        if (table.volume != 1 || table.rows != map)
          reject("an operand's table must have one link from each of the result's rows, got ", quoted(source));
        map = table.among;
      }
      expect_rows("an operand", term.value, map);
    }
    if (width != 1 && width != channels) reject(quoted(name), " must have 1 or ", channels, " channels, got ", width);
    return term;
  }

  void concatenate(Statement& line) {
    Concatenate step;
    Value result;
    for (const std::string_view name : split(line.word("inputs"), ',', kMaxParts, "inputs")) {
      const int part = typed_value("each input", name);
      if (step.parts.empty()) result = {graph_.values[part].map, 0, graph_.values[part].dtype, {}};
      expect_rows("each input", part, result.map);
      expect_dtype("each input", part, result.dtype);
      step.parts.push_back({part, result.channels});
      result.channels += graph_.values[part].channels;
    }
    add_step(line, result, std::move(step));
  }

  void columns(Statement& line) {
    const int whole = operand(line, "input");
    Value result = like(whole);
    result.parent = whole;
    result.first_column = line.integer("first", 0, result.channels - 1);
    result.channels = line.integer("count", 1, result.channels - result.first_column);
    define(line, result);
  }

  void dense(Statement& line) {
    expect_in_range("the dimension of a dense output", graph_.dimension, 1, DenseGrid::kMaxColumns - 1);
    ToDense step{operand(line, "input"), line.integers("sizes", 1, INT32_MAX, 1 + graph_.dimension, true),
                 per_axis(line, "origin", INT32_MIN, true), per_axis(line, "step", 1, true)};
    step.origin.insert(step.origin.begin(), 0);
    step.step.insert(step.step.begin(), 1);
    Value result = like(step.input);
    if (result.map == kPoints) reject("input must lie on a map, got the input's points");
    result.dense_shape = line.integers("shape", 1, kMaxDenseElements);
    expect_in_range("the axes of shape", static_cast<int64_t>(result.dense_shape.size()), 1, kMaxRank);
    const int64_t elements = dense_elements({dense_elements(step.sizes), result.channels});
    expect_in_range("the elements of shape", dense_elements(result.dense_shape), elements, elements);
    add_step(line, result, std::move(step));
  }

  void output(Statement& line) {
    const int index = values_.find("an output", line.name());
    Value& value = graph_.values[index];
    if (index == kInputFeatures || value.parent != kNone || value.output != kNone)
      reject("an output must be a step's own result and be listed once, got ", quoted(line.name()));
    value.output = append(graph_.outputs, index);
  }

  int rows(Statement& line, const char* key) const { return maps_.find(key, line.word(key)); }

  int hashed(Statement& line, const char* key) const {
    const int map = rows(line, key);
    if (map == kPoints) reject(key, " must name a map, got the input's points");
    return map;
  }

  Integers per_axis(Statement& line, const char* key, int64_t lowest, bool is_required) const {
    return line.integers(key, lowest, INT32_MAX, graph_.dimension, is_required);
  }

  Integers displacements(Statement& line) const {
    Integers values = line.integers("displacements", -coordinates::kMaxDisplacement, coordinates::kMaxDisplacement);
    if (values.empty() || values.size() % graph_.dimension != 0)
      reject("displacements must be rows of ", graph_.dimension, " integers, got ", values.size(), " in all");
    return values;
  }

  int sparse_value(const char* role, std::string_view name) const {
    const int index = values_.find(role, name);
    if (!graph_.values[index].dense_shape.empty()) reject(role, " must have rows, got the dense ", quoted(name));
    return index;
  }

  // The input's dtype is the caller's choice, so only a program can read it.
  int typed_value(const char* role, std::string_view name) const {
    const int index = sparse_value(role, name);
    if (index == kInputFeatures) reject(role, " must be a step's result, got the network's input");
    return index;
  }

  int operand(Statement& line, const char* key) const { return typed_value(key, line.word(key)); }

  Value like(int value) const {
    const Value& other = graph_.values[value];
    return {other.map, other.channels, other.dtype, {}};
  }

  void expect_rows(const char* role, int value, int map) const {
    if (graph_.values[value].map != map) reject(role, " must lie on the rows that the step reads, got another map's");
  }

  void expect_dtype(const char* role, int value, DType dtype) const {
    if (graph_.values[value].dtype != dtype) reject(role, " must be ", dtype, ", got ", graph_.values[value].dtype);
  }

  const StoredTensor& tensor(const char* role, std::string_view name, const Integers& shape) const {
    const StoredTensor& found = file_.tensor(name);
    const auto fits = [](int64_t size, int64_t wanted) { return size > 0 && (wanted == kAnySize || wanted == size); };
    if (found.dtype > DType::f64 ||
        !std::equal(found.shape.begin(), found.shape.end(), shape.begin(), shape.end(), fits)) {
      reject(role, " must be floating-point ", shape_text(shape.data(), static_cast<int>(shape.size())), ", got ",
             found.dtype, " ", shape_text(found.shape.data(), static_cast<int>(found.shape.size())));
    }
    return found;
  }

  // A tensor is loaded once for each form, however many steps use it.
  int constant(const char* role, std::string_view name, const Integers& shape, bool is_weight = false) {
    const StoredTensor& found = tensor(role, name, shape);
    const auto [entry, is_new] = constants_.emplace(std::pair(name, is_weight), graph_.constants.size());
    if (is_new) graph_.constants.push_back({found, is_weight});
    return entry->second;
  }

  double number(const char* role, std::string_view name) const {
    const StoredTensor& found = tensor(role, name, {1});
    if (found.dtype != DType::f64) reject(role, " must be float64, got ", found.dtype);
    double value = 0;
    file_.read(found, &value);
    if (!std::isfinite(value)) reject(role, " must be finite, got ", value);
    return value;
  }

  int define(const Statement& line, Value value) {
    expect_in_range("the result's channels", value.channels, 1, kMaxChannels);
    const int index = append(graph_.values, std::move(value));
    values_.define(line.name(), index);
    return index;
  }

  template <typename Work>
  void add_step(const Statement& line, const Value& result, Work work) {
    graph_.steps.push_back({define(line, result), std::move(work)});
  }

  const SafetensorsFile& file_;
  Graph graph_;
  Names maps_{"map"};
  Names tables_{"table"};
  Names values_{"value"};
  std::map<std::pair<std::string_view, bool>, int> constants_;
};

}  // namespace

Graph read_graph(const SafetensorsFile& file) {
  if (const std::string_view format = file.metadata("format"); format != kFormat) {
    reject("the file must be a recorded network, whose metadata has the format ", quoted(kFormat), ", got ",
           quoted(format));
  }
  if (const std::string_view version = file.metadata("version"); version != kVersion) {
    reject("the file must have format version ", std::string(kVersion), ", got ", quoted(version),
           ". A later version needs a later fatops");
  }
  GraphReader reader(file);
  int number = 0;
  for (const std::string_view line : split(file.metadata("graph"), '\n', kMaxLines, "the graph's lines")) {
    ++number;
    try {
      Statement statement(line);
      reader.read(statement);
    } catch (const Error& error) {
      fail(error.code, "line ", number, " of the graph: ", error.message);
    }
  }
  Graph graph = reader.finish();
  plan_graph(graph);
  return graph;
}

}  // namespace fatops::detail::network
