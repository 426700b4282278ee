// Formats transfer reports as text.
#pragma once

#include "commands.hpp"
#include "tools/copy/copy.hpp"

namespace headrace::cli {

/// Such as "3.10 GB/s".
std::string format_rate(double rate);

/// Prints a line such as "Copied 3 files", with the rate and the routes. `done` is the verb.
void print_copied(const char* done, const tools::copy::CopyResult& copied);

/// Runs a job that moves whole files, with a progress line, and prints its report.
void run_copying(
    const Arguments& arguments, const char* doing, const char* done,
    const std::function<tools::copy::CopyResult(const tools::copy::CopyProgress&)>& job);

/// The report's rate, in bold.
std::string rate_of(const Report& report);

/// Indented lines that list the routes, and the reasons why they were not direct.
std::string describe_routes(const Report& report);

}  // namespace headrace::cli
