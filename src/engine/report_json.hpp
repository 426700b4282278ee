// Reports as JSON values, for front ends that add keys of their own before they print one.
#pragma once

#include "headrace/report.hpp"
#include "util/json_output.hpp"

namespace headrace::engine {

/// The object that Report::to_json prints.
Json report_json(const Report& report);

}  // namespace headrace::engine
