// The parts of headrace._native. Each function adds the bindings that its source file holds.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

namespace nb = nanobind;

/// Binds ErrorKind and ErrorCause, and makes Errors raise the exceptions of headrace/_errors.py.
void bind_errors(nb::module_& module);
/// Binds Report and DatasetReport, so that any bound function may return one.
void bind_reports(nb::module_& module);
/// Binds the load jobs, Reader, ModelReader and its background reads.
void bind_model(nb::module_& module);
void bind_dataset(nb::module_& module);
/// Binds File, Transfer, and the functions that find a buffer's memory.
void bind_file(nb::module_& module);
/// Must follow `bind_file`.
void bind_table(nb::module_& module);
/// Binds saves, Checkpoints, and what headrace.dcp needs.
void bind_save(nb::module_& module);
void bind_checkpoints(nb::module_& module);
/// These two bind what `headrace.enable()` needs.
void bind_hooks(nb::module_& module);
void bind_methods(nb::module_& module);

}  // namespace headrace::python
