// Running out of host memory, with errors that name the file and the limit.
#pragma once

#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include "headrace/error.hpp"

namespace headrace::node {

/// The bytes that this process can still allocate and fill: the host's available memory, within
/// the cgroup's limit, `ulimit -v` and `ulimit -d`.
std::uint64_t allocatable_host_memory();

/// The tightest of those limits, as a clause such as "this process's address space is limited to
/// 2.00 GB (ulimit -v)".
std::string host_memory_limit();

/// The error that replaces a std::bad_alloc. `file` is what was being read, and may be empty.
Error out_of_host_memory(std::string_view file);

/// Throws unless there is room to allocate `bytes` for reading `file`. Call it before a large
/// allocation, since a cgroup kills a process that exceeds its limit. Small sizes pass at no cost.
void check_host_memory(std::string_view file, std::uint64_t bytes);

/// Returns `read()`, but turns a std::bad_alloc into an error that names `file`.
template <class Read>
auto name_file_if_out_of_memory(std::string_view file, Read read) {
  try {
    return read();
  } catch (const std::bad_alloc&) {
    throw out_of_host_memory(file);
  }
}

}  // namespace headrace::node
