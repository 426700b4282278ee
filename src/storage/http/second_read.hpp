// A server whose validator is made of a file's date does not show a replacement that keeps the
// date, so the ranges that it gives may be of two files. They are of one if all of them, read again
// after the last has arrived, are unchanged.
//
// A model's reader confirms after each tensor, which would take quadratic time. So once that has
// cost enough, every block of the object is summed, and later ranges are compared with those sums.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "storage/http/retrying_client.hpp"
#include "storage/store.hpp"

namespace headrace::storage::http {

Error changed_error(const std::string& name, std::string_view evidence);

/// Keeps the checksums of the ranges that one store has read. Thread-safe.
class SecondRead {
 public:
  /// A model's range must consist of whole blocks, or end with the object.
  static constexpr std::uint64_t block_size = 16 * KiB;
  /// Makes the request for a range, without a sink.
  using MakeRequest = std::function<RequestSpec(Extent)>;

  /// The client must outlive this.
  SecondRead(const RetryingClient& client, std::uint64_t size, MakeRequest make_request)
      : client_(client), size_(size), make_request_(std::move(make_request)) {}

  /// Whether a range that is requested from now on needs no second read.
  bool knows_all_blocks() const;
  /// These enclose an asynchronous read and its `add`. The first returns `knows_all_blocks()`.
  bool begin_read();
  void end_read();
  /// Records a range that has arrived, or throws if it is known to be of another version.
  /// `is_known` is what `knows_all_blocks` gave before its request.
  void add(ReadScope scope, std::uint64_t offset, std::span<const std::byte> bytes, bool is_known);
  bool has_unconfirmed(ReadScope scope) const;
  /// Throws unless the scope's ranges so far are of one version. It can be cancelled.
  void confirm(ReadScope scope);

 private:
  struct Range {
    Extent extent;
    std::vector<std::uint32_t> sums;  // the CRC remainder of each block
  };

  void confirm_shared();
  void sum_all_blocks(std::vector<Range> read);
  void compare(std::span<const Range> ranges) const;
  void fill_sums(std::span<Range> ranges) const;
  void check_same(const Range& range, std::span<const std::uint32_t> sums) const;

  const RetryingClient& client_;
  const std::uint64_t size_;
  const MakeRequest make_request_;
  std::condition_variable read_ended_;
  mutable std::mutex mutex_;  // guards what follows
  std::uint64_t begun_reads_ = 0;
  std::uint64_t ended_reads_ = 0;
  std::map<ReadScope, std::vector<Range>> ranges_;
  // These are for the scope that all of a model's reads share.
  std::size_t confirmed_ = 0;  // the number of leading ranges that passed a comparison
  std::uint64_t repeated_bytes_ = 0;
  std::vector<std::uint32_t> all_sums_;
  bool is_settled_ = false;  // a comparison has passed since all_sums_ was filled
};

}  // namespace headrace::storage::http
