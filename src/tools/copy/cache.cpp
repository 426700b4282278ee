#include "tools/copy/cache.hpp"

#include <algorithm>
#include <deque>

#include "engine/store_copier.hpp"
#include "model/folder.hpp"
#include "model/model_reader.hpp"
#include "storage/cache/cache_folder.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::tools::copy {
namespace {

const node::Settings& settings_with_cache() {
  const node::Settings& settings = Runtime::of(Engine::shared()).settings();
  if (settings.cache_dir.empty())
    fail(ErrorKind::argument, "there is no cache; set HEADRACE_CACHE_DIR to a folder");
  return settings;
}

std::vector<CachedObject> cached_objects(
    const std::vector<storage::cache::CacheFolder::File>& files) {
  std::vector<CachedObject> objects;
  for (const storage::cache::CacheFolder::File& file : files) {
    auto [description, cached_bytes] = storage::cache::CacheEntry::examine(file.path);
    objects.push_back({std::move(description.url), description.size, cached_bytes, file.on_disk,
                       file.used_at, file.path});
  }
  return objects;
}

CopyResult read_through(const std::vector<storage::Store*>& stores, Runtime& runtime,
                        const CopyProgress& progress) {
  std::uint64_t total = 0;
  for (const storage::Store* store : stores) total += store->traits().size;
  engine::StoreCopier store_copier(runtime);
  const CancelScope scope([&] { progress(store_copier.bytes_read(), total); });
  for (storage::Store* store : stores) {
    store_copier.run(*store, nullptr);
    const storage::StoreTraits& object = store->traits();
    if (object.size == 0 || store->remote()->is_local({0, object.size})) continue;
    const std::vector<Reason> reasons = store->fallbacks();
    fail(ErrorKind::storage, "{}",
         reasons.empty() ? object.name + " is not in the cache"
                         : RouteUnavailable(reasons.back()).what());
  }
  return {store_copier.report(), stores.size()};
}

}  // namespace

CacheContents cache_contents() {
  const node::Settings& settings = Runtime::of(Engine::shared()).settings();
  if (settings.cache_dir.empty()) return {};
  const storage::cache::CacheFolder folder(settings);
  return {settings.cache_dir, folder.bound(), cached_objects(folder.files())};
}

CopyResult fill_cache(const Source& source, const CopyProgress& progress) {
  settings_with_cache();
  std::vector<storage::Location> urls;
  for (const auto& path : source.paths()) {
    if (!urls.emplace_back(storage::Location::parse(path)).is_remote())
      fail(ErrorKind::argument, "{}: is no URL, and only those are cached", path.string());
  }
  Runtime& runtime = Runtime::of(Engine::shared());
  const CancelScope scope([&] { progress(0, 0); });
  // Every object stays open to the end, so that none is evicted to make room for another.
  std::deque<model::ModelReader> models;
  std::vector<std::unique_ptr<storage::Store>> other_objects;
  std::vector<storage::Store*> stores;
  for (const storage::Location& url : urls) {
    try {
      const LoadOptions options{.verify = Verify::never, .progress = progress};
      for (const model::Shard* shard : models.emplace_back(url, runtime, options).shards())
        stores.push_back(shard->store.get());
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::format || model::is_listing_name(url.name())) throw;
      storage::Backend& storage = runtime.storage();
      if (!other_objects.emplace_back(model::open_unless_folder(storage.resolve(url), storage)))
        throw;
      stores.push_back(other_objects.back().get());
    }
  }
  return read_through(stores, runtime, progress);
}

std::vector<CachedObject> prune_cache(std::optional<std::uint64_t> size) {
  const storage::cache::CacheFolder folder(settings_with_cache());
  std::vector<CachedObject> objects = cached_objects(folder.files());
  const auto removed = folder.prune(size.value_or(folder.bound()));
  std::erase_if(objects, [&](const CachedObject& object) {
    return std::ranges::count(removed, object.file, &storage::cache::CacheFolder::File::path) == 0;
  });
  return objects;
}

}  // namespace headrace::tools::copy
