// The store that uploads an object to S3.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>

#include "device/staging_memory.hpp"
#include "storage/http/http_store.hpp"
#include "storage/s3/multipart.hpp"
#include "storage/s3/s3.hpp"
#include "util/error.hpp"

namespace headrace::storage::s3 {
namespace {

// S3 takes at most this many parts, each of 5 MiB or more.
constexpr std::uint64_t max_parts = 10'000;
constexpr std::uint64_t min_part_size = 8 * MiB;
constexpr std::size_t max_spare_buffers = 2;

// A write that ends when all the uploads of parts that it started have ended.
class PendingWrite {
 public:
  explicit PendingWrite(DoneCallback done) : done_(std::move(done)) {}

  // Calls `start`, which starts the uploads. An exception from it fails the write.
  static void run(DoneCallback done, const auto& start) {
    const auto pending = std::make_shared<PendingWrite>(std::move(done));
    std::exception_ptr failure;
    try {
      start(pending);
    } catch (...) {
      failure = std::current_exception();
    }
    pending->end(std::move(failure));
  }

  void add() { ++open_; }
  void end(std::exception_ptr error) {
    if (error && !has_failed_.exchange(true)) std::swap(error_, error);
    if (--open_ == 0) done_(std::move(error_));
  }

 private:
  const DoneCallback done_;
  std::atomic<unsigned> open_ = 1;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

class UploadStore final : public http::UrlStore {
 public:
  UploadStore(http::RetryingClient client, bool if_absent)
      : http::UrlStore(std::move(client)), if_absent_(if_absent) {}

  void reserve(Extent extent) override {
    if (part_size_ != 0) return;
    traits_.size = extent.end();
    part_size_ = std::max(min_part_size, align_up(extent.end() / max_parts + 1, MiB));
    if (extent.end() > part_size_)
      upload_.emplace(client_, align_up(extent.end(), part_size_) / part_size_);
  }

  void shorten(std::uint64_t size) override {
    traits_.size = size;
    if (!upload_) return;
    const std::size_t last = (size - 1) / part_size_;
    upload_->shorten(last + 1);
    if (!parts_.contains(last) || fill(last, 0) < memory_of(last).size()) return;
    await([&](CancelToken cancel, DoneCallback end) {
      PendingWrite::run(std::move(end),
                        [&](const auto& pending) { send(last, memory_of(last), cancel, pending); });
    });
  }

  unsigned depth() const override {
    const std::uint64_t affordable = client_.network().settings().pinned_budget / part_size_;
    return static_cast<unsigned>(std::clamp<std::uint64_t>(affordable, 2, client_.depth()));
  }

  void start(const Access& access, Completion done) override {
    put(access.offset, access.bytes.first(access.needed), access.cancel,
        [done = std::move(done)](std::exception_ptr error) {
          done(std::move(error), Route::remote);
        });
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    await(
        [&](CancelToken cancel, DoneCallback end) { put(offset, bytes, cancel, std::move(end)); });
  }

  void sync() override {
    if (written_ != traits_.size) {
      fail(ErrorKind::storage, "{}: {} of its {} bytes were written", traits_.name, written_.load(),
           traits_.size);
    }
    if (upload_) return upload_->complete(if_absent_);
    http::RequestSpec request{.action = "upload", .method = "PUT", .body = memory_of(0)};
    if (!if_absent_) return void(client_.perform(request));
    const UploadMarker marker;
    request.headers.push_back(marker.header());
    write_if_absent(client_, request, marker);
  }

 private:
  struct Part {
    device::StagingMemory memory;
    std::uint64_t filled = 0;
  };

  void put(std::uint64_t offset, std::span<const std::byte> bytes, CancelToken cancel,
           DoneCallback done) {
    if (offset + bytes.size() > traits_.size)
      fail(ErrorKind::argument, "{}: a write passes its end", traits_.name);
    PendingWrite::run(std::move(done), [&](const auto& pending) {
      while (!bytes.empty()) {
        const std::size_t number = offset / part_size_;
        const auto memory = memory_of(number);
        const std::uint64_t count = std::min(bytes.size(), memory.size() - offset % part_size_);
        std::memcpy(&memory[offset % part_size_], bytes.data(), count);
        if (fill(number, count) == memory.size() && upload_) send(number, memory, cancel, pending);
        offset += count;
        bytes = bytes.subspan(count);
      }
    });
  }

  std::span<std::byte> memory_of(std::size_t number) {
    const std::lock_guard lock(mutex_);
    device::StagingMemory& memory = parts_[number].memory;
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

  void send(std::size_t number, std::span<const std::byte> bytes, CancelToken cancel,
            const std::shared_ptr<PendingWrite>& pending) {
    pending->add();
    upload_->start(number, bytes, cancel, [this, number, pending](std::exception_ptr error) {
      {
        const std::lock_guard lock(mutex_);
        auto part = parts_.extract(number);
        // The buffer is kept only if this object has another part to fill.
        const bool has_more = written_ + part_size_ <= traits_.size;
        if (has_more && spare_.size() < max_spare_buffers)
          spare_.push_back(std::move(part.mapped().memory));
      }
      pending->end(std::move(error));
    });
  }

  const bool if_absent_;
  std::uint64_t part_size_ = 0;
  std::atomic<std::uint64_t> written_ = 0;
  std::optional<MultipartUpload> upload_;  // unset where one request takes it all
  std::mutex mutex_;                       // guards the next two
  std::map<std::size_t, Part> parts_;
  std::vector<device::StagingMemory> spare_;
};

}  // namespace

std::unique_ptr<Store> open_upload_store(http::RetryingClient client,
                                         Transaction::IfExists if_exists) {
  return std::make_unique<UploadStore>(std::move(client), if_exists == Transaction::IfExists::fail);
}

}  // namespace headrace::storage::s3
