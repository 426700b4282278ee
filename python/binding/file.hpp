#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// File, Transfer, and the functions that find a buffer's memory.
void bind_file(nanobind::module_& module);

}  // namespace headrace::python
