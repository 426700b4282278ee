#include "storage/http/second_read.hpp"

#include <algorithm>

#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::storage::http {
namespace {

constexpr std::uint64_t request_size = 4 * MiB;
// A request takes about as long as this many bytes do.
constexpr std::uint64_t request_cost = 32 * KiB;

// Adds the bytes that follow the first `offset` of a range.
void add_to_sums(std::vector<std::uint32_t>& sums, std::uint64_t offset,
                 std::span<const std::byte> bytes) {
  constexpr std::uint64_t block_size = SecondRead::block_size;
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

}  // namespace

Error changed_error(const std::string& name, std::string_view evidence) {
  return {
      ErrorKind::storage,
      fmt::format("{}: was changed while it was being read ({}); load it again", name, evidence),
      ErrorCause::changed};
}

bool SecondRead::knows_all_blocks() const {
  const std::lock_guard lock(mutex_);
  return !all_sums_.empty();
}

bool SecondRead::begin_read() {
  const std::lock_guard lock(mutex_);
  ++begun_reads_;
  return !all_sums_.empty();
}

void SecondRead::end_read() {
  const std::lock_guard lock(mutex_);
  ++ended_reads_;
  read_ended_.notify_all();
}

void SecondRead::add(ReadScope scope, std::uint64_t offset, std::span<const std::byte> bytes,
                     bool is_known) {
  Range range{{offset, bytes.size()}};
  add_to_sums(range.sums, 0, bytes);
  const std::lock_guard lock(mutex_);
  if (scope != nullptr) return ranges_[scope].push_back(std::move(range));
  if (offset % block_size != 0) throw std::logic_error("a model's range must begin a block");
  if (!all_sums_.empty())
    check_same(range, std::span(all_sums_).subspan(offset / block_size, range.sums.size()));
  if (!is_known) ranges_[scope].push_back(std::move(range));
}

bool SecondRead::has_unconfirmed(ReadScope scope) const {
  const std::lock_guard lock(mutex_);
  const auto found = ranges_.find(scope);
  return found != ranges_.end() && found->second.size() > (scope == nullptr ? confirmed_ : 0);
}

void SecondRead::confirm(ReadScope scope) {
  if (!has_unconfirmed(scope)) return;
  if (scope == nullptr) return confirm_shared();
  std::unique_lock lock(mutex_);
  const auto own = ranges_.extract(scope);
  lock.unlock();
  if (own) compare(own.mapped());
}

void SecondRead::confirm_shared() {
  std::unique_lock lock(mutex_);
  // A range that is in flight now would be read for the sums of all blocks too.
  const std::uint64_t begun = begun_reads_;
  const bool expects_more = begun > ended_reads_;
  wait_cancellably(read_ended_, lock, [&] { return ended_reads_ >= begun; });
  // Once a comparison has followed the sums of all blocks, no range needs another.
  const std::size_t first = is_settled_ ? confirmed_ : 0;
  if (all_sums_.empty() && (expects_more || confirmed_ > 0)) {
    for (const Range& range : ranges_[nullptr]) repeated_bytes_ += range.extent.size + request_cost;
    if (repeated_bytes_ > size_ / 4) {
      std::vector<Range> read = ranges_[nullptr];
      lock.unlock();
      sum_all_blocks(std::move(read));
      lock.lock();
    }
  }
  const bool settles = !all_sums_.empty();
  const auto rest = std::span(ranges_[nullptr]).subspan(first);
  const std::vector<Range> ranges(rest.begin(), rest.end());
  lock.unlock();
  compare(ranges);
  lock.lock();
  confirmed_ = std::max(confirmed_, first + ranges.size());
  is_settled_ = is_settled_ || settles;
}

// Downloads the blocks that `read` lacks. If the object is replaced meanwhile, the sums are of
// two versions. All later ranges are then of the new one, and so is each earlier range that passes
// the comparison which follows.
void SecondRead::sum_all_blocks(std::vector<Range> read) {
  std::ranges::sort(read, {}, [](const Range& range) { return range.extent.offset; });
  read.push_back({{size_, 0}});
  std::vector<Range> gaps;
  for (std::uint64_t reached = 0; const Range& range : read) {
    for (; reached < range.extent.offset; reached = gaps.back().extent.end())
      gaps.push_back({{reached, std::min(request_size, range.extent.offset - reached)}});
    reached = std::max(reached, range.extent.end());
  }
  fill_sums(gaps);
  std::vector<std::uint32_t> sums(align_up(size_, block_size) / block_size);
  for (const auto* ranges : {&read, &gaps}) {
    for (const Range& range : *ranges)
      std::ranges::copy(range.sums, sums.data() + range.extent.offset / block_size);
  }
  const std::lock_guard lock(mutex_);
  if (all_sums_.empty()) all_sums_ = std::move(sums);
}

void SecondRead::compare(std::span<const Range> ranges) const {
  std::vector<Range> again;
  again.reserve(ranges.size());
  for (const Range& range : ranges) again.push_back({range.extent});
  fill_sums(again);
  for (std::size_t i = 0; i < ranges.size(); ++i) check_same(ranges[i], again[i].sums);
}

void SecondRead::fill_sums(std::span<Range> ranges) const {
  CancelSource stop;
  std::condition_variable has_ended;
  std::mutex mutex;  // guards the next two
  std::size_t ended = 0;
  std::exception_ptr error;
  const auto done = [&](std::exception_ptr failure, const Reply&) {
    const std::lock_guard lock(mutex);
    if (!error) error = std::move(failure);
    ++ended;
    has_ended.notify_one();
  };
  std::size_t started = 0;
  const auto wait_for_fewer_than = [&](std::size_t open) {
    std::unique_lock lock(mutex);
    wait_cancellably(has_ended, lock, [&] { return error || started - ended < open; });
    if (error) std::rethrow_exception(error);
  };
  try {
    for (Range& range : ranges) {
      wait_for_fewer_than(client_.depth());
      RequestSpec spec = make_request_(range.extent);
      spec.receive = std::bind_front(add_to_sums, std::ref(range.sums));
      spec.resumes = true;
      client_.start(std::move(spec), stop.token(), done);
      ++started;
    }
    wait_for_fewer_than(1);
  } catch (...) {
    stop.cancel();
    std::unique_lock lock(mutex);
    has_ended.wait(lock, [&] { return ended == started; });
    throw;
  }
}

void SecondRead::check_same(const Range& range, std::span<const std::uint32_t> sums) const {
  const auto odd = std::ranges::mismatch(range.sums, sums).in1;
  if (odd == range.sums.end()) return;
  const auto block = static_cast<std::uint64_t>(odd - range.sums.begin());
  throw changed_error(client_.name(), fmt::format("its bytes at offset {} differ",
                                                  range.extent.offset + block * block_size));
}

}  // namespace headrace::storage::http
