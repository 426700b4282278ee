// What a job gives back to Python: a report, or an exception.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// Binds ErrorKind and ErrorCause, and makes Errors raise the exceptions of headrace/_errors.py.
void bind_errors(nanobind::module_& module);

/// Binds Report and DatasetReport, so that any bound function may return one.
void bind_reports(nanobind::module_& module);

}  // namespace headrace::python
