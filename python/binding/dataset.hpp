#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

void bind_dataset(nanobind::module_& module);

}  // namespace headrace::python
