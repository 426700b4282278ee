#pragma once

#include <nanobind/nanobind.h>

#include <functional>

#include "headrace/options.hpp"

namespace headrace::python {

/// For the option `credentials`. Any thread may call the result, copy it or let go of it.
std::function<Credentials()> credentials_from(nanobind::object callback);

/// Has the engine ask botocore and huggingface_hub, where those are installed.
void lend_credential_libraries();

}  // namespace headrace::python
