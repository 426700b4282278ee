#include "draft.hpp"
#include "exclusive_upload.hpp"
#include "objects.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A shard that nothing names may be of a save that is still running elsewhere, but not for so long.
constexpr double orphan_seconds = 24 * 60 * 60;

class BucketDraft final : public Draft {
 public:
  explicit BucketDraft(const WriteContext& context) : Draft(context) {}

  fs::path new_copy(const fs::path& path, const std::optional<Permissions>& /*source*/) override {
    settled_.insert(path);
    own_.insert(path);
    return path;
  }

  void place(const fs::path& /*written*/, const fs::path& /*path*/) override {}

  void commit(const fs::path& path, std::string_view text) override {
    upload(*context_.runtime.open(path, Opening::draft), text);
  }

  void commit_new(const fs::path& path, std::string_view text) override {
    const auto store = context_.runtime.open(path, Opening::draft);
    dynamic_cast<ExclusiveUpload&>(*store).require_absent();
    upload(*store, text);
  }

  Names sift(const fs::path& folder, Names shards, const Names& live) override {
    for (const std::string& name : live) {
      if (shards.erase(name) > 0) settled_.insert(inside(folder, name));
    }
    Names dead;
    for (const std::string& name : shards) {
      if (settled_.contains(inside(folder, name))) dead.insert(name);
    }
    if (dead.size() == shards.size()) return dead;
    for (const auto& [name, age] :
         objects_in(folder, ObjectSpace::Reach::children, context_.runtime)) {
      if (age > orphan_seconds && shards.contains(name)) dead.insert(name);
    }
    return dead;
  }

 private:
  void upload(Store& store, std::string_view text) {
    try {
      write_text(store, text);
    } catch (const Error& error) {
      const bool was_refused = error.system_error() == EACCES || error.system_error() == EEXIST ||
                               error.kind() == ErrorKind::argument;
      if (!was_refused) doubt_own();
      throw;
    } catch (...) {
      doubt_own();
      throw;
    }
  }

  // A request that got no answer may yet take effect.
  void doubt_own() {
    for (const std::string& path : own_) settled_.erase(path);
  }

  Names own_;
  // Shards that no commit is still to name: this save's own, and those that were committed before.
  Names settled_;
};

}  // namespace

std::unique_ptr<Draft> begin_bucket_draft(const WriteContext& context) {
  return std::make_unique<BucketDraft>(context);
}

}  // namespace headrace
