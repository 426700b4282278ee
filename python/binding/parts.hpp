#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// OpenSource and Filling.
void bind_parts(nanobind::module_& module);

}  // namespace headrace::python
