#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// Binds the load from a `bytes` object, and the save to one.
void bind_bytes(nanobind::module_& module);

}  // namespace headrace::python
