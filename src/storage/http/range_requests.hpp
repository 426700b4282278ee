// Requests for ranges of an object, and the checks of their replies.
#pragma once

#include <optional>
#include <string>

#include "storage/http/retrying_client.hpp"
#include "storage/http/validator.hpp"
#include "storage/second_read.hpp"

namespace headrace::storage::http {

struct ContentRange {
  Extent extent;
  std::uint64_t total = 0;
};

/// Reads a header such as "bytes 0-99/1234".
std::optional<ContentRange> content_range_of(const Reply& reply);
/// Whether the reply holds the whole object. Some servers give status 200 for a range too.
bool is_whole(const Reply& reply);
[[noreturn]] void fail_no_ranges(const std::string& name);
/// Throws unless the reply holds the bytes that were asked for, or the first of them.
void check_range(const std::string& name, Extent asked, const Reply& reply);

/// One version of an object. A request fails if its reply shows another. Thread-safe.
class ObjectVersion final : public RangeSource {
 public:
  /// `origin` is that of the reply which gave the validator, after redirects.
  ObjectVersion(RetryingClient client, std::uint64_t size, Validator validator, std::string origin)
      : client_(std::move(client)),
        size_(size),
        validator_(std::move(validator)),
        origin_(std::move(origin)) {}

  /// The request has no sink, and must end while this object lives.
  RequestSpec request_for(Extent range) const;

  const std::string& name() const override { return client_.name(); }
  std::string identity() const override { return client_.target().identity(); }
  std::uint64_t size() const override { return size_; }
  unsigned depth() const override { return client_.depth(); }
  void start(Extent range, Receive receive, CancelToken cancel, DoneCallback done) const override;

 private:
  bool is_other_version(const Reply& reply) const;
  void check_reply(const Request& sent, const Reply& reply) const;

  const RetryingClient client_;
  const std::uint64_t size_;
  const Validator validator_;
  const std::string origin_;
};

}  // namespace headrace::storage::http
