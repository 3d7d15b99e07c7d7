#include "allocating_call.h"

#include <cstring>

namespace fatops::python {

AllocatingCall::AllocatingCall(py::handle backend, py::handle like, const char* name, bool asks_for_tf32)
    : arrays_(backend), like_(view_of(like, name)) {
  fatops_view device = arrays_.view_of(like, name);
  device.dtype = FATOPS_FLOAT32;  // A network may multiply in fp32 whatever its input is.
  arrays_.enter(like, device, asks_for_tf32);
  const fatops_context& given = arrays_.context();
  context_.stream = given.stream;
  context_.threads = given.threads;
  context_.allow_tf32 = given.allow_tf32 != 0;
}

View AllocatingCall::view_of(py::handle array, const char* name) const {
  const fatops_view described = arrays_.view_of(array, name);
  View view;
  std::memcpy(static_cast<void*>(&view), &described, sizeof(view));
  return view;
}

std::pair<View, py::object> AllocatingCall::make(const View& form) const {
  View view = dense_view(nullptr, form.dtype, form.device, form.sizes, form.rank);
  fatops_view wanted;
  std::memcpy(&wanted, &view, sizeof(wanted));
  py::object array = arrays_.allocate(wanted);
  view.data = wanted.data;
  return {view, std::move(array)};
}

void* AllocatingCall::allocate(const View& form, void* state) {
  auto& self = *static_cast<AllocatingCall*>(state);
  const py::gil_scoped_acquire locked;
  try {
    return self.made_.emplace_back(self.make(form)).first.data;
  } catch (...) {
    self.failure_ = std::current_exception();
    return nullptr;
  }
}

py::object AllocatingCall::array_of(const View& result) const {
  if (!result.present()) return py::none();
  if (result.count() == 0) return make(result).second;
  for (const auto& [whole, array] : made_) {
    const auto offset = reinterpret_cast<intptr_t>(result.data) - reinterpret_cast<intptr_t>(whole.data);
    if (offset < 0 || offset >= whole.count() * size_of(whole.dtype)) continue;
    if (result.sizes[0] == whole.sizes[0]) return array;
    const int64_t first = offset / (whole.strides[0] * size_of(whole.dtype));
    return array[py::slice(first, first + result.sizes[0], 1)];
  }
  throw std::logic_error("a result lies in no array of its call");
}

}  // namespace fatops::python
