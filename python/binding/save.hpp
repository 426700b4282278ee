#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// Saves, Checkpoints, and what headrace.dcp needs.
void bind_save(nanobind::module_& module);

}  // namespace headrace::python
