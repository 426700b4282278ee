// The store that closes its file between uses when descriptors are scarce.
#include <sys/stat.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "node/system.hpp"
#include "storage/descriptor_cache.hpp"
#include "storage/local/file_version.hpp"
#include "storage/local/local_backend.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::storage::local {
namespace {

class ReopeningStore;

struct ReopenedStore {
  ReopeningStore* owner;
  std::unique_ptr<Store> store;
  unsigned users = 0;
};

// The files that the process's ReopeningStores have open now.
struct ReopenedStores {
  std::mutex mutex;  // guards the cache, and the fallbacks of every ReopeningStore
  std::condition_variable released;
  DescriptorCache<const ReopeningStore*, ReopenedStore> cache;
};

ReopenedStores& reopened_stores() { return one_per_process<ReopenedStores>(); }

// Reads an immutable file that is open only while it is in the descriptor cache.
// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class ReopeningStore final : public Store, public PageCache {
  using Lease = std::shared_ptr<Store>;  // keeps the file open

 public:
  ReopeningStore(OpenFile open_file, const Location& file, const Store& opened)
      : open_file_(std::move(open_file)),
        file_(file.absolute()),
        traits_(opened.traits()),
        status_(status_of_open_file(traits_)) {
    traits_.descriptor = -1;
  }

  ~ReopeningStore() override {
    ReopenedStores& stores = reopened_stores();
    const std::lock_guard lock(stores.mutex);
    stores.cache.erase(this);
    stores.released.notify_all();
  }

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override { return lease()->current_size(); }
  void read(std::uint64_t offset, std::span<std::byte> out) override { lease()->read(offset, out); }

  void start(const Access& access, Completion done) override {
    const Lease store = lease();
    store->start(access, [held = std::make_shared<Lease>(store), done = std::move(done)](
                             std::exception_ptr error, Route route) {
      // After `done` this store may be gone.
      *held = nullptr;
      done(std::move(error), route);
    });
  }

  void check_unchanged() override {
    struct stat now{};
    if (::stat(file_.path().c_str(), &now) != 0)
      throw system_failure(traits_.name, "examine", errno);
    check_file_unchanged(status_, now, traits_, StayedOpen::no);
  }

  std::vector<Reason> fallbacks() override {
    ReopenedStores& stores = reopened_stores();
    const std::lock_guard lock(stores.mutex);
    if (const auto own = stores.cache.find(this)) add_new(fallbacks_, own->store->fallbacks());
    return fallbacks_;
  }

  // DMA is proven for one descriptor, and the trial takes too long to repeat for each.
  SharedReason dma_refusal(Direction direction) override {
    if (auto refusal = lease()->dma_refusal(direction)) return refusal;
    return share(Reason{"few_descriptors",
                        "Descriptors are too few to keep every file open for DMA.",
                        "Raise the limit with 'ulimit -n'."});
  }

  PageCache* page_cache() override { return this; }
  bool is_cached(Extent extent) override { return lease()->page_cache()->is_cached(extent); }
  void fill(Extent extent) override { lease()->page_cache()->fill(extent); }
  Mapping map(Extent extent) override { return lease()->page_cache()->map(extent); }
  std::optional<Reason> bypass_refusal() override { return lease()->uncached_refusal(); }
  void bypass(const Access& access) override { lease()->page_cache()->bypass(access); }

 private:
  std::unique_ptr<Store> reopen() const {
    auto store = open_file_(file_.path(), Opening::immutable);
    check_file_unchanged(status_, status_of_open_file(store->traits()), traits_, StayedOpen::no);
    return store;
  }

  // No holder of a lease needs a second one to finish, so this waits for one read at most.
  Lease lease() {
    ReopenedStores& stores = reopened_stores();
    auto& cache = stores.cache;
    std::unique_lock lock(stores.mutex);
    while (!cache.find(this)) {
      cache.set_capacity(
          std::clamp<std::uint64_t>(node::descriptors_for(node::Quota::reopened_files), 2, 256));
      if (cache.has_room(1)) {
        cache.insert(this, std::make_shared<ReopenedStore>(ReopenedStore{this, reopen()}));
      } else if (const auto idle = cache.evict([](const auto& each) { return each.users == 0; })) {
        add_new(idle->owner->fallbacks_, idle->store->fallbacks());
      } else {
        stores.released.wait(lock);
      }
    }
    ReopenedStore& own = *cache.find(this);
    ++own.users;
    lock.unlock();
    return {own.store.get(), [&stores, &own](Store*) {
              const std::lock_guard releasing(stores.mutex);
              if (--own.users == 0) stores.released.notify_all();
            }};
  }

  const OpenFile open_file_;
  const Location file_;
  StoreTraits traits_;
  const struct stat status_;       // when the file was first opened
  std::vector<Reason> fallbacks_;  // of all the times that it was open
};

}  // namespace

std::unique_ptr<Store> open_within_descriptor_limit(const OpenFile& open_file,
                                                    const Location& file) {
  auto store = open_file(file.path(), Opening::immutable);
  const int descriptor = store->traits().descriptor;
  if (descriptor < 0 || node::is_within(node::Quota::long_lived_files, descriptor)) return store;
  return std::make_unique<ReopeningStore>(open_file, file, *store);
}

}  // namespace headrace::storage::local
