// Locations, and a new object store that plugs in by one entry in the table of schemes.
#include "storage/backend.hpp"

#include <mutex>
#include <set>
#include <thread>

#include "rig.hpp"
#include "storage/descriptor_cache.hpp"

namespace headrace::test {
namespace {

// The objects of mem://, by URL.
struct MemoryObjects {
  std::mutex mutex;
  std::map<std::string, Bytes> by_url;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class MemoryObjectStore final : public storage::Store, public storage::RemoteStore {
 public:
  MemoryObjectStore(MemoryObjects& objects, const storage::Location& file, Bytes bytes)
      : objects_(objects),
        bytes_(std::move(bytes)),
        traits_{
            .name = file.text(), .size = bytes_.size(), .alignment = 1, .origin = file.origin()} {}

  const storage::StoreTraits& traits() const override { return traits_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    bytes_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(bytes_)).subspan(offset).begin());
  }
  void reserve(Extent extent) override { bytes_.resize(extent.end()); }
  void shorten(std::uint64_t size) override { bytes_.resize(size); }
  void sync() override {
    const std::lock_guard lock(objects_.mutex);
    objects_.by_url[traits_.name] = bytes_;
  }

  storage::RemoteStore* remote() override { return this; }
  std::uint64_t server() const override { return UINT64_MAX; }
  unsigned depth() const override { return 4; }

 private:
  MemoryObjects& objects_;
  Bytes bytes_;
  const storage::StoreTraits traits_;
};

class MemoryTransaction final : public storage::Transaction {
 public:
  explicit MemoryTransaction(MemoryObjects& objects) : objects_(objects) {}

  void commit(const storage::Location& target, std::string_view text,
              IfExists /*if_exists*/) override {
    MemoryObjectStore(objects_, target, Bytes(text)).sync();
  }

 private:
  MemoryObjects& objects_;
};

class MemoryBackend final : public storage::Backend {
 public:
  std::unique_ptr<storage::Store> open(const storage::Location& file,
                                       storage::Opening opening) override {
    if (opening == storage::Opening::write_once)
      return std::make_unique<MemoryObjectStore>(objects_, file, Bytes());
    const std::lock_guard lock(objects_.mutex);
    const auto found = objects_.by_url.find(file.text());
    if (found == objects_.by_url.end())
      throw Error(ErrorKind::not_found, file.redacted() + ": does not exist");
    return std::make_unique<MemoryObjectStore>(objects_, file, found->second);
  }

  std::optional<std::vector<storage::ListEntry>> try_list(const storage::Location& folder,
                                                          storage::ListDepth depth) override {
    const std::string prefix = (folder / "").text();
    std::set<std::string> names;
    const std::lock_guard lock(objects_.mutex);
    for (const auto& [url, bytes] : objects_.by_url) {
      if (!url.starts_with(prefix)) continue;
      const std::string name = url.substr(prefix.size());
      names.insert(depth == storage::ListDepth::children ? name.substr(0, name.find('/')) : name);
    }
    std::vector<storage::ListEntry> entries;
    entries.reserve(names.size());
    for (const std::string& name : names) entries.push_back({name});
    return entries;
  }

  void remove(const storage::Location& file) override {
    const std::lock_guard lock(objects_.mutex);
    objects_.by_url.erase(file.text());
  }

  std::unique_ptr<storage::Transaction> begin_commit(
      const storage::Location& /*folder*/, storage::TransactionOptions /*options*/) override {
    return std::make_unique<MemoryTransaction>(objects_);
  }

 private:
  MemoryObjects objects_;
};

constexpr storage::Scheme memory_scheme{
    .name = "mem",
    .traits = {.is_remote = true, .is_writable = true, .lists_folders = true},
    .make_backend = [](const storage::BackendContext&) -> std::shared_ptr<storage::Backend> {
      return std::make_shared<MemoryBackend>();
    }};

class NewBackend : public Rig {
 protected:
  static void SetUpTestSuite() { storage::register_scheme(memory_scheme); }

  const TestModel model = even_model(5, 300 * KiB + 1);
};

TEST_P(NewBackend, AModelIsSavedAndLoaded) {
  const LoadOptions loading = options();
  save(on_device(model), "mem://bucket/one.safetensors", {.engine = loading.engine});
  const Loaded loaded = load("mem://bucket/one.safetensors", loading);
  expect_model(loaded, model);
  EXPECT_TRUE(loaded.report.verified);
  EXPECT_EQ(loaded.report.routes.at(Route::remote), loaded.report.bytes);
}

TEST_P(NewBackend, AShardedModelIsReplacedAndItsOldShardsAreSwept) {
  const LoadOptions loading = options();
  SaveOptions saving{.engine = loading.engine};
  saving.max_shard_size = 400 * KiB;
  const TestModel smaller = even_model(2, 300 * KiB);
  save(on_device(model), "mem://bucket/model", saving);
  expect_model(load("mem://bucket/model", loading), model);
  save(on_device(smaller), "mem://bucket/model", saving);
  expect_model(load("mem://bucket/model", loading), smaller);
  storage::Backend& storage = Runtime::of(*loading.engine).storage();
  EXPECT_EQ(storage.names_if_any(storage::Location::parse("mem://bucket/model")).size(),
            smaller.size() + 1);
}

TEST_P(NewBackend, MessagesListItsScheme) {
  EXPECT_TRUE(fails([] { storage::Location::parse("gs://bucket"); }, ErrorKind::argument,
                    "hf:// or mem://"));
  EXPECT_TRUE(fails([] { storage::Location::parse("hf://org/repo").check_writable(); },
                    ErrorKind::argument, "s3:// or mem://"));
}

INSTANTIATE_TEST_SUITE_P(On, NewBackend, testing::ValuesIn(every_hardware), hardware_name);

TEST(Locations, AWebUrlKeepsItsQueryAndHidesItsSecrets) {
  const storage::Location folder =
      storage::Location::parse("HTTP://me:word@[::1]:81/a b/../%7e/?sig=x#top");
  const storage::Location file = folder / "c d";
  EXPECT_EQ(file.text(), "http://me:word@[::1]:81/a b/../%7e/c%20d?sig=x");
  EXPECT_EQ(file.redacted(), "http://[::1]:81/a b/../%7e/c%20d");
  EXPECT_EQ(file.origin(), "http://[::1]:81");
  EXPECT_EQ(file.name(), "c d");
  EXPECT_EQ(storage::Location::parse("http://localhost/é\t%").url().path, "/é\t%");
  EXPECT_EQ(file.parent(), folder.absolute());
  EXPECT_EQ(storage::Location::from_text(file.text()), file);
  EXPECT_EQ(storage::Location::parse("http://localhost/a").parent(),
            storage::Location::parse("http://localhost"));
}

TEST(Locations, AKeyIsTakenLiterally) {
  const storage::Location object = storage::Location::parse("s3://bucket") / "a%20?b#c";
  EXPECT_EQ(object.url().path, "/a%20?b#c");
  EXPECT_EQ(object.name(), "a%20?b#c");
  EXPECT_EQ(storage::Location::parse("hf://gpt2@main").url().host, "gpt2@main");
}

TEST(Locations, AMalformedUrlIsRefusedAndRedacted) {
  for (const char* text : {"http:///file", "http://", "http://me:a/b@localhost/", "s3:///key"})
    EXPECT_TRUE(fails([&] { storage::Location::parse(text); }, ErrorKind::argument, "has no host"))
        << text;
  EXPECT_EQ(storage::Location::redact("http://me:word@localhost:port/a?b"),
            "http://localhost:port/a");
}

TEST(Locations, OnlyAUsersPathHasItsHomeExpanded) {
  EXPECT_TRUE(storage::Location::parse("~/a").path().is_absolute());
  EXPECT_EQ(storage::Location::from_text("~/a").path(), "~/a");
  EXPECT_EQ(storage::Location::parse("a/").absolute().path(), fs::current_path() / "a");
  EXPECT_LT(storage::Location::parse("z"), storage::Location::parse("s3://bucket"));
}

TEST(LocalBackend, ListsAFolderOrAllBelowIt) {
  const Folder folder;
  for (const char* name : {"b", ".hidden", "a/c"}) folder.write(name, "");
  const auto storage = storage::make_storage(node::Settings());
  const storage::Location root = storage::Location::local(folder.path());
  std::vector<std::string> all;
  for (const storage::ListEntry& entry : storage->list(root, storage::ListDepth::recursive))
    all.push_back(entry.name);
  EXPECT_THAT(all, testing::ElementsAre(".hidden", "a/c", "b"));
  EXPECT_THAT(storage->visible_names(root), testing::ElementsAre("a", "b"));
  EXPECT_THAT(storage->names_if_any(root / "b/below"), testing::IsEmpty());
}

// One pass of readdir misses such a name on btrfs.
TEST(LocalBackend, ListsANameThatARenameReplacesMeanwhile) {
  const Folder folder;
  for (int i = 0; i < 200; ++i) folder.write(std::string(200, 'a') + std::to_string(i), "");
  const fs::path index = folder.write("index", "");
  const auto storage = storage::make_storage(node::Settings());
  for (int round = 0; round < 100; ++round) {
    const fs::path draft = folder.write("drafts/index", "");
    const std::jthread saver([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(round));
      fs::rename(draft, index);
    });
    ASSERT_THAT(storage->visible_names(storage::Location::local(folder.path())),
                testing::Contains("index"));
  }
}

TEST(DescriptorCache, EvictsTheLeastRecentlyUsed) {
  storage::DescriptorCache<int, int> cache(2);
  std::vector<int> opened;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    const auto files = cache.find_or_open(std::span(&key, 1), false, [&](int missing) {
      return std::make_shared<int>(opened.emplace_back(missing));
    });
    EXPECT_EQ(*files.at(0), key);
  }
  EXPECT_THAT(opened, testing::ElementsAre(1, 2, 3, 2));
}

}  // namespace
}  // namespace headrace::test
