#include "core/call.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "core/checks.h"
#include "core/copy.h"
#include "core/layout.h"
#include "core/threads.h"

namespace fatops::detail {
namespace {

constexpr int64_t kScratchAlignment = 256;
constexpr int kMaxThreads = 4096;

bool logging() {
  static const bool enabled = [] {
    const char* value = std::getenv("FATOPS_LOG");
    return value != nullptr && *value != '\0' && std::string(value) != "0";
  }();
  return enabled;
}

View row_major_in(const View& view, DType dtype) {
  View form = row_major(view);
  form.dtype = dtype;
  return form;
}

// Whether staging would give back this very view, which is the usual case.
bool is_ready(const View& view, DType dtype) {
  uint64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (static_cast<uint64_t>(view.strides[axis]) != stride) return false;
    stride *= static_cast<uint64_t>(view.sizes[axis]);
  }
  return !view.present() || (view.dtype == dtype && is_aligned(view.data, 16));
}

}  // namespace

Call::Call(const char* function, Operator op, const View& subject, const Context& context)
    : function_(function), subject_(subject), context_(context), scope_(subject.device) {
  expect_in_range("context.threads", context.threads, 0, kMaxThreads);
  if (context.workspace == nullptr && context.workspace_bytes > 0) {
    reject("context.workspace must point to ", context.workspace_bytes, " bytes, got a null pointer");
  }
  if (subject.device.is_cuda()) {
    gpu_ = &loaded_gpu(op, subject.device.index);
  } else {
    threads_ = context.threads > 0 ? context.threads : available_cores();
  }
}

void* Call::scratch_bytes(int64_t count, int64_t element_bytes) {
  const int64_t offset = round_up(reserved_, kScratchAlignment);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(count, element_bytes, &bytes) || __builtin_add_overflow(offset, bytes, &reserved_) ||
      reserved_ > int64_t{1} << 60) {
    fail(Code::out_of_memory, "these sizes need more workspace than can be addressed");
  }
  // Never null, even while there is no workspace: launchers tell absent operands by their null pointers.
  const uintptr_t base = round_up(greater<uintptr_t>(reinterpret_cast<uintptr_t>(context_.workspace), 1),
                                  static_cast<uintptr_t>(kScratchAlignment));
  return reinterpret_cast<void*>(base + static_cast<uintptr_t>(offset));
}

View Call::staged(const View& view, const View& form, Transfers& transfers) {
  if (!view.present()) return view;
  View result = form;
  result.data = view.data;
  if (view.count() == 0 || (view.dtype == form.dtype && same_strides(view, form) && is_aligned(view.data, 16))) {
    return result;
  }
  result.data = scratch_bytes(form.count(), size_of(form.dtype));
  transfers.emplace_back(view, result);
  return result;
}

View Call::input_as(const View& view, const View& form) { return staged(view, form, inputs_); }
View Call::output_as(const View& view, const View& form) { return staged(view, form, outputs_); }
View Call::input(const View& view, DType dtype) {
  return is_ready(view, dtype) ? view : input_as(view, row_major_in(view, dtype));
}
View Call::output(const View& view, DType dtype) {
  return is_ready(view, dtype) ? view : output_as(view, row_major_in(view, dtype));
}

size_t Call::workspace_needed() const { return reserved_ == 0 ? 0 : reserved_ + kScratchAlignment; }

bool Call::start(const char* variant) {
  if (context_.size_only || workspace_needed() > context_.workspace_bytes) return false;
  started_ = true;
  if (logging()) log(variant);
  for (const auto& [original, copy] : inputs_) copy_elements(original, copy, *this);
  return true;
}

void Call::log(const char* variant) const {
  static std::mutex mutex;
  static std::set<std::string> seen;
  const std::string line = text(
      "fatops: ", function_, " ", subject_.dtype, " ", shape_text(subject_), " on ", subject_.device, ": image ",
      gpu_ != nullptr ? gpu_->image.name : isa_name(chosen_isa().isa), ", variant ", variant, refusals_.text(), "\n");
  const std::scoped_lock lock(mutex);
  if (seen.insert(line).second) std::fputs(line.c_str(), stderr);
}

Status Call::finish() {
  Status status;
  if (started_) {
    for (const auto& [original, copy] : outputs_) copy_elements(copy, original, *this);
  } else if (!context_.size_only) {
    const std::string message =
        text("context.workspace must have ", workspace_needed(), " bytes, got ", context_.workspace_bytes);
    status = make_status(Code::needs_workspace, function_, message.c_str());
  }
  status.workspace_bytes = workspace_needed();
  return status;
}

}  // namespace fatops::detail
