#include "storage/second_read.hpp"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::storage {
namespace {

constexpr std::uint64_t block_size = SecondRead::block_size;
constexpr std::uint64_t request_size = 4 * MiB;
// A request takes about as long as this many bytes do.
constexpr std::uint64_t request_cost = 32 * KiB;

using Lock = std::unique_lock<std::mutex>;

// A fork waits for this lock, so that a child inherits whole records.
constinit std::mutex all_records;
void before_fork() { all_records.lock(); }
void after_fork() { all_records.unlock(); }
[[maybe_unused]] const int registered = pthread_atfork(before_fork, after_fork, after_fork);

Lock lock_all() { return Lock(all_records); }

// Adds the bytes that follow the first `offset` of a range.
void add_to_sums(std::vector<std::uint32_t>& sums, std::uint64_t offset,
                 std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto part = bytes.first(std::min(bytes.size(), block_size - offset % block_size));
    if (offset % block_size == 0) {
      sums.push_back(crc_remainder(part));
    } else {
      sums.back() = crc_move_past(sums.back(), part.size()) ^ crc_remainder(part);
    }
    offset += part.size();
    bytes = bytes.subspan(part.size());
  }
}

std::uint64_t cost_of(const auto& requests) {
  std::uint64_t cost = 0;
  for (const auto& request : requests) cost += request.extent.size + request_cost;
  return cost;
}

}  // namespace

Error changed_error(const std::string& name, std::string_view evidence) {
  return {
      ErrorKind::storage,
      fmt::format("{}: was changed while it was being read ({}); load it again", name, evidence),
      ErrorCause::changed};
}

SecondRead::SecondRead(std::shared_ptr<const RangeSource> source, std::span<const std::byte> prefix,
                       bool is_read_twice)
    : objects_{{std::move(source), is_read_twice}}, has_read_twice_(is_read_twice) {
  add(0, 0, prefix, 0);
}

std::size_t SecondRead::absorb(SecondRead& other) {
  Object& object = other.objects_.at(0);
  const std::string identity = object.source->identity();
  const Lock lock = lock_all();
  const auto [found, is_new] = by_identity_.emplace(identity, objects_.size());
  const std::size_t number = found->second;
  if (is_new) objects_.push_back({object.source, object.is_read_twice});
  if (objects_[number].source->size() != object.source->size())
    throw changed_error(object.source->name(), "its size differs");
  has_read_twice_ = has_read_twice_ || object.is_read_twice;
  for (const auto* ranges : {&other.current_, &other.stale_}) {
    for (const auto& [zero, extent] : *ranges) {
      std::vector<std::uint32_t> sums;
      for (std::uint64_t at = extent.offset; at < extent.end(); at += block_size) {
        const auto [page, place] = object.block_at(at);
        sums.push_back(page.sums[place]);
      }
      deliver({number, extent}, sums, 0);
    }
  }
  return number;
}

void SecondRead::expect(Expected expected) {
  const Lock lock = lock_all();
  std::uint64_t size = 0;
  for (const Object& object : objects_) size += object.source->size();
  expected_ = all_repeated_bytes_ > size / 4 ? nullptr : std::move(expected);
  expected_bytes_ = repeated_bytes_ = 0;
}

SecondRead::Generation SecondRead::begin_read() {
  const Lock lock = lock_all();
  ++activity_.get().begun_reads;
  return generation_;
}

void SecondRead::end_read() {
  const Lock lock = lock_all();
  ++activity_.get().ended_reads;
  activity_.get().changed.notify_all();
}

void SecondRead::add(std::size_t object, std::uint64_t offset, std::span<const std::byte> bytes,
                     Generation began) {
  if (offset % block_size != 0) throw std::logic_error("a range must begin a block");
  std::vector<std::uint32_t> sums;
  add_to_sums(sums, 0, bytes);
  const Lock lock = lock_all();
  deliver({object, {offset, bytes.size()}}, sums, began);
}

// Throws if a block had another sum before. Returns whether one is delivered for the first time.
bool SecondRead::record(const Range& range, std::span<const std::uint32_t> sums, bool delivers) {
  Object& object = objects_[range.object];
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const std::uint64_t at = range.extent.offset + i * block_size;
    if (const auto [page, place] = object.block_at(at);
        page.known[place] && page.sums[place] != sums[i])
      throw changed_error(object.source->name(), fmt::format("its bytes at offset {} differ", at));
  }
  bool has_unknown = false;
  bool has_undelivered = false;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const auto [page, place] = object.block_at(range.extent.offset + i * block_size);
    has_unknown = has_unknown || !page.known[place];
    has_undelivered = has_undelivered || !page.delivered[place];
    page.sums[place] = sums[i];
    page.known[place] = true;
    if (delivers) page.delivered[place] = true;
  }
  if (has_unknown) {
    ++generation_;
    stale_.insert(stale_.end(), current_.begin(), current_.end());
    current_.clear();
  }
  return delivers && has_undelivered;
}

void SecondRead::deliver(const Range& range, std::span<const std::uint32_t> sums,
                         Generation began) {
  if (!record(range, sums, true)) return;
  (began == generation_ ? current_ : stale_).push_back(range);
  ++deliveries_;
}

bool SecondRead::needs_comparison() const {
  return has_read_twice_ && confirmed_ < deliveries_ && !stale_.empty();
}

bool SecondRead::has_unconfirmed() const {
  const Lock lock = lock_all();
  return needs_comparison();
}

void SecondRead::confirm() {
  Lock lock = lock_all();
  Activity& activity = activity_.get();
  const std::uint64_t wanted = deliveries_;
  // A range that is in flight now would make the others stale again.
  const std::uint64_t begun = activity.begun_reads;
  const bool expects_more = begun > activity.ended_reads || confirmed_ > 0;
  wait_cancellably(activity.changed, lock,
                   [&] { return activity.ended_reads >= begun && !activity.is_confirming; });
  if (confirmed_ >= wanted || !needs_comparison()) return;
  activity.is_confirming = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    compare(expects_more);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  activity.is_confirming = false;
  activity.changed.notify_all();
  if (error) std::rethrow_exception(error);
}

void SecondRead::compare(bool expects_more) {
  if (expects_more) sum_ahead_if_cheaper();
  Lock lock = lock_all();
  const Generation generation = generation_;
  const std::uint64_t deliveries = deliveries_;
  const auto count = std::ssize(stale_);
  const std::vector<Range> requests = requests_for(stale_, false);
  lock.unlock();
  download(requests);
  lock.lock();
  confirmed_ = deliveries;
  compared_ = generation;
  if (generation_ != generation) return;
  current_.insert(current_.end(), requests.begin(), requests.end());
  stale_.erase(stale_.begin(), stale_.begin() + count);
}

// Covers the ranges with whole blocks, each block once.
std::vector<SecondRead::Range> SecondRead::requests_for(std::vector<Range> ranges,
                                                        bool skips_known) {
  std::ranges::sort(ranges, {}, [](auto& r) { return std::pair(r.object, r.extent.offset); });
  std::vector<Range> requests;
  for (const auto& [number, extent] : ranges) {
    Object& object = objects_[number];
    for (std::uint64_t at = align_down(extent.offset, block_size); at < extent.end();
         at += block_size) {
      const bool follows = !requests.empty() && requests.back().object == number;
      if (follows && at < requests.back().extent.end()) continue;
      if (const auto [page, place] = object.block_at(at); skips_known && page.known[place])
        continue;
      if (!follows || at > requests.back().extent.end() ||
          requests.back().extent.size >= request_size)
        requests.push_back({number, {at, 0}});
      requests.back().extent.size += std::min(block_size, object.source->size() - at);
    }
  }
  return requests;
}

std::vector<SecondRead::Range> SecondRead::expected_ranges() const {
  Lock lock = lock_all();
  std::vector<std::pair<std::size_t, const RangeSource*>> sources;
  for (std::size_t i = 0; i < objects_.size(); ++i) {
    if (objects_[i].is_read_twice) sources.emplace_back(i, objects_[i].source.get());
  }
  const Expected expected = expected_;
  lock.unlock();
  std::vector<Range> ranges;
  for (const auto& [number, source] : sources) {
    const std::uint64_t size = source->size();
    for (const Extent extent : expected ? expected(source->name()) : std::vector{whole}) {
      if (extent.offset < size)
        ranges.push_back({number, {extent.offset, std::min(extent.size, size - extent.offset)}});
    }
  }
  return ranges;
}

// If an object is replaced meanwhile, the sums are of two versions. Each later range is then of the
// new version, and so is each earlier range that passes the comparison which follows.
void SecondRead::sum_ahead_if_cheaper() {
  Lock lock = lock_all();
  if (generation_ == compared_) return;
  const std::uint64_t cost = cost_of(requests_for(stale_, false));
  all_repeated_bytes_ += cost;
  repeated_bytes_ += cost;
  if (repeated_bytes_ <= expected_bytes_ / 4) return;
  lock.unlock();
  std::vector<Range> expected = expected_ranges();
  lock.lock();
  expected_bytes_ = cost_of(expected);
  if (repeated_bytes_ <= expected_bytes_ / 4) return;
  const std::vector<Range> requests = requests_for(std::move(expected), true);
  lock.unlock();
  download(requests);
  lock.lock();
  expected_ = nullptr;
  expected_bytes_ = repeated_bytes_ = 0;
}

// Records the blocks of the requests, and delivers none.
void SecondRead::download(std::span<const Range> requests) {
  CancelSource stop;
  std::condition_variable has_ended;
  std::size_t started = 0;
  std::size_t ended = 0;  // the lock guards this and the next
  std::exception_ptr error;
  const auto start = [&](const Range& range, const RangeSource& source) {
    const auto sums = std::make_shared<std::vector<std::uint32_t>>();
    source.start(range.extent, std::bind_front(add_to_sums, std::ref(*sums)), stop.token(),
                 [&, sums](std::exception_ptr failure) {
                   const Lock lock = lock_all();
                   try {
                     if (!failure) record(range, *sums, false);
                   } catch (...) {
                     failure = std::current_exception();
                   }
                   if (!error) error = std::move(failure);
                   ++ended;
                   has_ended.notify_one();
                 });
  };
  Lock lock = lock_all();
  const auto wait_for_fewer_than = [&](std::size_t count) {
    wait_cancellably(has_ended, lock, [&] { return error || started - ended < count; });
    if (error) std::rethrow_exception(error);
  };
  try {
    for (const Range& range : requests) {
      const RangeSource& source = *objects_[range.object].source;
      lock.unlock();
      const unsigned depth = source.depth();
      start(range, source);
      lock.lock();
      ++started;
      wait_for_fewer_than(depth);
    }
    wait_for_fewer_than(1);
  } catch (...) {
    stop.cancel();
    if (!lock) lock.lock();
    has_ended.wait(lock, [&] { return ended == started; });
    throw;
  }
}

}  // namespace headrace::storage
