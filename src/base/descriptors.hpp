// How the process's limit on descriptors is shared out. The program needs some too.
#pragma once

#include <sys/resource.h>

#include <cstdint>

namespace headrace {

/// Each is what the limit is divided by.
enum class Quota : std::uint8_t {
  cache_entries = 2,   ///< They stay open until their job ends, and connections matter more.
  lasting_files = 4,   ///< Each takes a second descriptor later, for O_DIRECT.
  dataset_shards = 8,  ///< Each takes up to three.
  intermittent_files = 16,
};

inline std::uint64_t descriptors_for(Quota quota) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / static_cast<unsigned>(quota);
}

/// For one that was just opened. The kernel gives the lowest that is free, so its number tells how
/// many the process holds at least.
inline bool is_within(Quota quota, int fd) {
  return static_cast<std::uint64_t>(fd) < descriptors_for(quota);
}

}  // namespace headrace
