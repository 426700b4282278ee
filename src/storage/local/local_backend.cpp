#include "storage/local/local_backend.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <thread>

#include "format/names.hpp"
#include "storage/local/file_store.hpp"
#include "storage/local/file_system.hpp"
#include "util/cancel.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/handles.hpp"
#include "util/mount_trial.hpp"

namespace headrace::storage::local {
namespace {

namespace fs = std::filesystem;

constexpr const char* lock_name = "lock";
// No tool takes a file with this extension for a model's.
constexpr const char* temporary_extension = ".part";

// The hidden folder that holds the lock and the temporary files of a subject's transactions.
fs::path transaction_folder(const Location& folder, std::string_view subject) {
  return folder.path() /
         fmt::format(".headrace-draft-{:08x}", crc32c(std::as_bytes(std::span(subject))));
}

class LocalTransaction final : public Transaction {
 public:
  LocalTransaction(Backend& backend, const Location& folder, TransactionOptions options)
      : backend_(backend),
        options_(std::move(options)),
        folder_(transaction_folder(folder, options_.subject)) {
    check_mount_writable(folder.path());
    // A blocking flock could not be cancelled.
    while (!try_lock()) {
      check_cancelled();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    remove_temporary_files();
  }
  LocalTransaction(const LocalTransaction&) = delete;
  LocalTransaction& operator=(const LocalTransaction&) = delete;

  ~LocalTransaction() override {
    remove_temporary_files();
    ::unlink((folder_ / lock_name).c_str());
    lock_ = Descriptor();
    if (!is_unfinished_) ::rmdir(folder_.c_str());
  }

  bool is_exclusive() const override { return true; }
  void set_unfinished(bool is_unfinished) override { is_unfinished_ = is_unfinished; }

  Location new_file(const Location& target, const std::optional<Permissions>& source) override {
    auto permissions = options_.inherited ? options_.inherited(target.path()) : std::nullopt;
    // A file that replaces a link is a new file, but admits no more users than the link's target.
    std::optional<Permissions> linked;
    if (std::error_code ignored; fs::is_symlink(target.path(), ignored))
      std::swap(linked, permissions);
    if ((source || linked) && !permissions) {
      if (!default_permissions_)
        default_permissions_ = permissions_of(create_temporary(ACCESSPERMS));
      permissions = default_permissions_;
    }
    if (!permissions) return Location::local(temporary_name());
    for (const std::optional<Permissions>& limit : {source, linked}) {
      if (limit) permissions->mode &= limit->widest_mode_for(permissions->group);
    }
    fs::path file = create_temporary(S_IRUSR | S_IWUSR);  // private until it is placed
    final_permissions_.emplace(file, std::move(*permissions));
    return Location::local(std::move(file));
  }

  void place(const Location& written, const Location& target) override {
    if (const auto entry = final_permissions_.extract(written.path()))
      set_permissions(written.path(), entry.mapped());
    move_file(written.path(), target.path());
  }

  void commit(const Location& target, std::string_view text, IfExists /*if_exists*/) override {
    const Location written = new_file(target, std::nullopt);
    write_durably(*backend_.open(written, Opening::create), text);
    sync_folder(target.path().parent_path());
    place(written, target);
    sync_folder(target.path().parent_path());
  }

 private:
  static void write_durably(Store& store, std::string_view text) {
    store.write(0, std::as_bytes(std::span(text)));
    store.sync();
  }

  // The previous holder removes the lock and the folder as it ends, at any point in this function.
  bool try_lock() {
    if (::mkdir(folder_.c_str(), 0777) != 0 && errno != EEXIST)
      throw system_failure(folder_.parent_path().string(), "write in the folder", errno);
    const Descriptor folder(::open(folder_.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (folder) {
      lock_ = Descriptor(
          ::openat(folder.get(), lock_name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    }
    if (!folder || !lock_) {
      if (errno == ENOENT || errno == ESTALE) return false;
      const int code = errno;
      ::rmdir(folder_.c_str());
      const Error error = system_failure(folder_.string(), "make a lock", code);
      const auto permissions = permissions_of(folder_);
      if (code != EACCES || !permissions || permissions->owner == ::geteuid()) throw Error(error);
      throw with_message(error, fmt::format("{}; another user's save is running there, or was "
                                            "killed and has left that folder for them to remove",
                                            error.what()));
    }
    lock_.keep_from_children();
    if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK || errno == EINTR) return false;
      report_no_locks(errno);
    }
    return still_names(folder_ / lock_name, lock_.get());
  }

  void report_no_locks(int code) const {
    if (!options_.on_fallback) return;
    options_.on_fallback(
        {"no_locks",
         fmt::format("{} has no locks ({}), so two savers of one path may spoil each other's work.",
                     folder_.parent_path().string(), errno_text(code)),
         "Mount it with flock, or save from one process at a time."});
  }

  fs::path temporary_name() const {
    return folder_ / (format::unique_token() + temporary_extension);
  }

  fs::path create_temporary(mode_t mode) const {
    fs::path file = temporary_name();
    create_file(file, mode);
    return file;
  }

  void remove_temporary_files() const noexcept {
    std::error_code error;
    for (fs::directory_iterator entry(folder_, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      if (entry->path().extension() == temporary_extension) ::unlink(entry->path().c_str());
    }
  }

  Backend& backend_;
  const TransactionOptions options_;
  const fs::path folder_;
  Descriptor lock_;
  bool is_unfinished_ = false;
  std::optional<Permissions> default_permissions_;     // of a new file, by the umask and the folder
  std::map<fs::path, Permissions> final_permissions_;  // that each file gets when it is placed
};

// A recursive listing does not follow links to folders.
void list_into(std::vector<ListEntry>& entries, const fs::path& folder, const std::string& prefix,
               ListDepth depth) {
  std::error_code error;
  for (const fs::directory_entry& entry : entries_of(folder, error)) {
    std::string name = prefix + entry.path().filename().string();
    if (std::error_code ignored;
        depth == ListDepth::recursive && fs::is_directory(entry.symlink_status(ignored))) {
      list_into(entries, entry.path(), name + '/', depth);
    } else {
      entries.push_back({std::move(name)});
    }
  }
  if (error) throw system_failure(folder.string(), "list the folder", error.value());
}

class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(OpenFile open_file) : open_file_(std::move(open_file)) {}

  std::unique_ptr<Store> open(const Location& file, Opening opening) override {
    if (opening == Opening::immutable) return open_within_descriptor_limit(open_file_, file);
    if (opening == Opening::update || opening == Opening::create)
      check_mount_writable(resolve_links(file.path()));
    return open_file_(file.path(), opening);
  }

  std::optional<std::vector<ListEntry>> try_list(const Location& folder, ListDepth depth) override {
    std::vector<ListEntry> entries;
    list_into(entries, folder.path(), "", depth);
    std::ranges::sort(entries, {}, &ListEntry::name);
    return entries;
  }

  bool exists(const Location& location) override { return path_exists(location.path()); }

  bool is_folder(const Location& location) override {
    std::error_code ignored;
    return fs::is_directory(location.path(), ignored);
  }

  void create_empty(const Location& file) override {
    const Descriptor created(
        ::open(file.path().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!created && errno != EEXIST) throw system_failure(file.text(), "create", errno);
    sync_folder(file.parent());
  }

  void remove(const Location& file) override { remove_file(file.path()); }
  bool make_folders(const Location& folder) override { return local::make_folders(folder.path()); }
  void remove_empty_folder(const Location& folder) override { ::rmdir(folder.path().c_str()); }
  void sync_folder(const Location& folder) override { local::sync_folder(folder.path()); }

  std::unique_ptr<Transaction> begin_commit(const Location& folder,
                                            TransactionOptions options) override {
    return std::make_unique<LocalTransaction>(*this, folder, std::move(options));
  }

  bool has_unfinished_commit(const Location& folder, std::string_view subject) override {
    return path_exists(transaction_folder(folder, subject));
  }

 private:
  const OpenFile open_file_;
};

}  // namespace

std::shared_ptr<Backend> make_local_backend(const node::Settings& settings, OpenFile open_file) {
  if (!open_file) {
    open_file = [queue = std::make_shared<SharedIoQueue>(settings),
                 cufile = std::make_shared<cufile::CuFileEngine>(settings),
                 trusts_dates = settings.trust_file_dates](const fs::path& path, Opening opening) {
      return open_file_store(path, opening, queue, cufile, trusts_dates);
    };
  }
  return std::make_shared<LocalBackend>(std::move(open_file));
}

}  // namespace headrace::storage::local
