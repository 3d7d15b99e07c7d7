// One operator call: its device, image, stream and workspace.
#pragma once

#include <utility>
#include <vector>

#include "base/error.h"
#include "core/cpu_isa.h"
#include "core/gpu.h"
#include "core/numeric.h"
#include "core/variants.h"
#include "fatops/image.h"

namespace fatops::detail {

// A call has two phases. First the front and the kernels' launcher say what they need, through `scratch`, `input`
// and `output`, and touch no memory. Then the launcher calls `start`, which is false if the workspace is too small.
// So the workspace size cannot disagree with its use: the same code states both.
class Call {
 public:
  // `subject` gives the device, and the shape that FATOPS_LOG prints. Throws if no image runs on that device.
  Call(const char* function, Operator op, const View& subject, const Context& context);

  void* scratch_bytes(int64_t count, int64_t element_bytes);
  template <typename T>
  FATOPS_HOST_INLINE T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count, sizeof(T)));
  }

  // An operand with the strides and dtype of `form` and 16-byte alignment: `view` itself if it has them, or else a
  // copy in the workspace. `start` fills the copy of an input; `run` writes the copy of an output back.
  View input_as(const View& view, const View& form);
  View output_as(const View& view, const View& form);
  // The same for the row-major form. Absent views stay absent.
  View input(const View& view, DType dtype);
  View output(const View& view, DType dtype);
  View input(const View& view) { return input(view, view.dtype); }
  View output(const View& view) { return output(view, view.dtype); }

  // Where the launcher's plan notes the variants that it passes over.
  FATOPS_HOST_INLINE Refusals& refusals() { return refusals_; }

  // `variant` names the kernels that the launcher has chosen.
  [[nodiscard]] bool start(const char* variant);

  // Calls `on_cpu(instruction set constant)` or `on_gpu()`, and ends the call.
  template <typename OnCpu, typename OnGpu>
  Status run(OnCpu&& on_cpu, [[maybe_unused]] OnGpu&& on_gpu) {
    if (!subject_.device.is_cuda()) {
      with_cpu_isa(on_cpu);
    } else if constexpr (kHasCuda) {
      on_gpu();
    }
    return finish();
  }

  FATOPS_HOST_INLINE int threads() const { return threads_; }
  FATOPS_HOST_INLINE void* stream() const { return context_.stream; }
  FATOPS_HOST_INLINE bool deterministic() const { return context_.deterministic; }
  FATOPS_HOST_INLINE bool allows_tf32() const { return context_.allow_tf32; }
  // Variants follow `gpu().image`, the code that was loaded, never the device's own capability.
  FATOPS_HOST_INLINE const Gpu& gpu() const { return *gpu_; }

 private:
  using Transfers = std::vector<std::pair<View, View>>;  // The caller's view and its copy.

  View staged(const View& view, const View& form, Transfers& transfers);
  size_t workspace_needed() const;
  void log(const char* variant) const;
  Status finish();

  const char* function_;
  const View& subject_;
  const Context& context_;
  DeviceScope scope_;
  const Gpu* gpu_ = nullptr;
  int threads_ = 1;
  int64_t reserved_ = 0;
  bool started_ = false;
  Refusals refusals_;
  Transfers inputs_;
  Transfers outputs_;
};

}  // namespace fatops::detail
