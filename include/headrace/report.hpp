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
  staged,       ///< Storage to a pinned buffer by O_DIRECT, then to the GPU.
  cached,       ///< Page cache to a pinned buffer by pread, then to the GPU.
  mapped,       ///< Page cache, pinned in place, to the GPU.
  compat,       ///< Through cuFile's own host buffer. Never by choice.
  unconfirmed,  ///< Through cuFile, with no evidence either way.
  remote,       ///< An HTTP or S3 server to a host buffer, then to the GPU.
};

std::string_view to_string(Route route);
/// Throws if no route has that name.
Route parse_route(std::string_view name);

/// An explanation in a report. `code` is for programs; `message` and `fix` are for people.
struct Reason {
  std::string code;
  std::string message;
  std::string fix;  ///< Empty where none is needed or known.
};

/// What a job did.
struct Report {
  std::uint64_t bytes = 0;          ///< Delivered into memory, or written.
  std::uint64_t storage_bytes = 0;  ///< Read from or written to storage, without headers.
  double seconds = 0;
  double cpu_seconds = 0;  ///< Used by the whole process during the job.
  std::string device;
  unsigned threads = 0;                   ///< The engine's threads that could copy.
  std::map<Route, std::uint64_t> routes;  ///< Sums to `bytes`.
  bool verified = false;                  ///< Whether every byte was checked against checksums.
  std::vector<Reason> not_direct;
  std::vector<Reason> fallbacks;  ///< What this machine refused, and what was done instead.

  std::vector<std::string> missing;     ///< load_into: targets that nothing filled.
  std::vector<std::string> unexpected;  ///< load_into: tensors that have no target.
  /// save_async: the bytes by where the snapshot held them: "gpu", "pinned", "host" or "streamed".
  std::map<std::string, std::uint64_t> snapshot;
  /// The bytes that came from packed files, by where they were decoded: "cpu" or "gpu".
  std::map<std::string, std::uint64_t> decoded;
  /// Whether bytes that were not in the page cache filled it or bypassed it, and why. Each code
  /// starts with "fill_" or "bypass_".
  std::vector<Reason> page_cache;

  /// How the work of another report relates to this one's.
  enum class Merge : std::uint8_t {
    /// It moved other bytes, afterwards. Bytes, routes and times add up, and devices, reasons and
    /// `missing` are joined. The result is `verified`, and a tensor is `unexpected`, only if so in
    /// both. `threads` is the greater, and `snapshot` the later one that is not empty.
    next_step,
    /// It moved the same bytes a second time, such as the writes of a copy. Only its fallbacks
    /// are added, so that no byte counts twice.
    same_bytes,
  };

  /// Makes this the report of both. A reason of `other` is added only if its code is new.
  void merge(const Report& other, Merge relation = Merge::next_step);

  /// One JSON object, in ASCII, with the members' names as keys.
  std::string to_json() const;
};

}  // namespace headrace
