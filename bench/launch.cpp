#include "launch.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <stdexcept>

namespace fatops::bench {
namespace {

/// `View` and `fatops_view` are laid out alike.
template <typename To, typename From>
To converted(const From& view) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(static_cast<void*>(&result), &view, sizeof(view));
  return result;
}

void check_code(fatops_code code) {
  if (code == FATOPS_OK) return;
  Status status{static_cast<Code>(code)};
  std::snprintf(status.message, sizeof(status.message), "%s", fatops_last_error());
  throw Exception(status);
}

const char* name_of(const char* choice) { return choice; }
const char* name_of(const fatops_operand& operand) { return operand.name; }
const char* name_of(const fatops_attribute& attribute) { return attribute.name; }

template <typename Item>
size_t position_of(const std::string& name, const Item* items, size_t count) {
  const Item* found = std::find_if(items, items + count, [&](const Item& item) { return name == name_of(item); });
  if (found == items + count) throw std::invalid_argument("the operator's description has no " + name);
  return found - items;
}

/// A launch asks for the same size each time, so only its first call allocates.
void* kept_workspace(void* state, fatops_device device, size_t bytes) {
  Array& workspace = *static_cast<Array*>(state);
  if (workspace.bytes() < bytes) {
    workspace = Array(DType::u8, converted<Device>(device), {static_cast<int64_t>(bytes)});
  }
  return workspace.view().data;
}

}  // namespace

template <typename Function>
void Launch::with_arguments(Function function) {
  std::vector<fatops_value> values(op_->attribute_count);
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = reals_[index].empty() ? fatops_value{integers_[index].size(), integers_[index].data()}
                                          : fatops_value{reals_[index].size(), reals_[index].data()};
  }
  check_code(function(fatops_arguments{sizeof(fatops_arguments), inputs_.data(), inputs_.size(), values.data(),
                                       values.size(), output_views_.data(), output_views_.size()}));
}

Launch::Launch(const char* name, const Inputs& inputs, const Attributes& attributes, const Names& unwanted)
    : op_(fatops_find_operator(name)) {
  if (op_ == nullptr) throw std::invalid_argument(std::string("no operator is called ") + name);
  inputs_.assign(op_->input_count, converted<fatops_view>(View{}));
  integers_.resize(op_->attribute_count);
  reals_.resize(op_->attribute_count);
  output_views_.resize(op_->output_count);
  for (const auto& [key, view] : inputs) set_input(key, view);
  for (const auto& [key, value] : attributes) set_attribute(key, value);
  with_arguments([&](const fatops_arguments& arguments) { return fatops_infer(op_, &arguments); });
  for (const std::string& key : unwanted) output_views_[position_of(key, op_->outputs, op_->output_count)].rank = -1;
  for (fatops_view& view : output_views_) {
    outputs_.push_back(view.rank < 0 ? Tensor() : Tensor::like(converted<View>(view)));
    view = converted<fatops_view, View>(outputs_.back());
  }
}

void Launch::set_input(const std::string& name, const View& view) {
  inputs_[position_of(name, op_->inputs, op_->input_count)] = converted<fatops_view>(view);
}

void Launch::set_attribute(const std::string& name, const Value& value) {
  const size_t position = position_of(name, op_->attributes, op_->attribute_count);
  const fatops_attribute& attribute = op_->attributes[position];
  if (attribute.type == FATOPS_REAL) {
    reals_[position] = value.numbers;
  } else if (attribute.type == FATOPS_CHOICE) {
    integers_[position] = {static_cast<int64_t>(position_of(value.choice, attribute.choices, attribute.highest + 1))};
  } else {
    integers_[position].assign(value.numbers.begin(), value.numbers.end());
  }
}

void Launch::operator()() {
  fatops_context context{};
  context.struct_size = sizeof(context);
  context.deterministic = deterministic_ ? 1 : 0;
  context.allocate = kept_workspace;
  context.state = &workspace_;
  with_arguments([&](const fatops_arguments& arguments) { return fatops_run(op_, &arguments, &context); });
}

}  // namespace fatops::bench
