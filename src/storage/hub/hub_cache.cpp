#include "storage/hub/hub_cache.hpp"

#include "node/json_text.hpp"
#include "storage/http/http_store.hpp"
#include "storage/hub/hub_settings.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::storage::hub {
namespace {

namespace fs = std::filesystem;

// The repository's folder in the hub's cache, such as "models--org--repo".
fs::path repository_folder(const HubAddress& address) {
  const std::string path = (address.kind.empty() ? "models/" : address.kind) + address.repository;
  std::string name;
  for (const char c : path) name += c == '/' ? std::string("--") : std::string(1, c);
  return hub_cache_folder() / name;
}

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

std::optional<std::string> cached_commit(const HubAddress& address) {
  const auto text = read_small_file(repository_folder(address) += "/refs/" + address.revision);
  const std::string commit(trim(text.value_or("")));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<fs::path> cached_file(const HubAddress& address) {
  const fs::path file = repository_folder(address) +=
      fmt::format("/snapshots/{}/{}", address.revision, address.path);
  std::error_code ignored;
  const bool is_usable = fs::is_regular_file(file, ignored) && ::access(file.c_str(), R_OK) == 0;
  return is_usable ? std::optional(file) : std::nullopt;
}

std::optional<std::vector<std::string>> cached_listing(const HubAddress& address) {
  const fs::path file = repository_folder(address) / "trees" / (address.revision + ".json");
  const auto text = read_small_file(file, 1024 * MiB);
  if (!text) return std::nullopt;
  const auto json = node::parse_json_object(*text, file.string(), ErrorKind::format);
  const auto files = json.find("files");
  if (files == json.end() || !files->is_object()) return std::nullopt;
  std::vector<std::string> paths;
  for (const auto& each : files->items()) paths.push_back(each.key());
  return paths;
}

std::unique_ptr<Store> open_hub_file(http::RetryingClient client, std::unique_ptr<Store> file) {
  return std::make_unique<HubFileStore>(std::move(client), std::move(file));
}

}  // namespace headrace::storage::hub
