#pragma once

#include <mutex>
#include <optional>

#include "headrace/report.hpp"
#include "link.hpp"

namespace headrace {

/// One version of an object on a server. A read gives bytes of that version, or fails.
/// Thread-safe.
class HttpObject {
 public:
  /// Waits for the object's first bytes, which tell its size and version.
  explicit HttpObject(Link link);

  const Link& link() const { return link_; }
  std::uint64_t size() const { return size_; }
  /// Differs between versions. Empty where the server gives no way to tell them apart.
  std::string version() const;
  /// Says so, if that matters.
  std::optional<Reason> caveat() const;

  /// The bytes must lie within the object. `done` may be called before this returns.
  void start(std::uint64_t offset, std::span<std::byte> out, IsAbandoned is_abandoned, Ending done);
  /// Waits. What continues the first bytes is kept with them.
  void fetch(std::uint64_t offset, std::span<std::byte> out);
  /// The first bytes, as far as they are known.
  std::string beginning() const;

 private:
  std::uint64_t copy_known(std::uint64_t offset, std::span<std::byte> out) const;
  Errand errand_for(std::uint64_t offset, std::span<std::byte> out) const;
  void check_opening(const Reply& reply) const;
  void check(const Request& sent, const Reply& reply) const;
  bool is_other_version(const Reply& reply) const;

  const Link link_;
  std::uint64_t size_ = 0;
  std::string origin_;
  std::string tag_;
  std::string modified_;
  mutable std::mutex mutex_;  // guards the next
  std::string beginning_;
};

}  // namespace headrace
