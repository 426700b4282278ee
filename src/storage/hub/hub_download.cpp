#include "storage/hub/hub_download.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "storage/cache/cache_folder.hpp"
#include "storage/cache/cached_store.hpp"
#include "storage/hasher.hpp"
#include "storage/hub/hub_cache.hpp"
#include "storage/local/file_system.hpp"
#include "util/error.hpp"

namespace headrace::storage::hub {
namespace {

namespace fs = std::filesystem;
using cache::CacheEntry;

constexpr std::size_t git_hash_digits = 40;
constexpr std::size_t sha256_digits = 64;

// The hub names a large file by its SHA-256, and a small one by its git hash. Empty if the server
// gave neither, as a mirror may not.
std::string announced_hash(const http::HttpStore& object) {
  std::string hash = object.linked_tag();
  std::erase(hash, '"');
  const bool is_hash = (hash.size() == git_hash_digits || hash.size() == sha256_digits) &&
                       hash.find_first_not_of("0123456789abcdef") == std::string::npos;
  return is_hash ? hash : "";
}

// This takes none of huggingface_hub's locks. A store may stay open for as long as its program
// runs, and would block that program's own downloads. Both sides rename only whole files into
// place.
class HubDownload final : public cache::CachedStore {
 public:
  HubDownload(std::unique_ptr<Store> remote_object, HubAddress address, std::string announced,
              const fs::path& blobs, const BackendContext& context)
      : CachedStore(std::move(remote_object), cache::drive_for(blobs), context),
        files_(context.local),
        address_(std::move(address)),
        announced_(std::move(announced)),
        blobs_(blobs),
        stem_(blobs / sha256_of(address_.revision + '/' + address_.path)),
        prefix_size_(object().remote()->known_prefix().size()),
        hasher_(announced_.size() == git_hash_digits ? "SHA1" : "SHA256") {
    if (announced_.size() == git_hash_digits)
      hasher_.add(fmt::format("blob {}", traits().size) + '\0');
  }

  // Publishes a file of which no read will miss anything: a small one, which came with the first
  // reply, or one whose process ended after the last block.
  void publish_if_whole() {
    if (is_small() || is_local({0, traits().size})) read_blocks({0, 1});
  }

  // Headers and indexes must reach the entry too. A look at the prefix alone leaves no file behind.
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset + out.size() <= prefix_size_) return object().read(offset, out);
    const std::vector<std::byte> blocks = read_blocks({offset, out.size()});
    std::ranges::copy(std::span(blocks).subspan(offset % CacheEntry::block_size, out.size()),
                      out.begin());
  }

  // A small file has just been downloaded, so the report must not call its bytes cached.
  bool is_local(Extent extent) override { return !is_small() && CachedStore::is_local(extent); }
  void start(const Access& access, Completion done) override {
    is_small() ? object().start(access, std::move(done))
               : start_through_cache(access, std::move(done));
  }

  void check_unchanged() override {
    if (!is_wrong_) return;
    fail(ErrorKind::checksum,
         "{}: the download does not have the hash that the hub gives; load it again, and check any "
         "mirror or proxy",
         traits().name);
  }

 private:
  bool is_small() const { return prefix_size_ == traits().size; }
  // 'hf cache prune' removes files with this extension.
  fs::path data_path() const { return fs::path(stem_) += ".headrace.incomplete"; }
  fs::path records_path() const { return fs::path(stem_) += ".headrace-records.incomplete"; }

  // A faster rank may finish the file between this store's opening and its first miss.
  Store* published_by_another() {
    const std::lock_guard lock(published_mutex_);
    if (!published_ && local() == nullptr) {
      if (const auto file = cached_file(address_))
        published_ = files_->open(Location::local(*file), Opening::immutable);
    }
    return published_.get();
  }

  void start_through_cache(const Access& access, Completion done) {
    Store* const file = access.from_server ? nullptr : published_by_another();
    if (file == nullptr) return CachedStore::start(access, std::move(done));
    file->read(access.offset, access.bytes.first(access.needed));
    done(nullptr, Route::cached);
  }

  // Reads, through the entry, the blocks that the extent touches.
  std::vector<std::byte> read_blocks(Extent extent) {
    const std::uint64_t begin = align_down(extent.offset, CacheEntry::block_size);
    std::vector<std::byte> blocks(
        std::min(align_up(extent.end(), CacheEntry::block_size), traits().size) - begin);
    await([&](CancelToken cancel, const DoneCallback& end) {
      start_through_cache({Direction::read, begin, blocks, blocks.size(), cancel},
                          [end](std::exception_ptr error, Route) { end(std::move(error)); });
    });
    check_unchanged();
    return blocks;
  }

  std::optional<CacheEntry> find_entry() override {
    return CacheEntry::open_split(data_path(), records_path(), traits().size, false);
  }

  CacheEntry make_entry() override {
    // huggingface_hub takes a repository without "snapshots" for damaged.
    for (const fs::path& folder : {blobs_.parent_path() / "snapshots", blobs_})
      local::make_folders(folder);
    if (local() == nullptr && cache::space_to_fill(blobs_) < traits().size)
      throw system_failure(blobs_.string(), "hold the file", ENOSPC);
    return *CacheEntry::open_split(data_path(), records_path(), traits().size, true);
  }

  // The hash follows the download, so little of it is left when the last block arrives. It is of
  // the bytes in the entry, since other processes may have stored some of them.
  void on_stored(const CacheEntry& entry, CancelToken cancel) override {
    const std::lock_guard lock(hash_mutex_);
    if (is_hashed_) return;
    for (std::string step; hashed_ < traits().size; hashed_ += step.size()) {
      const std::uint64_t size = std::min(4 * CacheEntry::block_size, traits().size - hashed_);
      if (cancel.is_cancelled() || entry.missing({hashed_, size}).size > 0) return;
      step.resize(size);
      if (!entry.read(hashed_, std::as_writable_bytes(std::span(step)))) return;
      hasher_.add(step);
    }
    is_hashed_ = true;
    const std::string hash = hasher_.finish();
    is_wrong_ = !announced_.empty() && hash != announced_;
    is_wrong_ ? discard() : publish(entry, blobs_ / hash);
  }

  void publish(const CacheEntry& entry, const fs::path& blob) const {
    // Replacing a blob would disturb those who are reading it.
    if (std::error_code ignored; fs::file_size(blob, ignored) == traits().size) {
      discard();
    } else if (entry.move_to(blob)) {
      ::unlink(records_path().c_str());
    } else {
      return;
    }
    link_to_blob(address_, blob);
  }

  void discard() const {
    for (const fs::path& path : {data_path(), records_path()}) ::unlink(path.c_str());
  }

  Reason on_failure(const Error& error) override {
    const bool is_full = error.cause() == ErrorCause::no_space;
    if (is_full) discard();
    return {is_full ? "cache_full" : "cache_unusable",
            fmt::format("{} is not kept in the hub's cache: {}.", traits().name, error.what()),
            error.cause() == ErrorCause::no_descriptors
                ? "Raise the limit with 'ulimit -n'."
                : "Set HF_HUB_CACHE to a folder that can be written and has room."};
  }

  const std::shared_ptr<Backend> files_;
  const HubAddress address_;
  const std::string announced_;
  const fs::path blobs_;
  const fs::path stem_;
  const std::uint64_t prefix_size_;
  std::atomic<bool> is_wrong_ = false;
  std::mutex published_mutex_;
  std::unique_ptr<Store> published_;
  std::mutex hash_mutex_;  // guards the next three
  Hasher hasher_;
  std::uint64_t hashed_ = 0;
  bool is_hashed_ = false;
};

}  // namespace

std::optional<fs::path> reuse_blob(const HubAddress& address, const http::HttpStore& object) {
  const std::string hash = announced_hash(object);
  auto blob = hash.empty() ? std::nullopt : cached_blob(address, hash);
  if (std::error_code ignored; !blob || fs::file_size(*blob, ignored) != object.traits().size)
    return std::nullopt;
  try {
    link_to_blob(address, *blob);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the blob serves without a link
  }
  return blob;
}

std::unique_ptr<Store> with_hub_cache(std::unique_ptr<http::HttpStore> object,
                                      const HubAddress& address, const BackendContext& context) {
  std::string announced = announced_hash(*object);
  auto store = std::make_unique<HubDownload>(std::move(object), address, std::move(announced),
                                             repository_folder(address) / "blobs", context);
  store->publish_if_whole();
  return store;
}

}  // namespace headrace::storage::hub
