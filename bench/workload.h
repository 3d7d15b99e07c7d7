// What each family of cases gives the program that times it.
#pragma once

#include <memory>

#include "cases.h"
#include "launch.h"

namespace fatops::bench {

/// The least that one pass must do, counted as in `fatops bench`.
struct Cost {
  double bytes = 0;
  double flop = 0;
};

/// One case's operands on a device. Its constructor sets `forward_` and `backward_`.
class Workload {
 public:
  virtual ~Workload() = default;

  virtual void forward() { forward_(); }
  /// Needs a `forward` before it.
  virtual void backward() { backward_(); }
  /// Throws unless the results of `forward` and `backward` are right.
  virtual void verify() = 0;
  virtual Cost cost(bool of_backward) const = 0;
  /// Whether it is timed with a cold L2 cache.
  virtual bool is_cold() const { return true; }

 protected:
  Launch forward_, backward_;
};

/// Define one at namespace scope, and the program times the cases of the family called `name`.
struct Family {
  using Make = std::unique_ptr<Workload> (*)(const Case&, Device);

  Family(const char* family_name, Make maker) noexcept : name(family_name), make(maker), previous(last) { last = this; }

  const char* name;
  Make make;
  const Family* previous;
  static inline const Family* last = nullptr;
};

template <typename Kind>
std::unique_ptr<Workload> make_workload(const Case& item, Device device) {
  return std::make_unique<Kind>(item, device);
}

}  // namespace fatops::bench
