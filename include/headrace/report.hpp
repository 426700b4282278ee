#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

/// A way for bytes to travel. docs/routes.md says when each is chosen.
enum class Route : std::uint8_t {
  direct,       ///< Storage to GPU by DMA, as cuFile's counters confirm.
  staged,       ///< Storage to a pinned slot by O_DIRECT, then to the GPU.
  cached,       ///< Page cache to a pinned slot by pread, then to the GPU.
  mapped,       ///< Page cache, pinned in place, to the GPU.
  compat,       ///< Through cuFile's own host buffer. Never by choice.
  unconfirmed,  ///< Through cuFile, with no evidence either way.
  remote,       ///< An HTTP or S3 server to a slot, then to the GPU.
};

std::string_view to_string(Route route);
/// Throws if no route has that name.
Route parse_route(std::string_view name);

/// Why something went as it did. `code` is for programs; the other two are for people.
struct Reason {
  std::string code;
  std::string message;
  std::string fix;  ///< Empty where none is needed or known.
};

/// What a job did.
struct Report {
  std::uint64_t bytes = 0;          ///< Delivered into memory, or written.
  std::uint64_t storage_bytes = 0;  ///< Read or written for that, not counting headers.
  double seconds = 0;
  double cpu_seconds = 0;  ///< Used by the whole process during the job.
  std::string device;
  unsigned threads = 0;                   ///< That copied from the page cache.
  std::map<Route, std::uint64_t> routes;  ///< Sums to `bytes`.
  bool verified = false;                  ///< Whether all was checked against checksums.
  std::vector<Reason> not_direct;
  std::vector<Reason> fallbacks;  ///< What the node refused, and what was done about it.

  std::vector<std::string> missing;     ///< load_into: targets that the source lacks.
  std::vector<std::string> unexpected;  ///< load_into: tensors that have no target.
  /// save_async: the bytes by where they waited, which is "gpu", "pinned", "host" or "streamed".
  std::map<std::string, std::uint64_t> snapshot;
  /// The bytes that came from packed files, by where they were decoded: "cpu" or "gpu".
  std::map<std::string, std::uint64_t> decoded;

  /// One JSON object, in ASCII, with the members' names as keys.
  std::string to_json() const;
};

}  // namespace headrace
