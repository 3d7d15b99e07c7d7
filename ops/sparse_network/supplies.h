// The caller's allocator and context, for a call that is made of other calls.
#pragma once

#include <vector>

#include "base/error.h"
#include "fatops/allocator.h"

namespace fatops::detail::network {

// Of the arrays that are cut from a larger one.
constexpr int64_t kBlockAlignment = 256;

// Turns an inner call's failure into the outer one's.
void throw_unless_ok(const Status& status);

// `count` indices of axis 0 from `first` on.
View some_rows(View view, int64_t first, int64_t count);

class Supplies {
 public:
  Supplies(const char* function, Device device, const Allocator& allocator, const Context& context);

  // A new row-major array.
  View array(DType dtype, const std::vector<int64_t>& sizes) const;

  // Takes `bytes` at once, from which `temporary` then cuts its arrays while they fit.
  void reserve_pool(int64_t bytes);
  const View& pool() const { return pool_; }
  // An array that the caller will not be given.
  View temporary(DType dtype, const std::vector<int64_t>& sizes);

  // Calls `inner(context)`, which returns a Status, with as much workspace as it asks for.
  template <typename Inner>
  void run(const Inner& inner) {
    Status status = inner(context_);
    if (status.code == Code::needs_workspace) {
      context_.workspace = temporary(DType::u8, {static_cast<int64_t>(status.workspace_bytes)}).data;
      context_.workspace_bytes = status.workspace_bytes;
      status = inner(context_);
    }
    throw_unless_ok(status);
  }

  const char* function() const { return function_; }
  Device device() const { return device_; }
  const Context& context() const { return context_; }

 private:
  const char* function_;
  Device device_;
  Allocator allocator_;
  Context context_;
  View pool_;
  int64_t pool_used_ = 0;
};

}  // namespace fatops::detail::network
