// One call of an operator, made through its description (fatops/c.h), with its arguments by name.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "fatops/c.h"
#include "tensor.h"

namespace fatops::bench {

/// An attribute's value.
struct Value {
  /// A number, a bool or a `DType`.
  template <typename Number>
  Value(Number number) : numbers{static_cast<double>(number)} {}
  Value(const std::vector<int64_t>& list) : numbers(list.begin(), list.end()) {}
  Value(const char* name) : choice(name) {}

  std::vector<double> numbers;
  std::string choice;
};

using Names = std::vector<std::string>;
using Inputs = std::vector<std::pair<std::string, View>>;
using Attributes = std::vector<std::pair<std::string, Value>>;

class Launch {
 public:
  Launch() = default;
  /// Allocates the outputs by the operator's shape rule, except for those that are `unwanted`.
  Launch(const char* name, const Inputs& inputs, const Attributes& attributes = {}, const Names& unwanted = {});

  void set_input(const std::string& name, const View& view);
  void set_deterministic(bool deterministic) { deterministic_ = deterministic; }
  /// Empty if it is absent. A copy shares its memory.
  const Tensor& output(size_t position) const { return outputs_.at(position); }

  void operator()();

 private:
  void set_attribute(const std::string& name, const Value& value);
  template <typename Function>
  void with_arguments(Function function);

  const fatops_operator* op_ = nullptr;
  std::vector<fatops_view> inputs_, output_views_;
  /// Each attribute has its items in the one of these that suits its type.
  std::vector<std::vector<int64_t>> integers_;
  std::vector<std::vector<double>> reals_;
  std::vector<Tensor> outputs_;
  bool deterministic_ = false;
  Array workspace_;
};

}  // namespace fatops::bench
