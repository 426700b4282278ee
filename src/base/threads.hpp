#pragma once

#include <functional>
#include <span>
#include <thread>

namespace headrace {

/// Starts a named thread that leaves asynchronous signals, such as Ctrl-C, to the program's own
/// threads. It keeps to `cpus` unless that is empty.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

}  // namespace headrace
