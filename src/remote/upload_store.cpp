#include "upload_store.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "exclusive_upload.hpp"
#include "fail.hpp"
#include "multipart.hpp"
#include "staging_memory.hpp"
#include "url_store.hpp"

namespace headrace {
namespace {

// S3 takes at most so many parts, of 5 MiB or more.
constexpr std::uint64_t most_parts = 10'000;
constexpr std::uint64_t least_part_size = 8 * MiB;
constexpr std::size_t most_spares = 2;

// Ends a write when the last of those that share it lets go.
class Joint {
 public:
  explicit Joint(Ending done) : done_(std::move(done)) {}

  /// Has `start` begin the parts. What it throws ends the write too.
  static void share(Ending done, const auto& start) {
    const auto joint = std::make_shared<Joint>(std::move(done));
    std::exception_ptr failure;
    try {
      start(joint);
    } catch (...) {
      failure = std::current_exception();
    }
    joint->end(std::move(failure));
  }

  void add() { ++open_; }
  void end(std::exception_ptr error) {
    if (error && !has_failed_.exchange(true)) std::swap(error_, error);
    if (--open_ == 0) done_(std::move(error_));
  }

 private:
  const Ending done_;
  std::atomic<unsigned> open_ = 1;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

class UploadStore final : public UrlStore, public ExclusiveUpload {
 public:
  explicit UploadStore(Link link) : UrlStore(std::move(link)) {}

  void reserve(Extent extent) override {
    if (part_size_ != 0) return;
    traits_.size = extent.end();
    part_size_ = std::max(least_part_size, align_up(extent.end() / most_parts + 1, MiB));
    if (extent.end() > part_size_)
      upload_.emplace(link_, align_up(extent.end(), part_size_) / part_size_);
  }

  void shorten(std::uint64_t size) override {
    traits_.size = size;
    if (!upload_) return;
    const std::size_t last = (size - 1) / part_size_;
    upload_->shorten(last + 1);
    if (!parts_.contains(last) || fill(last, 0) < memory_of(last).size()) return;
    await([&](const IsAbandoned& is_abandoned, Ending end) {
      Joint::share(std::move(end),
                   [&](const auto& joint) { send(last, memory_of(last), is_abandoned, joint); });
    });
  }

  unsigned depth() const override {
    const std::uint64_t affordable = link_.network().settings().pinned_budget / part_size_;
    return static_cast<unsigned>(std::clamp<std::uint64_t>(affordable, 2, link_.depth()));
  }

  using UrlStore::start;
  void start(const Access& access, const Demand& demand, Completion done) override {
    put(access.offset, access.bytes.first(access.needed), demand.is_abandoned,
        [done = std::move(done)](std::exception_ptr error) {
          done(std::move(error), Route::remote);
        });
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    await([&](const IsAbandoned& is_abandoned, Ending end) {
      put(offset, bytes, is_abandoned, std::move(end));
    });
  }

  void fetch(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) override { refuse(); }

  void sync() override {
    if (written_ != traits_.size) {
      fail(ErrorKind::storage, "{}: {} of its {} bytes were written", traits_.name, written_.load(),
           traits_.size);
    }
    if (upload_) return upload_->complete(if_absent_);
    Errand request{.action = "upload", .method = "PUT", .body = memory_of(0)};
    if (!if_absent_) return void(link_.perform(request));
    const UploadMark mark;
    request.headers.push_back(mark.header());
    write_if_absent(link_, request, mark);
  }

  void require_absent() override { if_absent_ = true; }

 private:
  struct Part {
    StagingMemory memory;
    std::uint64_t filled = 0;
  };

  void put(std::uint64_t offset, std::span<const std::byte> bytes, const IsAbandoned& is_abandoned,
           Ending done) {
    if (offset + bytes.size() > traits_.size)
      fail(ErrorKind::argument, "{}: a write passes its end", traits_.name);
    Joint::share(std::move(done), [&](const auto& joint) {
      while (!bytes.empty()) {
        const std::size_t number = offset / part_size_;
        const auto memory = memory_of(number);
        const std::uint64_t count = std::min(bytes.size(), memory.size() - offset % part_size_);
        std::memcpy(&memory[offset % part_size_], bytes.data(), count);
        if (fill(number, count) == memory.size() && upload_)
          send(number, memory, is_abandoned, joint);
        offset += count;
        bytes = bytes.subspan(count);
      }
    });
  }

  std::span<std::byte> memory_of(std::size_t number) {
    const std::lock_guard lock(mutex_);
    StagingMemory& memory = parts_[number].memory;
    if (memory.bytes().empty() && !spare_.empty()) {
      memory = std::move(spare_.back());
      spare_.pop_back();
    }
    if (memory.bytes().empty()) memory = {part_size_, std::nullopt};
    if (memory.bytes().empty()) throw std::bad_alloc();
    return memory.bytes().first(std::min(part_size_, traits_.size - number * part_size_));
  }

  std::uint64_t fill(std::size_t number, std::uint64_t count) {
    written_ += count;
    const std::lock_guard lock(mutex_);
    return parts_[number].filled += count;
  }

  void send(std::size_t number, std::span<const std::byte> bytes, const IsAbandoned& is_abandoned,
            const std::shared_ptr<Joint>& joint) {
    joint->add();
    upload_->start(number, bytes, is_abandoned, [this, number, joint](std::exception_ptr error) {
      {
        const std::lock_guard lock(mutex_);
        auto part = parts_.extract(number);
        // The next file's parts cannot use it.
        const bool has_more = written_ + part_size_ <= traits_.size;
        if (has_more && spare_.size() < most_spares)
          spare_.push_back(std::move(part.mapped().memory));
      }
      joint->end(std::move(error));
    });
  }

  bool if_absent_ = false;
  std::uint64_t part_size_ = 0;
  std::atomic<std::uint64_t> written_ = 0;
  std::optional<Multipart> upload_;  // unset where one request takes it all
  std::mutex mutex_;                 // guards the next two
  std::map<std::size_t, Part> parts_;
  std::vector<StagingMemory> spare_;
};

}  // namespace

std::unique_ptr<Store> open_upload_store(Link link) {
  return std::make_unique<UploadStore>(std::move(link));
}

}  // namespace headrace
