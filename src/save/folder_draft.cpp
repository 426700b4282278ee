#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

#include "crc32c.hpp"
#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "file_permissions.hpp"
#include "handles.hpp"
#include "names.hpp"
#include "same_file.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr const char* lock_name = "lock";
constexpr const char* part_extension = ".part";

fs::path draft_path(const fs::path& folder, std::string_view subject) {
  return folder / fmt::format(".headrace-draft-{:08x}", crc32c(std::as_bytes(std::span(subject))));
}

class FolderDraft final : public Draft {
 public:
  FolderDraft(const fs::path& folder, std::string_view subject, const WriteContext& context)
      : Draft(context), path_(draft_path(folder, subject)) {
    // A blocking flock would not answer the poll.
    while (!try_lock()) {
      if (context.poll) context.poll();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    clear();
  }
  FolderDraft(const FolderDraft&) = delete;
  FolderDraft& operator=(const FolderDraft&) = delete;
  ~FolderDraft() override;

  fs::path new_copy(const fs::path& path, const std::optional<Permissions>& source) override;

  void place(const fs::path& written, const fs::path& path) override {
    if (const auto entry = permissions_.extract(written)) set_permissions(written, entry.mapped());
    move_file(written, path);
  }

  void commit(const fs::path& path, std::string_view text) override {
    const fs::path part = new_file(path);
    write_text(*context_.runtime.open(part, Opening::create), text);
    sync_folder(path.parent_path());
    place(part, path);
    sync_folder(path.parent_path());
  }

  Names sift(const fs::path& /*folder*/, Names shards, const Names& live) override {
    for (const std::string& name : live) shards.erase(name);
    return shards;
  }

 private:
  bool try_lock();
  void clear() const noexcept;
  // No tool takes such a name for a model's.
  fs::path new_part_name() const { return path_ / (unique_token() + part_extension); }
  fs::path create_part(mode_t mode) const;

  const fs::path path_;
  Descriptor lock_;
  ReplacedPermissions replaced_;
  std::optional<Permissions> default_permissions_;  // of a new file, by the umask and the folder
  std::map<fs::path, Permissions> permissions_;     // what each part gets when it is placed
};

fs::path FolderDraft::create_part(mode_t mode) const {
  fs::path part = new_part_name();
  create_file(part, mode);
  return part;
}

fs::path FolderDraft::new_copy(const fs::path& path, const std::optional<Permissions>& source) {
  std::optional<Permissions> permissions = replaced_.find(path);
  // The file that takes a link's place is a new one, but is no wider than the link's target.
  std::optional<Permissions> target;
  if (std::error_code ignored; fs::is_symlink(path, ignored)) std::swap(target, permissions);
  if ((source || target) && !permissions) {
    if (!default_permissions_) default_permissions_ = permissions_of(create_part(ACCESSPERMS));
    permissions = default_permissions_;
  }
  if (!permissions) return new_part_name();
  for (const std::optional<Permissions>& limit : {source, target}) {
    if (limit) permissions->mode &= limit->widest_mode_for(permissions->group);
  }
  fs::path part = create_part(S_IRUSR | S_IWUSR);  // private until it is placed
  permissions_.emplace(part, std::move(*permissions));
  return part;
}

// The saver before removes the folder and the lock as it leaves, at any point in this.
bool FolderDraft::try_lock() {
  if (::mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) {
    throw system_failure(path_.parent_path().string(), "write in the folder", errno);
  }
  const Descriptor folder(::open(path_.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (folder) {
    lock_ = Descriptor(
        ::openat(folder.get(), lock_name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  }
  if (!folder || !lock_) {
    if (errno == ENOENT || errno == ESTALE) return false;
    const int code = errno;
    ::rmdir(path_.c_str());
    throw system_failure(path_.string(), "make a lock", code);
  }
  lock_.keep_from_children();
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK || errno == EINTR) return false;
    context_.tally.fallback(
        {"no_locks",
         fmt::format("{} has no locks ({}), so two savers of one path may spoil each other's work.",
                     path_.parent_path().string(), errno_text(errno)),
         "Mount it with flock, or save from one process at a time."});
  }
  return still_names(path_ / lock_name, lock_.get());
}

FolderDraft::~FolderDraft() {
  clear();
  ::unlink((path_ / lock_name).c_str());
  lock_ = Descriptor();
  if (is_swept_) ::rmdir(path_.c_str());
}

void FolderDraft::clear() const noexcept {
  std::error_code error;
  for (fs::directory_iterator entry(path_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == part_extension) ::unlink(entry->path().c_str());
  }
}

}  // namespace

std::unique_ptr<Draft> begin_folder_draft(const fs::path& folder, std::string_view subject,
                                          const WriteContext& context) {
  return std::make_unique<FolderDraft>(folder, subject, context);
}

bool is_draft_begun(const fs::path& folder, std::string_view subject) {
  return is_taken(draft_path(folder, subject));
}

}  // namespace headrace
