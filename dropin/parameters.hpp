#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>

namespace headrace::dropin {

/// cuFile's parameters, by the numbers of its enumerations: as set, or else from cufile.json. Only
/// allow_compat_mode and the level of statistics change what the drop-in does. Thread-safe.
struct Parameters {
  Parameters();
  bool allows_compat() const { return flags[1]; }
  int stats_level() const { return static_cast<int>(numbers[0]); }

  std::array<std::atomic<std::size_t>, 12> numbers{};
  std::array<std::atomic<bool>, 12> flags{};
  std::mutex texts_mutex;
  std::array<std::string, 3> texts;
};

}  // namespace headrace::dropin
