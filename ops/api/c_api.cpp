// fatops/c.h over the registry.
#include <functional>

#include "api/c_support.h"
#include "api/registry.h"
#include "api/workspace.h"

namespace fatops::detail {
namespace {

thread_local char last_error[sizeof(Status::message)];

const Description& description_of(const fatops_operator* op) {
  const std::vector<Registered>& all = registry();
  const std::less<const void*> is_before;
  if (is_before(op, &all.front()) || is_before(&all.back(), op)) {
    reject("op must come from fatops_find_operator or fatops_operator_at, got ", op == nullptr ? "null" : "another");
  }
  return reinterpret_cast<const Registered*>(op)->description;
}

const char* name_of(const fatops_operator* op) { return op == nullptr ? "fatops" : op->name; }

void check_count(const char* name, const void* items, size_t count, size_t most) {
  if (count > most) reject("there must be at most ", most, " ", name, ", got ", count);
  if (items == nullptr && count > 0) reject(name, " must point to ", count, " items, got null");
}

Attribute checked_attribute(const fatops_attribute& attribute, fatops_value value) {
  check_count(attribute.name, value.items, value.count, SIZE_MAX);
  if (attribute.length > 0 && value.count > 0 && attribute.length % value.count != 0) {
    reject(attribute.name, " must have ", attribute.length, " values, got ", value.count);
  }
  for (size_t item = 0; attribute.type != FATOPS_REAL && item < value.count; ++item) {
    expect_in_range(attribute.name, static_cast<const int64_t*>(value.items)[item], attribute.lowest,
                    attribute.highest);
  }
  return {attribute, value};
}

void check_operand(const fatops_operand& described, const View& view, Device device) {
  if (described.is_optional != 0 && !view.present()) return;
  const Operand operand(described.name, view);
  if (described.kind == FATOPS_FLOATS) operand.floating();
  if (described.kind != FATOPS_TABLE || view.device.is_cuda()) operand.on(device);
}

// An address that passes every check and is never read.
View with_placeholder(View view, const fatops_operand& described) {
  constexpr uintptr_t kAlignedAddress = 256;
  if (view.data == nullptr && described.kind != FATOPS_TABLE) view.data = reinterpret_cast<void*>(kAlignedAddress);
  return view;
}

// A run leaves the operands to the typed function, which checks them all.
enum class Stage : uint8_t { infer, check, run, explain };

// Copies and checks the caller's arguments. Returns them at this library's size.
fatops_arguments read_arguments(const Description& op, const fatops_arguments* pointer, Stage stage, Arguments& into) {
  const fatops_arguments given = read_sized("arguments", pointer, offsetof(fatops_arguments, output_count) + 8);
  check_count("inputs", given.inputs, given.input_count, op.inputs.size());
  check_count("attributes", given.attributes, given.attribute_count, op.attributes.size());
  check_count("outputs", given.outputs, given.output_count, op.outputs.size());
  const auto read = [&](const std::vector<fatops_operand>& operands, const fatops_view* from, size_t count, View* to) {
    for (size_t index = 0; index < operands.size(); ++index) {
      if (index < count) to[index] = from_c(from[index]);
      if (stage < Stage::run) to[index] = with_placeholder(to[index], operands[index]);
      const bool is_readable = to[index].present() ? to[index].rank <= kMaxRank : operands[index].is_optional != 0;
      if (stage != Stage::run || !is_readable) check_operand(operands[index], to[index], into.input_views[0].device);
    }
  };
  read(op.inputs, given.inputs, given.input_count, into.input_views);
  if (stage != Stage::infer) read(op.outputs, given.outputs, given.output_count, into.output_views);
  for (size_t index = 0; index < op.attributes.size(); ++index) {
    into.attribute_values[index] = checked_attribute(
        op.attributes[index], index < given.attribute_count ? given.attributes[index] : fatops_value{});
  }
  return given;
}

void write_outputs(const Arguments& arguments, const fatops_arguments& given) {
  for (size_t index = 0; index < given.output_count; ++index)
    given.outputs[index] = to_c(arguments.output_views[index]);
}

}  // namespace

fatops_code to_c(const Status& status) {
  if (!status.ok()) copy_text(status.message, last_error, sizeof(last_error));
  return status.code == Code::needs_workspace ? FATOPS_RUNTIME_ERROR : static_cast<fatops_code>(status.code);
}

}  // namespace fatops::detail

using namespace fatops;
using namespace fatops::detail;

const fatops_operator* fatops_operator_at(size_t index) {
  return index < registry().size() ? &registry()[index].exported : nullptr;
}

const fatops_operator* fatops_find_operator(const char* name) {
  for (const Registered& each : registry()) {
    if (name != nullptr && std::strcmp(name, each.exported.name) == 0) return &each.exported;
  }
  return nullptr;
}

fatops_code fatops_infer(const fatops_operator* op, const fatops_arguments* arguments) {
  return to_c(guarded(name_of(op), [&] {
    const Description& description = description_of(op);
    Arguments own;
    const fatops_arguments given = read_arguments(description, arguments, Stage::infer, own);
    description.infer(own);
    write_outputs(own, given);
  }));
}

fatops_code fatops_check(const fatops_operator* op, const fatops_arguments* arguments) {
  return to_c(guarded(name_of(op), [&] {
    const Description& description = description_of(op);
    Arguments own;
    read_arguments(description, arguments, Stage::check, own);
    Context context;
    context.size_only = true;
    return description.run(own, context);
  }));
}

fatops_code fatops_run(const fatops_operator* op, const fatops_arguments* arguments, const fatops_context* context) {
  return to_c(guarded(name_of(op), [&] {
    const Description& description = description_of(op);
    Arguments own;
    const fatops_arguments given = read_arguments(description, arguments, Stage::run, own);
    const Status status = run_with_workspace(description, own, given, read_context(context));
    if (status.ok()) write_outputs(own, given);
    // These checks know the operands by their described names.
    if (status.code == Code::invalid_argument) read_arguments(description, arguments, Stage::explain, own);
    return status;
  }));
}

fatops_code fatops_selected_image(const fatops_operator* op, fatops_device device, char name[16]) {
  return to_c(guarded(name_of(op), [&] {
    description_of(op);
    if (name == nullptr) reject("name must point to 16 bytes, got null");
    ImageReport report;
    const Status status = selected_image(static_cast<Operator>(op->family_index), from_c(device), &report);
    copy_text(report.image.name, name, sizeof(report.image.name));
    return status;
  }));
}

const char* fatops_last_error() { return last_error; }

const char* fatops_version() { return version(); }
