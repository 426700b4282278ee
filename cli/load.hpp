// What `load` shares with other commands.
#pragma once

#include "commands.hpp"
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

/// The rate, the routes, and why they were not direct.
void print_result(const LoadResult& result);

/// Says so where the automatic device is the host.
void mention_missing_gpu(const Arguments& arguments);

}  // namespace headrace::cli
