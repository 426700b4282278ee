#include "faulty_store.hpp"

#include <atomic>
#include <future>

#include "storage/local/file_store.hpp"

namespace headrace::test {
namespace {

class FaultyQueue final : public storage::local::SharedIoQueue {
 public:
  explicit FaultyQueue(const StoreFaults& faults)
      : storage::local::SharedIoQueue(node::Settings()), faults_(faults) {}

  void submit(storage::local::IoRequest request) override {
    constexpr std::size_t unit = 64 * KiB;
    const unsigned turn = turns_++;
    const int code = faults_.short_reads && turn % 4 == 0 ? EINTR : faults_.uncached_errno;
    if (code != 0) {
      request.done = [done = request.done, code](std::int64_t) { done(-code); };
      request.bytes = request.bytes.first(0);
    } else if (faults_.short_reads && request.bytes.size() > unit) {
      request.bytes = request.bytes.first(unit);
    }
    storage::local::SharedIoQueue::submit(std::move(request));
  }

 private:
  const StoreFaults& faults_;
  std::atomic<unsigned> turns_ = 0;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class FaultyStore final : public storage::Store, public storage::PageCache {
 public:
  FaultyStore(const std::filesystem::path& path, const StoreFaults& faults,
              storage::Opening opening,
              const std::shared_ptr<storage::cufile::CuFileEngine>& cufile)
      : faults_(faults),
        queue_(std::make_shared<FaultyQueue>(faults)),
        file_(storage::local::open_file_store(path, opening, queue_, cufile)),
        traits_(file_->traits()) {
    if (faults.drive) traits_.drive = faults.drive(path);
  }

  const storage::StoreTraits& traits() const override { return traits_; }
  bool is_cached(Extent extent) override {
    return faults_.is_cached ? faults_.is_cached(extent) : file_->page_cache()->is_cached(extent);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (faults_.before_read) faults_.before_read(traits_, {offset, out.size()}, true);
    file_->read(offset, out);
  }

  // With faults, this goes through the queue, which injects them.
  void bypass(const storage::Access& access) override {
    if (!faults_.short_reads && faults_.uncached_errno == 0)
      return file_->page_cache()->bypass(access);
    const auto done = std::make_shared<std::promise<void>>();
    start(access, [done](const std::exception_ptr& error, Route) {
      error ? done->set_exception(error) : done->set_value();
    });
    done->get_future().get();
  }

  void start(const storage::Access& access, storage::Completion done) override {
    if (!faults_.before_read) return file_->start(access, std::move(done));
    const std::lock_guard lock(mutex_);
    std::erase_if(starting_, [](auto& start) {
      return start.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    starting_.push_back(std::async(std::launch::async, [=, this] {
      std::exception_ptr error;
      try {
        faults_.before_read(traits_, {access.offset, access.bytes.size()}, false);
        return file_->start(access, done);
      } catch (...) {
        error = std::current_exception();
      }
      done(std::move(error), Route::staged);
    }));
  }

  Mapping map(Extent extent) override {
    if (faults_.before_read) faults_.before_read(traits_, extent, true);
    return file_->page_cache()->map(extent);
  }

  std::optional<Reason> bypass_refusal() override { return file_->uncached_refusal(); }
  void fill(Extent extent) override {
    if (faults_.before_fill) faults_.before_fill(extent);
    file_->page_cache()->fill(extent);
  }
  std::uint64_t current_size() override { return file_->current_size(); }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    if (faults_.before_write) faults_.before_write(traits_, {offset, bytes.size()});
    file_->write(offset, bytes);
  }
  storage::PageCache* page_cache() override { return this; }
  storage::DirectStore* direct() override { return file_->direct(); }
  SharedReason dma_refusal(Direction direction) override { return file_->dma_refusal(direction); }
  void reserve(Extent extent) override { file_->reserve(extent); }
  void shorten(std::uint64_t size) override { file_->shorten(size); }
  void sync() override { file_->sync(); }
  void check_unchanged() override { file_->check_unchanged(); }
  std::vector<Reason> fallbacks() override { return file_->fallbacks(); }

 private:
  const StoreFaults& faults_;
  const std::shared_ptr<FaultyQueue> queue_;
  const std::unique_ptr<storage::Store> file_;
  storage::StoreTraits traits_;
  std::mutex mutex_;
  std::vector<std::future<void>> starting_;
};

}  // namespace

std::unique_ptr<storage::Store> open_faulty_store(
    const std::filesystem::path& path, const StoreFaults& faults, storage::Opening opening,
    const std::shared_ptr<storage::cufile::CuFileEngine>& cufile) {
  return std::make_unique<FaultyStore>(path, faults, opening, cufile);
}

}  // namespace headrace::test
