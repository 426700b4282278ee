#include "hub_cache.hpp"

#include "fail.hpp"
#include "hub_settings.hpp"
#include "json_text.hpp"
#include "object_store.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Such as "models--org--repo".
fs::path folder_of(const HubAddress& address) {
  const std::string path = (address.kind.empty() ? "models/" : address.kind) + address.repository;
  std::string name;
  for (const char c : path) name += c == '/' ? std::string("--") : std::string(1, c);
  return hub_cache_folder() / name;
}

class HubFileStore final : public ObjectStore {
 public:
  HubFileStore(Link link, std::unique_ptr<Store> file)
      : ObjectStore(std::make_unique<HttpObject>(std::move(link), file->traits().size)),
        file_(std::move(file)) {
    traits_.drive = file_->traits().drive;
    traits_.alignment = file_->traits().alignment;
    traits_.in_memory = file_->traits().in_memory;
  }

  bool is_local(Extent /*extent*/) override { return true; }
  bool is_cached(Extent extent) override { return file_->is_cached(extent); }
  void fill_cache(Extent extent) override { file_->fill_cache(extent); }
  std::optional<Reason> uncached_refusal() override { return file_->uncached_refusal(); }
  void read(std::uint64_t offset, std::span<std::byte> out) override { file_->read(offset, out); }
  void fetch(std::uint64_t offset, std::span<std::byte> out) override { read(offset, out); }
  void perform(const Access& access) override { file_->perform(access); }
  void check_unchanged() override { file_->check_unchanged(); }
  std::vector<Reason> fallbacks() override { return file_->fallbacks(); }

  void start(const Access& access, Completion done) override {
    file_->start(access, std::move(done));
  }

  // Unless the route `remote` is required, this is the retry of a read that the drive refused.
  void start(const Access& access, const Demand& demand, Completion done) override {
    if (demand.insists) return ObjectStore::start(access, demand, std::move(done));
    read(access.offset, access.bytes.first(access.needed));
    done(nullptr, Route::cached);
  }

 private:
  const std::unique_ptr<Store> file_;
};

}  // namespace

std::optional<std::string> cached_commit(const HubAddress& address) {
  const auto text = read_small_file(folder_of(address) += "/refs/" + address.revision);
  const std::string commit(trim(text.value_or("")));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<fs::path> cached_file(const HubAddress& address) {
  const fs::path file = folder_of(address) +=
      fmt::format("/snapshots/{}/{}", address.revision, address.path);
  std::error_code ignored;
  const bool is_usable = fs::is_regular_file(file, ignored) && ::access(file.c_str(), R_OK) == 0;
  return is_usable ? std::optional(file) : std::nullopt;
}

std::optional<std::vector<std::string>> cached_listing(const HubAddress& address) {
  const fs::path file = folder_of(address) / "trees" / (address.revision + ".json");
  const auto text = read_small_file(file, 1024 * MiB);
  if (!text) return std::nullopt;
  const auto json = parse_json_object(*text, file.string(), ErrorKind::format);
  const auto files = json.find("files");
  if (files == json.end() || !files->is_object()) return std::nullopt;
  std::vector<std::string> paths;
  for (const auto& each : files->items()) paths.push_back(each.key());
  return paths;
}

std::unique_ptr<Store> open_hub_file(Link link, const fs::path& file, const OpenFile& open_file) {
  return std::make_unique<HubFileStore>(std::move(link), open_file(file, Opening::snapshot));
}

}  // namespace headrace
