// What the command does with reports. It may change in any release.
#pragma once

#include "headrace/report.hpp"

namespace headrace::detail {

/// Adds the bytes, times and reasons of a job that followed.
void add_to(Report& total, const Report& report);

}  // namespace headrace::detail
