#include "api/workspace.h"

#include "api/c_support.h"
#include "fatops/memory.h"

namespace fatops::detail {
namespace {

// Covers all that a call's workspace depends on: everything but the arrays' contents and addresses.
class CallHash {
 public:
  CallHash(const Description& op, const fatops_arguments& given, const Context& context) {
    add(reinterpret_cast<uintptr_t>(&op) * 4 + (context.deterministic ? 2 : 0) + (context.allow_tf32 ? 1 : 0));
    for (size_t index = 0; index < given.input_count; ++index) add(given.inputs[index]);
    for (size_t index = 0; index < given.output_count; ++index) add(given.outputs[index]);
    for (size_t index = 0; index < given.attribute_count; ++index) {
      const fatops_value& value = given.attributes[index];
      add(value.count);
      if (op.attributes[index].type == FATOPS_REAL) continue;
      for (size_t item = 0; item < value.count; ++item) add(static_cast<const int64_t*>(value.items)[item]);
    }
  }

  uint64_t value() const { return value_ ^ value_ >> 32; }

 private:
  void add(uint64_t word) { value_ = (value_ + word + 1) * 0x9e3779b97f4a7c15; }

  void add(const fatops_view& view) {
    add(reinterpret_cast<uintptr_t>(view.data) % 16 + 16 * (view.dtype + 8 * view.device.index));
    for (int axis = 0; axis < view.rank; ++axis) {
      add(view.sizes[axis]);
      add(view.strides[axis]);
    }
  }

  uint64_t value_ = 0;
};

Status run_in_new_workspace(const Description& op, Arguments& arguments, const fatops_context& resources,
                            size_t bytes) {
  const Device device = arguments.input_views[0].device;
  Context context = from_c(resources);
  context.workspace_bytes = bytes;
  if (resources.allocate == nullptr) {
    if (const Status made = allocate(device, bytes, &context.workspace); !made.ok()) return made;
    const Status ran = op.run(arguments, context), waited = synchronize(device, resources.stream);
    const Status released = release(device, context.workspace);
    return !ran.ok() ? ran : !waited.ok() ? waited : released;
  }
  context.workspace = resources.allocate(resources.state, to_c(device), bytes);
  if (context.workspace == nullptr)
    fail(Code::out_of_memory, "context->allocate must give ", bytes, " bytes, got null");
  const Status status = op.run(arguments, context);
  if (resources.release != nullptr) resources.release(resources.state, to_c(device), context.workspace);
  return status;
}

}  // namespace

Status run_with_workspace(const Description& op, Arguments& arguments, const fatops_arguments& given,
                          const fatops_context& resources) {
  Context context = from_c(resources);
  if (!arguments.input_views[0].device.is_cuda()) {
    // The CPU is done with it on return, so small calls need neither an allocation nor a second attempt.
    std::byte small_workspace[16 << 10];
    context.workspace = small_workspace;
    context.workspace_bytes = sizeof(small_workspace);
    const Status status = op.run(arguments, context);
    return status.code == Code::needs_workspace ? run_in_new_workspace(op, arguments, resources, status.workspace_bytes)
                                                : status;
  }
  // Learning the size takes an attempt, with all its checks, so each thread remembers its last calls' sizes.
  thread_local std::pair<uint64_t, size_t> recent[64];
  const uint64_t hash = CallHash(op, given, context).value();
  auto& remembered = recent[hash % std::size(recent)];
  const Status status = remembered.first == hash && remembered.second > 0
                            ? run_in_new_workspace(op, arguments, resources, remembered.second)
                            : op.run(arguments, context);
  if (status.code != Code::needs_workspace) return status;
  remembered = {hash, status.workspace_bytes};
  return run_in_new_workspace(op, arguments, resources, status.workspace_bytes);
}

}  // namespace fatops::detail
