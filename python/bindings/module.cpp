// fatops._native: runs any described operator on any library's arrays, and reads the library's reports.
#include "module.h"

#include "errors.h"

// The package's caches rely on the GIL. The module does not declare `py::mod_gil_not_used`, so a
// free-threaded Python turns the GIL on when it is imported. The kernels run without it either way.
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
