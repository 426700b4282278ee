// What the benchmarks do to their scratch files.
#pragma once

#include <filesystem>

#include "headrace/file.hpp"
#include "run.hpp"

namespace headrace::bench {

/// The bytes that a scratch file may take in the folder, which leaves some for others.
std::uint64_t room_in(const std::filesystem::path& folder);
/// Throws unless there is that much.
void check_room(const std::filesystem::path& folder, std::uint64_t bytes);

/// Through the engine, on a thread for each lane. A write ends with a sync.
Measurement measure_route(const File& file, Route route, const Region& memory,
                          const Workload& workload, const Poll& poll);

/// Why the route does not work for the file, if it does not. A write changes the file's first
/// bytes.
std::optional<std::string> route_refusal(const File& file, Route route, bool writes,
                                         const Region& memory);

}  // namespace headrace::bench
