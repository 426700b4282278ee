// The bindings for reading models: the jobs, Reader, ModelReader and its background reads.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace::python {

void bind_model(nanobind::module_& module);

}  // namespace headrace::python
