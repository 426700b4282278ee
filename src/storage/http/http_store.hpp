// The stores that talk to an HTTP server, and the schemes http:// and https://.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "storage/http/range_requests.hpp"
#include "storage/http/retrying_client.hpp"
#include "storage/http/spool.hpp"
#include "storage/http/validator.hpp"
#include "storage/scheme.hpp"
#include "storage/store.hpp"

namespace headrace::storage::http {

extern const Scheme http_scheme;
extern const Scheme https_scheme;

/// The base of the stores that download or upload one object through a RetryingClient.
// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class UrlStore : public Store, public RemoteStore {
 public:
  const StoreTraits& traits() const final { return traits_; }
  RemoteStore* remote() final { return this; }
  std::uint64_t server() const final { return client_.target().server(); }
  unsigned depth() const override { return client_.depth(); }

 protected:
  explicit UrlStore(RetryingClient client)
      : client_(std::move(client)),
        traits_{.name = client_.name(), .alignment = 1, .origin = client_.target().origin()} {}

  const RetryingClient client_;
  StoreTraits traits_;
};

/// Reads one version of an object, with a range request for each access. A read gives bytes of that
/// version, or fails. Reads must lie within the object.
///
/// Every reply must carry the validator of the first. If that is only a date, the object's first
/// bytes (its *prefix*) are compared again after each read. If it is an ETag made of a date, they
/// are compared after the last of the reads that overlap in time. Unless the prefix depends on all
/// the data, such an object is read twice instead; see SecondRead. An object with no usable
/// validator cannot be read in ranges, so it is downloaded in one reply when it is opened.
class HttpStore : public UrlStore {
 public:
  /// Waits for the object's prefix, whose reply tells the size and the version. Opening::read is
  /// for raw bytes, which nobody compares with the object's checksums.
  explicit HttpStore(RetryingClient client, Opening opening = Opening::immutable);
  /// For an immutable object whose size is known. Sends no request.
  HttpStore(RetryingClient client, std::uint64_t size);

  /// Bytes that continue the prefix are kept with it.
  void read(std::uint64_t offset, std::span<std::byte> out) override;
  /// May call `done` before it returns.
  void start(const Access& access, Completion done) override;
  std::vector<Reason> fallbacks() override;

  /// An object whose ETag is made of a date has a key only if its prefix is all of it, or
  /// fixes the checksums by which its reader verifies the rest.
  std::optional<CacheKey> cache_key() const override;
  std::string known_prefix() const override;
  SecondRead* version_record() override { return second_read_.get(); }
  void join(const std::shared_ptr<SecondRead>& shared) override;
  void check_prefix() override;
  /// The header X-Linked-Etag, in which the hub gives the hash of a file. May be empty.
  const std::string& linked_tag() const { return linked_tag_; }

 private:
  using Strength = Validator::Strength;

  bool is_immutable() const { return client_.target().is_immutable(); }
  bool relies_on(Strength strength) const {
    return !is_immutable() && validator_.strength == strength;
  }
  bool relies_on_date() const {
    return relies_on(Strength::date) || relies_on(Strength::dated_tag);
  }

  void read_prefix();
  void wait_for_date_to_pass();
  void download_whole();
  void begin_second_read();
  std::string make_version() const;

  std::uint64_t copy_known(std::uint64_t offset, std::span<std::byte> out) const;
  RequestSpec request_for(std::uint64_t offset, std::span<std::byte> out) const;
  void start_recorded(std::uint64_t offset, std::span<std::byte> blocks, std::uint64_t known,
                      CancelToken cancel, DoneCallback done);
  void read_and_record(std::uint64_t offset, std::span<std::byte> out);
  void compare_prefix(CancelToken cancel, DoneCallback done) const;
  void check_first_reply(const Reply& reply) const;

  std::string first_origin_;  // of the first reply, after redirects
  std::string linked_tag_;
  Validator validator_;
  bool is_cacheable_ = is_immutable();
  std::optional<Spool> spool_;
  std::shared_ptr<const ObjectVersion> version_;
  std::shared_ptr<SecondRead> second_read_;
  std::size_t object_number_ = 0;  // in second_read_
  bool is_read_twice_ = false;
  std::atomic<unsigned> running_reads_ = 0;
  mutable std::mutex mutex_;  // guards prefix_
  std::string prefix_;
};

}  // namespace headrace::storage::http
