#include "node/memory.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "node/system.hpp"
#include "util/error.hpp"
#include "util/handles.hpp"
#include "util/text.hpp"

namespace headrace::node {
namespace {

struct ResourceLimit {
  int resource;
  std::size_t statm_column;  // where /proc/self/statm counts the pages in use
  const char* subject;
  const char* command;
};

constexpr std::array resource_limits{ResourceLimit{RLIMIT_AS, 0, "address space", "ulimit -v"},
                                     ResourceLimit{RLIMIT_DATA, 5, "data size", "ulimit -d"}};

struct Headroom {
  std::uint64_t bytes = 0;
  const ResourceLimit* limit = nullptr;  // null if the host or the cgroup is the tightest
  std::uint64_t limit_bytes = 0;
};

std::uint64_t bytes_in_use(const ResourceLimit& limit) {
  const std::string statm = read_small_file("/proc/self/statm").value_or("");
  const auto columns = split(statm, ' ');
  if (limit.statm_column >= columns.size()) return 0;
  return parse_number<std::uint64_t>(columns[limit.statm_column]).value_or(0) * page_size();
}

Headroom smallest_headroom() {
  Headroom smallest{available_host_memory()};
  for (const ResourceLimit& limit : resource_limits) {
    rlimit value{};
    if (::getrlimit(limit.resource, &value) != 0 || value.rlim_cur == RLIM_INFINITY) continue;
    const std::uint64_t left = value.rlim_cur - std::min(value.rlim_cur, bytes_in_use(limit));
    if (left < smallest.bytes) smallest = {left, &limit, value.rlim_cur};
  }
  return smallest;
}

}  // namespace

std::uint64_t allocatable_host_memory() { return smallest_headroom().bytes; }

std::string host_memory_limit() {
  const auto [bytes, limit, limit_bytes] = smallest_headroom();
  if (limit == nullptr) {
    return fmt::format("the host and the cgroup's memory limit leave this process {}",
                       format_bytes(bytes));
  }
  return fmt::format("this process's {} is limited to {} ({})", limit->subject,
                     format_bytes(limit_bytes), limit->command);
}

Error out_of_host_memory(std::string_view file) {
  return {ErrorKind::out_of_memory,
          fmt::format("{}{}out of host memory: {}", file, file.empty() ? "" : ": ",
                      host_memory_limit()),
          ENOMEM};
}

void check_host_memory(std::string_view file, std::uint64_t bytes) {
  // Reading the limits takes several files of /proc and /sys.
  constexpr std::uint64_t min_checked = 16 * MiB;
  if (bytes < min_checked) return;
  const std::uint64_t left = allocatable_host_memory();
  if (bytes <= left) return;
  throw Error(ErrorKind::out_of_memory,
              fmt::format("{}: out of host memory: reading it takes about {} and {} is left; {}",
                          file, format_bytes(bytes), format_bytes(left), host_memory_limit()),
              ENOMEM);
}

}  // namespace headrace::node
