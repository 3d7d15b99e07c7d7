#include "core/variants.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string_view>

#include "base/error.h"

namespace fatops::detail {
namespace {

constexpr const char* kVariable = "FATOPS_SKIP_VARIANTS";

// The head of a list of all variants. It is written only while the library is loaded.
const Variant* last_defined = nullptr;

}  // namespace

Variant::Variant(const char* name) noexcept : name_(name), next_(last_defined) { last_defined = this; }

bool Variant::is_skipped() const {
  // getenv is slow, and races with another thread's setenv, so only those who had set the variable pay for it.
  static const bool is_in_use = std::getenv(kVariable) != nullptr;
  const char* value = is_in_use ? std::getenv(kVariable) : nullptr;
  if (value == nullptr) return false;
  std::set<std::string_view> known;
  for (const Variant* each = last_defined; each != nullptr; each = each->next_) known.insert(each->name_);
  bool skipped = false;
  for (std::string_view rest = value; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(','));
    if (known.count(name) == 0) {
      std::string names;
      for (const std::string_view each : known) names.append(names.empty() ? "" : ", ").append(each);
      reject(kVariable, " must list variants (", names, "), got '", std::string(name), "'");
    }
    skipped = skipped || name == name_;
    rest.remove_prefix(std::min(name.size() + 1, rest.size()));
  }
  return skipped;
}

bool Refusals::admits(const Variant& variant, const char* obstacle) {
  if (variant.is_skipped()) obstacle = "FATOPS_SKIP_VARIANTS names it";
  if (obstacle != nullptr && count_ < kCapacity) refusals_[count_++] = {variant.name(), obstacle};
  return obstacle == nullptr;
}

std::string Refusals::text() const {
  std::string all;
  for (int index = 0; index < count_; ++index) {
    all += detail::text("; not ", refusals_[index].variant, ": ", refusals_[index].obstacle);
  }
  return all;
}

}  // namespace fatops::detail
