// The parts of fatops._native: one for each file beside this one.
#pragma once

#include <pybind11/pybind11.h>

namespace fatops::python {

void bind_runtime(pybind11::module_& module);
void bind_arrays(pybind11::module_& module);
void bind_operators(pybind11::module_& module);
void bind_routes(pybind11::module_& module);
void bind_maps(pybind11::module_& module);
void bind_network(pybind11::module_& module);

}  // namespace fatops::python
