#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// Binds saves, Checkpoints, and what headrace.dcp needs.
void bind_save(nanobind::module_& module);

}  // namespace headrace::python
