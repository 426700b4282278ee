// What this process is allowed, which matters to the other routes too.
#include <fmt/core.h>

#include <algorithm>

#include "headrace/detail/sizes.hpp"
#include "io_queue.hpp"
#include "rules.hpp"

namespace headrace::checkup {
namespace {

void judge_uring(Case& at, const Host& host) {
  if (!host.uring_error) return at.unknown({"io_uring", "io_uring was not tried.", ""});
  if (*host.uring_error == 0) return at.pass("io_uring", "io_uring works.");
  at.warn(uring_refusal(*host.uring_error, host.memlock.value_or(UINT64_MAX)));
}

void judge_memlock(Case& at, const Host& host) {
  if (!host.memlock) return at.unknown({"memlock", "The memlock limit is not known.", ""});
  if (*host.memlock == UINT64_MAX) return at.pass("memlock", "There is no memlock limit.");
  const Mount* mount = at.mount();
  // RDMA in user space registers its buffers against the limit. CUDA's pinning does not.
  const bool registers = mount != nullptr && (mount->type == "wekafs" || mount->type == "gpfs");
  const std::string limit = format_bytes(*host.memlock);
  if (!registers && *host.memlock >= MiB) {
    return at.pass("memlock", fmt::format("The memlock limit, {}, is enough here.", limit));
  }
  at.warn({"memlock_low",
           fmt::format("The memlock limit is {}, which {} may exceed.", limit,
                       registers ? "RDMA" : "io_uring"),
           "Raise it with 'ulimit -l', or Docker's '--ulimit memlock=-1'."});
}

}  // namespace

void judge_process(Case& at) {
  const Host host = at.facts.host.value_or(Host());
  judge_uring(at, host);
  judge_memlock(at, host);
}

}  // namespace headrace::checkup
