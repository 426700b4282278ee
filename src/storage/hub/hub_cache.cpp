#include "storage/hub/hub_cache.hpp"

#include <map>
#include <mutex>

#include "node/json_text.hpp"
#include "storage/hasher.hpp"
#include "storage/http/http_store.hpp"
#include "storage/hub/hub_settings.hpp"
#include "storage/local/file_system.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::storage::hub {
namespace {

namespace fs = std::filesystem;

fs::path snapshot_folder(const HubAddress& address, std::string_view commit) {
  return repository_folder(address) / "snapshots" / commit;
}

fs::path snapshot_file(const HubAddress& address) {
  return (snapshot_folder(address, address.revision) += "/" + address.path).lexically_normal();
}

fs::path ref_file(const HubAddress& branch) {
  return repository_folder(branch) += "/refs/" + branch.revision;
}

// huggingface_hub saves the listing of a whole commit. Headrace lists only the folder that it
// needs, so it saves that under another name.
fs::path listing_file(const HubAddress& address, std::optional<ListDepth> own_depth) {
  const fs::path file = repository_folder(address) / "trees" / address.revision;
  if (!own_depth) return fs::path(file) += ".json";
  const std::string key = fmt::format("{} {}", address.folder(),
                                      own_depth == ListDepth::recursive ? "all" : "children");
  return fs::path(file) += fmt::format(".{}.headrace", sha256_of(key));
}

std::optional<fs::path> if_readable(const fs::path& file) {
  std::error_code ignored;
  const bool is_usable = fs::is_regular_file(file, ignored) && ::access(file.c_str(), R_OK) == 0;
  return is_usable ? std::optional(file) : std::nullopt;
}

constexpr std::uint64_t max_listing_size = 1024 * MiB;

// The refs and listings that wait for the first file of their snapshot. Thread-safe.
class PendingFiles {
 public:
  static PendingFiles& of_process() { return one_per_process<PendingFiles>(); }

  void add(const fs::path& file, std::string text, const fs::path& snapshot) {
    std::unique_lock lock(mutex_);
    files_[file] = {snapshot, std::move(text)};
    lock.unlock();
    write_if_downloaded(snapshot);
  }

  void write_if_downloaded(const fs::path& snapshot) {
    const std::lock_guard lock(mutex_);
    if (std::error_code ignored; !fs::is_directory(snapshot, ignored)) return;
    std::erase_if(files_, [&](const auto& each) {
      if (each.second.snapshot == snapshot) write(each.first, each.second.text);
      return each.second.snapshot == snapshot;
    });
  }

 private:
  struct Pending {
    fs::path snapshot;
    std::string text;
  };

  static void write(const fs::path& file, const std::string& text) {
    try {
      if (read_small_file(file, max_listing_size) == text) return;
      local::make_folders(file.parent_path());
      replace_file(file, text);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the cache may be read-only
    }
  }

  std::mutex mutex_;
  std::map<fs::path, Pending> files_;
};

class HubFileStore final : public http::HttpStore {
 public:
  HubFileStore(http::RetryingClient client, std::unique_ptr<Store> file)
      : http::HttpStore(std::move(client), file->traits().size), file_(std::move(file)) {
    traits_.drive = file_->traits().drive;
    traits_.alignment = file_->traits().alignment;
    traits_.in_memory = file_->traits().in_memory;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override { file_->read(offset, out); }

  // Unless the route `remote` is required, this is the retry of a read that the drive refused.
  void start(const Access& access, Completion done) override {
    if (access.from_server) return http::HttpStore::start(access, std::move(done));
    read(access.offset, access.bytes.first(access.needed));
    done(nullptr, Route::cached);
  }

  void check_unchanged() override { file_->check_unchanged(); }
  std::vector<Reason> fallbacks() override { return file_->fallbacks(); }
  Store* local() override { return file_.get(); }
  bool is_local(Extent /*extent*/) override { return true; }
  // The node's cache need not hold a second copy.
  std::optional<CacheKey> cache_key() const override { return std::nullopt; }

 private:
  const std::unique_ptr<Store> file_;
};

}  // namespace

fs::path repository_folder(const HubAddress& address) {
  const std::string path = (address.kind.empty() ? "models/" : address.kind) + address.repository;
  std::string name;
  for (const char c : path) name += c == '/' ? std::string("--") : std::string(1, c);
  return hub_cache_folder() / name;
}

std::optional<std::string> cached_commit(const HubAddress& address) {
  const auto text = read_small_file(ref_file(address));
  const std::string commit(trim(text.value_or("")));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<fs::path> cached_file(const HubAddress& address) {
  return if_readable(snapshot_file(address));
}

std::optional<fs::path> cached_blob(const HubAddress& address, std::string_view hash) {
  return if_readable(repository_folder(address) / "blobs" / hash);
}

std::optional<std::vector<std::string>> cached_listing(const HubAddress& address, ListDepth depth) {
  fs::path file = listing_file(address, std::nullopt);
  if (!if_readable(file)) file = listing_file(address, depth);
  const auto text = read_small_file(file, max_listing_size);
  if (!text) return std::nullopt;
  const auto json = node::parse_json_object(*text, file.string(), ErrorKind::format);
  const auto files = json.find("files");
  if (files == json.end() || !files->is_object()) return std::nullopt;
  std::vector<std::string> paths;
  for (const auto& each : files->items()) paths.push_back(each.key());
  return paths;
}

void save_ref(const HubAddress& branch, const std::string& commit) {
  PendingFiles::of_process().add(ref_file(branch), commit, snapshot_folder(branch, commit));
}

void save_listing(const HubAddress& address, ListDepth depth,
                  const std::vector<std::string>& paths) {
  nlohmann::json files = nlohmann::json::object();
  for (const std::string& path : paths) files[path] = nullptr;
  PendingFiles::of_process().add(listing_file(address, depth),
                                 fmt::format(R"({{"files":{}}})", files.dump()),
                                 snapshot_folder(address, address.revision));
}

void link_to_blob(const HubAddress& address, const fs::path& blob) {
  const fs::path file = snapshot_file(address);
  local::make_folders(file.parent_path());
  std::error_code error;
  // A link whose blob was deleted may be in the way.
  if (!fs::exists(file, error)) fs::remove(file, error);
  fs::create_symlink(blob.lexically_normal().lexically_relative(file.parent_path()), file, error);
  if (error && error != std::errc::file_exists)
    throw system_failure(file.string(), "make the link", error.value());
  PendingFiles::of_process().write_if_downloaded(snapshot_folder(address, address.revision));
}

std::unique_ptr<Store> open_hub_file(http::RetryingClient client, std::unique_ptr<Store> file) {
  return std::make_unique<HubFileStore>(std::move(client), std::move(file));
}

}  // namespace headrace::storage::hub
