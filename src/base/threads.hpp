#pragma once

#include <functional>
#include <span>
#include <thread>

namespace headrace {

/// Starts a named thread that leaves asynchronous signals, such as Ctrl-C, to the program's own
/// threads. It keeps to `cpus` unless that is empty.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

struct CpuTime {
  double user = 0;
  double system = 0;
};

/// Of all the threads that `start_thread` has started in this process.
CpuTime own_threads_time();

/// Calls `each` with every number below `count`, on this thread and on others for as many cores as
/// saturate memory. It must not throw.
void in_parallel(const char* name, std::size_t count, const std::function<void(std::size_t)>& each);

}  // namespace headrace
