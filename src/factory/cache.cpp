// The node's cache, as the command sees it.
#include <algorithm>
#include <deque>

#include "cache_folder.hpp"
#include "fail.hpp"
#include "headrace/detail/objects.hpp"
#include "manifest.hpp"
#include "model.hpp"
#include "names.hpp"
#include "relay.hpp"

namespace headrace::detail {
namespace {

const Settings& settings_with_cache() {
  const Settings& settings = Runtime::of(Engine::shared()).settings();
  if (settings.cache_dir.empty())
    fail(ErrorKind::argument, "there is no cache; set HEADRACE_CACHE_DIR to a folder");
  return settings;
}

std::vector<CachedObject> describe(const std::vector<CacheFolder::File>& files) {
  std::vector<CachedObject> objects;
  for (const CacheFolder::File& file : files) {
    auto [description, held] = CacheEntry::examine(file.path);
    objects.push_back({std::move(description.url), description.size, held, file.on_disk,
                       file.used_at, file.path});
  }
  return objects;
}

Copied read_through(const std::vector<Store*>& stores, Runtime& runtime, const Progress& progress) {
  std::uint64_t total = 0;
  for (const Store* store : stores) total += store->traits().size;
  Relay relay(runtime);
  for (Store* store : stores) {
    relay.run(*store, nullptr, [&] { progress(relay.bytes_read(), total); });
    const StoreTraits& object = store->traits();
    if (object.size == 0 || store->remote()->is_local({0, object.size})) continue;
    const std::vector<Reason> reasons = store->fallbacks();
    fail(ErrorKind::storage, "{}",
         reasons.empty() ? object.name + " is not in the cache" : Refusal(reasons.back()).what());
  }
  return {relay.report(), stores.size()};
}

}  // namespace

CacheContents cache_contents() {
  const Settings& settings = Runtime::of(Engine::shared()).settings();
  if (settings.cache_dir.empty()) return {};
  const CacheFolder folder(settings);
  return {settings.cache_dir, folder.bound(), describe(folder.files())};
}

Copied fill_cache(const Source& source, const Progress& progress) {
  settings_with_cache();
  for (const auto& path : source.paths()) {
    check_location(path);
    if (!is_url(path))
      fail(ErrorKind::argument, "{}: is no URL, and only those are cached", path.string());
  }
  Runtime& runtime = Runtime::of(Engine::shared());
  const PollScope scope([&] { progress(0, 0); });
  // Every object stays open to the end, so that none makes room for another.
  std::deque<Model> models;
  std::vector<std::unique_ptr<Store>> plain;
  std::vector<Store*> stores;
  for (const auto& path : source.paths()) {
    try {
      const LoadOptions options{.verify = Verify::never, .progress = progress};
      for (const Shard* shard : models.emplace_back(path, runtime, options).shards())
        stores.push_back(shard->store.get());
    } catch (const Error& error) {
      const std::string name = file_name_of(path);
      if (error.kind() != ErrorKind::format || is_index_name(name) || name == manifest_name) throw;
      if (!plain.emplace_back(open_unless_folder(pinned(path, runtime), runtime))) throw;
      stores.push_back(plain.back().get());
    }
  }
  return read_through(stores, runtime, progress);
}

std::vector<CachedObject> prune_cache(std::optional<std::uint64_t> size) {
  const CacheFolder folder(settings_with_cache());
  std::vector<CachedObject> objects = describe(folder.files());
  const auto removed = folder.prune(size.value_or(folder.bound()));
  std::erase_if(objects, [&](const CachedObject& object) {
    return std::ranges::count(removed, object.file, &CacheFolder::File::path) == 0;
  });
  return objects;
}

}  // namespace headrace::detail
