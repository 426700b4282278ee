#pragma once

#include <nanobind/nanobind.h>

#include <functional>

#include "headrace/options.hpp"

namespace headrace::python {

/// Wraps a Python callable as the option `credentials`. Any thread may call, copy or destroy the
/// result.
std::function<Credentials()> credentials_from(nanobind::object callback);

/// Has the engine ask botocore and huggingface_hub, where those are installed.
void lend_credential_libraries();

}  // namespace headrace::python
