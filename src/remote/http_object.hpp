#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "link.hpp"
#include "spool.hpp"
#include "validator.hpp"

namespace headrace {

/// One version of an object on a server. A read gives bytes of that version, or fails.
/// Thread-safe.
///
/// Every reply must carry the validator of the first. Where that is only a date, the first bytes
/// are compared again after each read; where it is an ETag made of a date, after the last of the
/// reads that overlap in time. An object with no usable validator cannot be read in ranges, so it
/// is downloaded in one reply when it is opened.
class HttpObject {
 public:
  /// Waits for the object's first bytes, which tell its size and version.
  explicit HttpObject(Link link);
  /// For an immutable object whose size is known. Sends no request.
  HttpObject(Link link, std::uint64_t size);

  const Link& link() const { return link_; }
  std::uint64_t size() const { return size_; }
  /// Differs between versions.
  const std::string& version() const { return version_; }
  /// Whether the server promises that a later open with this version has the same bytes.
  bool is_cacheable() const { return is_immutable() || validator_.has_strong_tag(); }
  /// Whether a change that keeps the object's date and size may keep its version too.
  bool has_dated_tag() const {
    return !is_immutable() && validator_.strength == Validator::Strength::dated_tag;
  }
  /// Whether it was downloaded into a temporary file.
  bool is_spooled() const { return spool_.has_value(); }

  /// The bytes must lie within the object. `done` may be called before this returns.
  void start(std::uint64_t offset, std::span<std::byte> out, const IsAbandoned& is_abandoned,
             Ending done);
  /// Waits. What continues the first bytes is kept with them.
  void fetch(std::uint64_t offset, std::span<std::byte> out);
  /// The first bytes, as far as they are known.
  std::string beginning() const;

 private:
  bool is_immutable() const { return link_.target().is_immutable(); }
  bool has_only_date() const {
    return !is_immutable() && validator_.strength == Validator::Strength::date;
  }

  void read_beginning();
  void wait_for_date_to_pass();
  void download_whole();
  std::string make_version() const;

  std::uint64_t copy_known(std::uint64_t offset, std::span<std::byte> out) const;
  Errand errand_for(std::uint64_t offset, std::span<std::byte> out) const;
  void compare_beginning(IsAbandoned is_abandoned, Ending done) const;
  void check_opening(const Reply& reply) const;
  void check(const Request& sent, const Reply& reply) const;
  bool is_other_version(const Reply& reply) const;

  const Link link_;
  std::uint64_t size_ = 0;
  std::string origin_;
  Validator validator_;
  std::string version_;
  std::optional<Spool> spool_;
  std::atomic<unsigned> running_reads_ = 0;
  mutable std::mutex mutex_;  // guards the next
  std::string beginning_;
};

}  // namespace headrace
