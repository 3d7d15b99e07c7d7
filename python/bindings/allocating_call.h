// A call whose sizes depend on its data. The array library makes every array that it asks for, and so owns them.
#pragma once

#include <utility>
#include <vector>

#include "arrays.h"
#include "errors.h"
#include "fatops/allocator.h"

namespace fatops::python {

class AllocatingCall {
 public:
  // `like` gives the device.
  AllocatingCall(py::handle backend, py::handle like, const char* name, bool asks_for_tf32 = false);

  // Absent for None.
  View view_of(py::handle array, const char* name) const;
  const View& like() const { return like_; }

  // Calls `body(allocator, context)`, which returns a Status, without the GIL.
  template <typename Body>
  void run(const Body& body) {
    const Status status = [&] {
      const py::gil_scoped_release unlocked;
      return body(Allocator{allocate, this}, context_);
    }();
    if (failure_) std::rethrow_exception(failure_);
    raise_unless_ok(status);
  }

  // The array for a result, which is some rows of one that was allocated. None if it is absent.
  py::object array_of(const View& result) const;

 private:
  static void* allocate(const View& form, void* state);
  std::pair<View, py::object> make(const View& form) const;

  Arrays arrays_;
  View like_;
  Context context_;
  std::vector<std::pair<View, py::object>> made_;
  std::exception_ptr failure_;
};

}  // namespace fatops::python
