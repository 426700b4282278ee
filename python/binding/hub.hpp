#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

/// Binds what _hub.py needs to download exactly the files that a load reads.
void bind_hub(nanobind::module_& module);

}  // namespace headrace::python
