#include "faulty_store.hpp"

#include <atomic>
#include <future>

#include "file_store.hpp"

namespace headrace::test {
namespace {

class FaultyQueue final : public SharedReadQueue {
 public:
  explicit FaultyQueue(const StoreFaults& faults) : SharedReadQueue(Settings()), faults_(faults) {}

  void submit(ReadRequest request) override {
    constexpr std::size_t unit = 64 * KiB;
    const unsigned turn = turns_++;
    const int code = faults_.short_reads && turn % 4 == 0 ? EINTR : faults_.uncached_errno;
    if (code != 0) {
      request.done = [done = request.done, code](std::int64_t) { done(-code); };
      request.out = request.out.first(0);
    } else if (faults_.short_reads && request.out.size() > unit) {
      request.out = request.out.first(unit);
    }
    SharedReadQueue::submit(std::move(request));
  }

 private:
  const StoreFaults& faults_;
  std::atomic<unsigned> turns_ = 0;
};

class FaultyStore final : public Store {
 public:
  FaultyStore(const std::filesystem::path& path, const StoreFaults& faults)
      : faults_(faults),
        queue_(std::make_shared<FaultyQueue>(faults)),
        file_(open_file_store(path, queue_)),
        traits_(file_->traits()) {
    if (faults.drive) traits_.drive = faults.drive(path);
  }

  const StoreTraits& traits() const override { return traits_; }
  bool is_cached(Extent extent) override {
    return faults_.is_cached ? faults_.is_cached(extent) : file_->is_cached(extent);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (faults_.before_read) faults_.before_read(traits_, {offset, out.size()}, true);
    file_->read(offset, out);
  }

  void start_read(std::uint64_t offset, std::span<std::byte> out, Completion done) override {
    if (!faults_.before_read) return file_->start_read(offset, out, std::move(done));
    const std::lock_guard lock(mutex_);
    std::erase_if(starting_, [](auto& start) {
      return start.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    starting_.push_back(std::async(std::launch::async, [=, this] {
      std::exception_ptr error;
      try {
        faults_.before_read(traits_, {offset, out.size()}, false);
        return file_->start_read(offset, out, done);
      } catch (...) {
        error = std::current_exception();
      }
      done(std::move(error));
    }));
  }

  Mapping map(Extent extent) override {
    if (faults_.before_read) faults_.before_read(traits_, extent, true);
    return file_->map(extent);
  }

  std::optional<Reason> uncached_refusal() override { return file_->uncached_refusal(); }
  void check_unchanged() override { file_->check_unchanged(); }
  std::vector<Reason> fallbacks() override { return file_->fallbacks(); }

 private:
  const StoreFaults& faults_;
  const std::shared_ptr<FaultyQueue> queue_;
  const std::unique_ptr<Store> file_;
  StoreTraits traits_;
  std::mutex mutex_;
  std::vector<std::future<void>> starting_;
};

}  // namespace

std::unique_ptr<Store> open_faulty_store(const std::filesystem::path& path,
                                         const StoreFaults& faults) {
  return std::make_unique<FaultyStore>(path, faults);
}

}  // namespace headrace::test
