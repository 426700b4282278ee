// What `load` shares with other commands.
#pragma once

#include "commands.hpp"
#include "headrace/detail/objects.hpp"
#include "headrace/reader.hpp"

namespace headrace::cli {

struct LoadResult {
  Report report;
  std::size_t tensors = 0;
};

/// What --device names.
DeviceId device_from(const Arguments& arguments);

std::uint64_t total_bytes(const Reader& reader);

/// Loads, with a progress line, and frees what it loaded.
LoadResult timed_load(const Arguments& arguments);

/// Such as "Copied 3 files", with the rate and the routes.
void print_copied(const char* done, const detail::Copied& copied);

/// Runs a job that moves whole files, with a progress line, and prints its report.
void run_copying(const Arguments& arguments, const char* doing, const char* done,
                 const std::function<detail::Copied(const detail::Progress&)>& job);

/// Such as "3.10 GB/s", in bold.
std::string rate_of(const Report& report);

/// Indented lines on the routes, and on why they were not direct.
std::string describe_routes(const Report& report);

/// The rate, the routes, and why they were not direct.
void print_result(const LoadResult& result);

/// Says so where the automatic device is the host.
void mention_missing_gpu(const Arguments& arguments);

}  // namespace headrace::cli
