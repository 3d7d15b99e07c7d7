// fatops._native: runs any described operator on any library's arrays, and reads the library's reports.
#include "module.h"

#include "errors.h"

PYBIND11_MODULE(_native, module) {
  using namespace fatops::python;
  py::register_local_exception<NoImageError>(module, "NoImageError", PyExc_RuntimeError);
  py::register_local_exception<UnusualArgument>(module, "UnusualArgument", PyExc_ValueError);
  bind_runtime(module);
  bind_arrays(module);
  bind_operators(module);
  bind_routes(module);
  bind_maps(module);
  bind_network(module);
}
