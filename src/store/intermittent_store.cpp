#include "intermittent_store.hpp"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

#include "descriptors.hpp"
#include "no_direct_path.hpp"
#include "per_process.hpp"

namespace headrace {
namespace {

class IntermittentStore;

struct OpenFile {
  IntermittentStore* owner;
  std::unique_ptr<Store> store;
  unsigned users = 0;
};

struct OpenFiles {
  std::list<OpenFile>::iterator find(const IntermittentStore* owner) {
    return std::ranges::find(oldest_first, owner, &OpenFile::owner);
  }

  std::mutex mutex;  // guards the list, and the reasons of every store
  std::condition_variable released;
  std::list<OpenFile> oldest_first;
};

OpenFiles& open_files() {
  // Never destroyed, since a load may run while the process exits.
  static auto* const files = new PerProcess<OpenFiles>();
  return files->get();
}

class IntermittentStore final : public Store {
  using Held = std::shared_ptr<Store>;  // keeps the file open

 public:
  IntermittentStore(StoreTraits traits, WayBack way_back)
      : traits_(std::move(traits)), way_back_(std::move(way_back)) {}

  ~IntermittentStore() override {
    OpenFiles& files = open_files();
    const std::lock_guard lock(files.mutex);
    files.oldest_first.remove_if([this](const OpenFile& file) { return file.owner == this; });
    files.released.notify_all();
  }

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override { return hold()->current_size(); }
  bool is_cached(Extent extent) override { return hold()->is_cached(extent); }
  void fill_cache(Extent extent) override { hold()->fill_cache(extent); }
  void read(std::uint64_t offset, std::span<std::byte> out) override { hold()->read(offset, out); }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    hold()->write(offset, bytes);
  }
  std::optional<Reason> uncached_refusal() override { return hold()->uncached_refusal(); }
  void perform(const Access& access) override { hold()->perform(access); }
  Mapping map(Extent extent) override { return hold()->map(extent); }
  void reserve(Extent extent) override { hold()->reserve(extent); }
  void shorten(std::uint64_t size) override { hold()->shorten(size); }
  void sync() override { hold()->sync(); }
  void check_unchanged() override { way_back_.check(); }

  void start(const Access& access, Completion done) override {
    const Held file = hold();
    file->start(access, [held = std::make_shared<Held>(file), done = std::move(done)](
                            std::exception_ptr error, Route route) {
      // After `done` this store may be gone.
      *held = nullptr;
      done(std::move(error), route);
    });
  }

  std::vector<Reason> fallbacks() override {
    OpenFiles& files = open_files();
    const std::lock_guard lock(files.mutex);
    if (const auto own = files.find(this); own != files.oldest_first.end())
      add_new(reasons_, own->store->fallbacks());
    return reasons_;
  }

  DirectStore& direct() override { return direct_; }

 private:
  // DMA is proven of a descriptor, and takes too long to prove again for each.
  class Unproven final : public NoDirectPath {
   public:
    explicit Unproven(IntermittentStore& store)
        : NoDirectPath({"few_descriptors",
                        "Descriptors are too few to keep every file open for DMA.",
                        "Raise the limit with 'ulimit -n'."}),
          store_(store) {}

    SharedReason known_refusal(Direction direction) override {
      if (auto refusal = store_.hold()->direct().known_refusal(direction)) return refusal;
      return NoDirectPath::known_refusal(direction);
    }

   private:
    IntermittentStore& store_;
  };

  // Whoever holds a file needs no other to end, so the wait is for one read at most.
  Held hold() {
    OpenFiles& files = open_files();
    auto& list = files.oldest_first;
    std::unique_lock lock(files.mutex);
    while (files.find(this) == list.end()) {
      if (list.size() <
          std::clamp<std::uint64_t>(descriptors_for(Quota::intermittent_files), 2, 256)) {
        list.push_back({this, way_back_.open()});
      } else if (const auto idle = std::ranges::find(list, 0U, &OpenFile::users);
                 idle != list.end()) {
        add_new(idle->owner->reasons_, idle->store->fallbacks());
        list.erase(idle);
      } else {
        files.released.wait(lock);
      }
    }
    list.splice(list.end(), list, files.find(this));
    OpenFile& own = list.back();
    ++own.users;
    lock.unlock();
    return {own.store.get(), [&files, &own](Store*) {
              const std::lock_guard releasing(files.mutex);
              if (--own.users == 0) files.released.notify_all();
            }};
  }

  const StoreTraits traits_;
  const WayBack way_back_;
  std::vector<Reason> reasons_;
  Unproven direct_{*this};
};

}  // namespace

std::unique_ptr<Store> make_intermittent(StoreTraits traits, WayBack way_back) {
  return std::make_unique<IntermittentStore>(std::move(traits), std::move(way_back));
}

}  // namespace headrace
