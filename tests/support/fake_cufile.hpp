// A double of NVIDIA's libcufile, built as a library of its own. Each copy of its file that is
// loaded has its own state.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>

namespace headrace::test {

struct FakeCuFile {
  static constexpr int never = std::numeric_limits<int>::max();

  // How it behaves. Calls are counted from 0.
  std::ptrdiff_t reveal = 0;  ///< From a device address to where the host can reach it.
  int version = 1150;
  int first_posix_call = never;
  int first_failing_call = never;
  int last_failing_call = never;
  int failure = 0;  ///< An errno, or one of cuFile's codes.
  int register_code = 0;
  std::size_t max_bytes = std::numeric_limits<std::size_t>::max();
  bool counts_both = false;
  bool refuses_stats = false;
  bool closes_stdin = false;
  std::function<void(int fd, int call)> before_move;  ///< It may block, as a drive does.

  // What it has seen.
  std::atomic<int> driver_opens = 0;
  std::atomic<int> calls = 0;
  std::atomic<int> handles = 0;
  std::atomic<int> buffers = 0;
  std::atomic<int> buffer_registrations = 0;
  std::atomic<int> unaligned_calls = 0;
  std::atomic<std::uint64_t> unregistered_bytes = 0;
  std::atomic<const void*> last_base = nullptr;
  std::atomic<int> level = 0;
  std::atomic<bool> started = false;
  std::atomic<int> stops = 0;
  std::atomic<bool> logs_here = false;
};

}  // namespace headrace::test
