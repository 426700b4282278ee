#include "intermittent_store.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "per_process.hpp"
#include "system.hpp"

namespace headrace {
namespace {

class IntermittentStore;
using Held = std::shared_ptr<Store>;

struct OpenFiles {
  using List = std::list<std::pair<IntermittentStore*, Held>>;

  List::iterator find(const IntermittentStore* owner) {
    return std::ranges::find(latest_first, owner, &List::value_type::first);
  }

  std::mutex mutex;  // guards the list, and the reasons of every store
  List latest_first;
};

OpenFiles& open_files() {
  // Never destroyed, since a load may run while the process exits.
  static auto* const files = new PerProcess<OpenFiles>();
  return files->get();
}

class IntermittentStore final : public Store, DirectStore {
 public:
  IntermittentStore(std::unique_ptr<Store> opened, WayBack way_back)
      : traits_(opened->traits()), way_back_(std::move(way_back)) {
    remember(std::move(opened));
  }

  ~IntermittentStore() override {
    OpenFiles& files = open_files();
    OpenFiles::List closing;
    const std::lock_guard lock(files.mutex);
    if (const auto own = files.find(this); own != files.latest_first.end())
      closing.splice(closing.end(), files.latest_first, own);
  }

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override { return hold()->current_size(); }
  bool is_cached(Extent extent) override { return hold()->is_cached(extent); }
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
      // After `done` it could be the last owner of the queue, whose thread this is.
      held->reset();
      done(std::move(error), route);
    });
  }

  std::vector<Reason> fallbacks() override {
    OpenFiles& files = open_files();
    const std::lock_guard lock(files.mutex);
    if (const auto own = files.find(this); own != files.latest_first.end()) note(*own->second);
    return reasons_;
  }

  // DMA is proven of a descriptor, and takes too long to prove again for each.
  DirectStore& direct() override { return *this; }
  SharedReason known_refusal(Direction direction) override {
    if (auto refusal = hold()->direct().known_refusal(direction)) return refusal;
    return share(few_descriptors());
  }
  std::optional<Reason> prove(Device& /*device*/, Direction /*direction*/,
                              bool /*required*/) override {
    return few_descriptors();
  }
  void start(Device& /*device*/, const Access& /*access*/, Completion /*done*/) override {
    throw Refusal(few_descriptors());
  }
  std::unique_ptr<Pin> register_memory(Device& /*device*/,
                                       std::span<std::byte> /*memory*/) override {
    return nullptr;
  }
  bool is_registered(std::span<const std::byte> /*memory*/) override { return false; }

 private:
  static Reason few_descriptors() {
    return {"few_descriptors", "Descriptors are too few to keep every file open for DMA.",
            "Raise the limit with 'ulimit -n'."};
  }

  Held hold() {
    OpenFiles& files = open_files();
    std::unique_lock lock(files.mutex);
    if (const auto own = files.find(this); own != files.latest_first.end()) {
      files.latest_first.splice(files.latest_first.begin(), files.latest_first, own);
      return own->second;
    }
    lock.unlock();
    return remember(way_back_.open());
  }

  Held remember(Held file) {
    const std::size_t most = std::clamp<std::uint64_t>(descriptor_limit() / 16, 2, 64);
    OpenFiles& files = open_files();
    OpenFiles::List closing;  // once the lock is released
    const std::lock_guard lock(files.mutex);
    // Another thread may have opened it meanwhile.
    if (const auto own = files.find(this); own != files.latest_first.end()) return own->second;
    files.latest_first.emplace_front(this, file);
    while (files.latest_first.size() > most) {
      closing.splice(closing.end(), files.latest_first, std::prev(files.latest_first.end()));
      closing.back().first->note(*closing.back().second);
    }
    return file;
  }

  void note(Store& file) {
    for (Reason& reason : file.fallbacks()) {
      if (std::ranges::count(reasons_, reason.code, &Reason::code) == 0)
        reasons_.push_back(std::move(reason));
    }
  }

  const StoreTraits traits_;
  const WayBack way_back_;
  std::vector<Reason> reasons_;
};

}  // namespace

std::unique_ptr<Store> make_intermittent(std::unique_ptr<Store> opened, WayBack way_back) {
  return std::make_unique<IntermittentStore>(std::move(opened), std::move(way_back));
}

}  // namespace headrace
