// How a program's processes tell `headrace run` what they moved. They share a file that starts with
// a Record, which each maps and adds to, so that a crash loses nothing. After that they append
// reasons, one JSON array on each line.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace headrace::dropin {

inline constexpr const char* record_variable = "HEADRACE_RUN_RECORD_FILE";

struct Record {
  using Count = std::atomic<std::uint64_t>;
  std::array<Count, 16> routes;  ///< Bytes, by the value of a Route.
  std::array<Count, 2> bytes;    ///< Read, and written.
  Count storage_bytes;
  Count devices;  ///< Bit 0 is the host, and bit N + 1 is GPU N.
};

}  // namespace headrace::dropin
