// The file through which a program's processes tell `headrace run` what they transferred.
//
// It starts with a RunRecord, which each process maps and adds to, so that a crash loses nothing.
// Reasons are appended after it, as one JSON array per line.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace headrace::dropin {

inline constexpr const char* record_variable = "HEADRACE_RUN_RECORD_FILE";

struct RunRecord {
  using Count = std::atomic<std::uint64_t>;
  std::array<Count, 16> routes;  ///< Bytes, indexed by Route.
  std::array<Count, 2> bytes;    ///< Bytes read, and bytes written.
  Count storage_bytes;
  Count devices;  ///< Bit 0 is the host, and bit N + 1 is GPU N.
};

}  // namespace headrace::dropin
