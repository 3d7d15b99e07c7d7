// A network as the executor takes it. `read_graph` has checked every index, shape and dtype in it.
#pragma once

#include <variant>
#include <vector>

#include "fatops/bias_act.h"
#include "fatops/reduce_rows.h"
#include "sparse_network/pointwise.h"
#include "sparse_network/safetensors.h"

namespace fatops::detail::network {

using Integers = std::vector<int64_t>;

constexpr int kNone = -1;
// In place of a map: the rows of the input, duplicates included.
constexpr int kPoints = -1;
// The first value.
constexpr int kInputFeatures = 0;

// As `CoordinateSource`. An empty list is absent.
struct Map {
  int source = kPoints;
  Integers cell, displacements, multiplier, bounds;
  bool in_cells = false;
  bool by_batch = false;
  bool nearest_batch = false;
  bool wants_indices = false;
  bool is_result = false;  // An output lies on it.
  bool distinct = false;   // It is a fault if the map has fewer rows than the input.
};

// For each row of the map `rows`, `volume` rows of the map `among`.
struct Table {
  enum class Kind : uint8_t { neighbors, cells, firsts };

  Kind kind = Kind::neighbors;
  int rows = kPoints;
  int among = kPoints;
  int64_t volume = 1;
  Integers displacements, stride, cell;
  bool reversed = false;

  int convolutions = 0;  // That read it.
  bool is_sorted = true;
  int batch = kNone;  // Neighbours only: in `Graph::batches`.
};

// Features [the rows of `map`, channels].
struct Value {
  int map = kPoints;
  int64_t channels = 0;
  DType dtype = DType::f32;
  Integers dense_shape;  // Not empty for a dense output.

  // If it has no memory of its own: the value of which it is the columns from `first_column` on.
  int parent = kNone;
  int64_t first_column = 0;
  int output = kNone;
};

struct Constant {
  StoredTensor tensor;
  bool is_weight = false;  // Of a product, and so packed.
};

// With no table, a dense product.
struct Convolve {
  int input, table, weight, bias, residual;
  Activation activation;
  double slope;
};

struct Reduce {
  int input, table, weight;
  Direction direction;
  Reduction reduction;
};

struct Pointwise {
  // Its operand is a constant, a value, or the rows of a value that a table picks.
  struct Term {
    Function function;
    int constant = kNone;
    int value = kNone;
    int table = kNone;
  };
  std::vector<Term> terms;
  int64_t channels;  // Before the fold.
  Fold fold;
};

// Copies the parts that were not computed in place.
struct Concatenate {
  struct Part {
    int value;
    int64_t first_column;
  };
  std::vector<Part> parts;
};

// Each list has the batch index first.
struct ToDense {
  int input;
  Integers sizes, origin, step;
};

struct Step {
  int result;
  std::variant<Convolve, Reduce, Pointwise, Concatenate, ToDense> work;
};

struct Graph {
  int dimension = 0;
  DType coordinate_dtype = DType::i32;
  std::vector<Map> maps;
  std::vector<Table> tables;
  std::vector<Value> values;
  std::vector<Constant> constants;
  std::vector<Step> steps;
  std::vector<int> outputs;
  std::vector<std::vector<int>> batches;  // Tables of neighbours that are searched together.
};

Graph read_graph(const SafetensorsFile& file);

// The part of `read_graph` that decides rather than checks: which values share memory, and which tables a search.
void plan_graph(Graph& graph);

}  // namespace fatops::detail::network
