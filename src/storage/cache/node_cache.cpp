#include "storage/cache/node_cache.hpp"

#include <algorithm>

#include "storage/cache/cached_store.hpp"
#include "util/error.hpp"

namespace headrace::storage::cache {
namespace {

bool has_same_prefix(const CacheEntry& entry, const std::string& prefix) {
  const auto bytes = std::as_bytes(std::span(prefix));
  for (std::uint64_t at = 0; at < bytes.size(); at += CacheEntry::block_size) {
    if (entry.differs(at, bytes.subspan(at, std::min(CacheEntry::block_size, bytes.size() - at))))
      return false;
  }
  return true;
}

class NodeCachedStore final : public CachedStore {
 public:
  NodeCachedStore(std::unique_ptr<Store> remote_object, const CacheKey& key, CacheFolder folder,
                  std::filesystem::path path, const BackendContext& context)
      : CachedStore(std::move(remote_object), drive_for(path), context),
        folder_(std::move(folder)),
        path_(std::move(path)),
        has_weak_version_(key.has_weak_version) {
    const auto entry = CacheEntry::peek(path_, traits().size);
    if (entry && !is_current(*entry)) folder_.remove(*entry);
  }

  // If the object changes under a weak version, the entry may have received some of the new bytes.
  void start(const Access& access, Completion done) override {
    if (!has_weak_version_) return CachedStore::start(access, std::move(done));
    CachedStore::start(access,
                       [this, done = std::move(done)](std::exception_ptr error, Route route) {
                         if (is_change(error)) discard();
                         done(std::move(error), route);
                       });
  }

  bool has_weak_version() const { return has_weak_version_; }

  void discard() {
    if (local() != nullptr) folder_.remove(local()->entry());
  }

 private:
  static bool is_change(const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
      return false;
    } catch (const Error& error) {
      return error.cause() == ErrorCause::changed;
    } catch (...) {
      return false;
    }
  }

  // Under a weak version, only the first block shows which content the other blocks belong to.
  bool is_current(const CacheEntry& entry) const {
    if (has_weak_version_) {
      const std::vector<std::uint64_t> blocks = entry.held_blocks();
      if (!blocks.empty() && blocks[0] != 0) return false;
    }
    return has_same_prefix(entry, object().remote()->known_prefix());
  }

  // Another process may have replaced the entry since this store was opened.
  std::optional<CacheEntry> find_entry() override {
    auto entry = CacheEntry::open(path_, traits().size);
    return entry && is_current(*entry) ? std::move(entry) : std::nullopt;
  }

  CacheEntry make_entry() override {
    CacheEntry entry = folder_.admit(path_, {traits().name, traits().size});
    if (!is_current(entry))
      fail(ErrorKind::storage, "{}: holds other bytes, and cannot be removed", path_.string());
    return entry;
  }

  Reason on_failure(const Error& error) override {
    const bool is_full = error.cause() == ErrorCause::no_space;
    const char* remedy =
        error.cause() == ErrorCause::no_descriptors ? "" : "Check the option 'cache_dir'.";
    return {is_full ? "cache_full" : "cache_unusable",
            fmt::format("{} is not kept in the cache: {}.", traits().name, error.what()),
            is_full ? "Free some space, or raise the option 'cache_size'." : remedy};
  }

  const CacheFolder folder_;
  const std::filesystem::path path_;
  const bool has_weak_version_;
};

}  // namespace

std::unique_ptr<Store> with_node_cache(std::unique_ptr<Store> object, const CacheFolder& folder,
                                       const BackendContext& context) {
  const auto key = object->remote() != nullptr ? object->remote()->cache_key() : std::nullopt;
  if (!key) return object;
  const StoreTraits& traits = object->traits();
  std::filesystem::path path =
      folder.path_for(fmt::format("{}\n{}\n{}", key->identity, traits.version, traits.size));
  return std::make_unique<NodeCachedStore>(std::move(object), *key, folder, std::move(path),
                                           context);
}

bool has_weak_copy(const Store& store) {
  const auto* const cached = dynamic_cast<const NodeCachedStore*>(&store);
  return cached != nullptr && cached->has_weak_version();
}

void discard_weak_copy(Store& store) {
  if (has_weak_copy(store)) dynamic_cast<NodeCachedStore&>(store).discard();
}

}  // namespace headrace::storage::cache
