// Binds what is not an operator.
#include <pybind11/stl.h>

#include "errors.h"
#include "fatops/inspect.h"
#include "module.h"

namespace fatops::python {
namespace {

std::vector<std::string> names_of(const ImageList& list) {
  std::vector<std::string> names(list.count);
  for (int32_t index = 0; index < list.count; ++index) names[index] = list.images[index].name;
  return names;
}

// (image, kind, device name, reason, images present). Where no image runs, the first is None and the reason says why.
py::tuple report_image(int32_t op, int32_t device) {
  constexpr const char* kKinds[] = {"cpu", "sass", "ptx"};
  ImageReport report;
  const Status status =
      selected_image(static_cast<Operator>(op), device < 0 ? Device::cpu() : Device::cuda(device), &report);
  const std::vector<std::string> present = names_of(report.present);
  if (status.code == Code::no_image) return py::make_tuple(py::none(), "", "", status.message, present);
  raise_unless_ok(status);
  return py::make_tuple(report.image.name, kKinds[static_cast<int>(report.image.kind)], report.device_name,
                        report.reason, present);
}

void confirm(int32_t op, int32_t device) {
  raise_unless_ok(confirm_image(static_cast<Operator>(op), Device::cuda(device)));
}

// Runs one of the library's for_each functions over a buffer, with a visitor that appends to a vector.
template <typename Item, typename Visitor>
std::vector<Item> collect(const py::buffer& file, Status (*for_each)(const void*, size_t, Visitor, void*),
                          std::common_type_t<Visitor> append) {
  const py::buffer_info bytes = file.request();
  std::vector<Item> items;
  raise_unless_ok(for_each(bytes.ptr, bytes.size * bytes.itemsize, append, &items));
  return items;
}

using FatbinTuple = std::tuple<std::vector<std::string>, int32_t, bool>;

std::vector<FatbinTuple> list_fatbins(const py::buffer& file) {
  return collect<FatbinTuple>(file, for_each_fatbin, [](const FatbinReport& fatbin, void* items) {
    static_cast<std::vector<FatbinTuple>*>(items)->emplace_back(names_of(fatbin.images), fatbin.ptx_version,
                                                                fatbin.has_kernels);
  });
}

std::vector<py::bytes> list_needed_libraries(const py::buffer& file) {
  return collect<py::bytes>(file, for_each_needed_library, [](const char* name, void* items) {
    static_cast<std::vector<py::bytes>*>(items)->emplace_back(name);
  });
}

std::optional<std::string> choose(const std::vector<std::string>& images, int32_t capability) {
  std::vector<const char*> names(images.size());
  for (size_t index = 0; index < images.size(); ++index) names[index] = images[index].c_str();
  int32_t chosen = -1;
  raise_unless_ok(choose_image(names.data(), static_cast<int32_t>(names.size()), capability, &chosen));
  return chosen < 0 ? std::nullopt : std::optional(images[chosen]);
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("version", version);
  module.def("cuda_device_count", cuda_device_count);
  module.def("cuda_toolkit_version", cuda_toolkit_version);
  module.def("selected_image", report_image);
  module.def("confirm_image", confirm);
  module.def("fatbins", list_fatbins);
  module.def("needed_libraries", list_needed_libraries);
  module.def("choose_image", choose);
}

}  // namespace fatops::python
