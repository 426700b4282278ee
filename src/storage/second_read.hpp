// A server whose validator is made of a file's date does not show a replacement that keeps the
// date, so the ranges that it gives may be of two versions. They are of one if all of them, read
// again after the last has arrived, are unchanged.
//
// A job that confirms after each of many reads would take quadratic time. So once that has cost
// enough, the blocks that the job may still read are downloaded for their checksums alone. A later
// read of such a block is its second read.
#pragma once

#include <array>
#include <bitset>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/extent.hpp"
#include "util/fork.hpp"

namespace headrace::storage {

Error changed_error(const std::string& name, std::string_view evidence);

/// A remote object as a SecondRead downloads it. It does not depend on an open store.
class RangeSource {
 public:
  /// Takes the bytes that follow the first `offset` of a range.
  using Receive = std::function<void(std::uint64_t offset, std::span<const std::byte>)>;

  virtual ~RangeSource() = default;

  virtual const std::string& name() const = 0;
  /// See RemoteStore::CacheKey.
  virtual std::string identity() const = 0;
  virtual std::uint64_t size() const = 0;
  /// See RemoteStore::depth.
  virtual unsigned depth() const = 0;
  virtual void start(Extent range, Receive receive, CancelToken cancel,
                     DoneCallback done) const = 0;
};

/// Keeps the checksums of what a job has read from the objects that must be of one version
/// together, such as the shards of a model. Thread-safe.
class SecondRead {
 public:
  /// A range must consist of whole blocks, or end with its object.
  static constexpr std::uint64_t block_size = 4 * KiB;
  static constexpr Extent whole{0, UINT64_MAX};
  /// Rises whenever a block is read for the first time.
  using Generation = std::uint64_t;
  /// The extents that the job may read of the object with this name. They may pass its end.
  using Expected = std::function<std::vector<Extent>(const std::string& name)>;

  SecondRead() = default;
  /// Begins with one object, whose number is 0, and the whole blocks of its first bytes. Unless
  /// `is_read_twice`, those bytes stand for all of the object, and no other range is added.
  SecondRead(std::shared_ptr<const RangeSource> source, std::span<const std::byte> prefix,
             bool is_read_twice);

  /// Takes over the one object of `other`, which nobody else uses, and returns its number here.
  /// Throws if the object was here before, in another version.
  std::size_t absorb(SecondRead& other);
  /// Limits the blocks that are next summed ahead. Other reads remain safe. A job whose
  /// expectations keep changing sums all the blocks in the end.
  void expect(Expected expected);

  /// These enclose a request and its `add`.
  Generation begin_read();
  void end_read();
  /// Records a range that has arrived, or throws if it is known to be of another version.
  void add(std::size_t object, std::uint64_t offset, std::span<const std::byte> bytes,
           Generation began);

  bool has_unconfirmed() const;
  /// Throws unless all the ranges so far are of one version. It can be cancelled.
  void confirm();

 private:
  // The state of consecutive blocks.
  struct Page {
    static constexpr std::size_t blocks = 64;

    std::array<std::uint32_t, blocks> sums{};  // CRC remainders
    std::bitset<blocks> known;
    std::bitset<blocks> delivered;
  };
  struct Object {
    std::shared_ptr<const RangeSource> source;
    bool is_read_twice = false;
    std::unordered_map<std::uint64_t, Page> pages;

    /// The page of the block at `offset`, and the block's place in it.
    std::pair<Page&, std::size_t> block_at(std::uint64_t offset) {
      return {pages[offset / block_size / Page::blocks], offset / block_size % Page::blocks};
    }
  };
  struct Range {
    std::size_t object = 0;
    Extent extent;
  };
  // The work in progress, none of which goes on in a forked child.
  struct Activity {
    std::condition_variable changed;
    std::uint64_t begun_reads = 0;
    std::uint64_t ended_reads = 0;
    bool is_confirming = false;
  };

  // These four need the lock.
  bool needs_comparison() const;
  bool record(const Range& range, std::span<const std::uint32_t> sums, bool delivers);
  void deliver(const Range& range, std::span<const std::uint32_t> sums, Generation began);
  std::vector<Range> requests_for(std::vector<Range> ranges, bool skips_known);

  void compare(bool expects_more);
  std::vector<Range> expected_ranges() const;
  void sum_ahead_if_cheaper();
  void download(std::span<const Range> requests);

  // One lock for all instances guards what follows.
  PerProcess<Activity> activity_;
  std::vector<Object> objects_;
  std::unordered_map<std::string, std::size_t> by_identity_;
  bool has_read_twice_ = false;
  Generation generation_ = 1;
  // Each delivered range is current if a request for it began in this generation, and else stale.
  std::vector<Range> current_;
  std::vector<Range> stale_;
  std::uint64_t deliveries_ = 0;
  std::uint64_t confirmed_ = 0;  // of the deliveries
  Generation compared_ = 0;      // that of the last comparison which passed
  Expected expected_;
  std::uint64_t expected_bytes_ = 0;  // 0 until it is needed
  // The cost of all comparisons, and of those since `expected_` was set or used.
  std::uint64_t all_repeated_bytes_ = 0;
  std::uint64_t repeated_bytes_ = 0;
};

}  // namespace headrace::storage
