// Choosing among an operator's GPU kernels. Each operator's plan.h does that in host code, with these two classes.
#pragma once

#include <string>

namespace fatops::detail {

// A specialised kernel. It has a more general one behind it, which FATOPS_SKIP_VARIANTS can put in its place.
// Define it at namespace scope: that is how the variable learns its name.
class Variant {
 public:
  explicit Variant(const char* name) noexcept;
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;

  const char* name() const { return name_; }
  // Throws if the variable holds a name that no variant has.
  bool is_skipped() const;

 private:
  const char* name_;
  const Variant* next_;
};

// Why a call's faster variants were passed over, which FATOPS_LOG prints.
class Refusals {
 public:
  // Whether `variant` takes the problem. `obstacle` is null if it can, and otherwise a literal that says what it needs.
  bool admits(const Variant& variant, const char* obstacle);

  // Such as "; not quads: it needs a kernel_size of 1". Empty if nothing was refused.
  std::string text() const;

 private:
  static constexpr int kCapacity = 4;
  struct Refusal {
    const char* variant;
    const char* obstacle;
  };
  Refusal refusals_[kCapacity] = {};
  int count_ = 0;
};

}  // namespace fatops::detail
