// Reports as text for people.
#pragma once

#include "commands.hpp"
#include "headrace/detail/objects.hpp"

namespace headrace::cli {

/// Such as "3.10 GB/s".
std::string format_rate(double rate);

/// Such as "Copied 3 files", with the rate and the routes.
void print_copied(const char* done, const detail::Copied& copied);

/// Runs a job that moves whole files, with a progress line, and prints its report.
void run_copying(const Arguments& arguments, const char* doing, const char* done,
                 const std::function<detail::Copied(const detail::Progress&)>& job);

/// In bold.
std::string rate_of(const Report& report);

/// Indented lines on the routes, and on why they were not direct.
std::string describe_routes(const Report& report);

}  // namespace headrace::cli
