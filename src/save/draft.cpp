#include "draft.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

#include "crc32c.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "index.hpp"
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

}  // namespace

Draft::Draft(const fs::path& folder, std::string_view subject, const WriteContext& context)
    : path_(draft_path(folder, subject)), context_(context) {
  // A blocking flock would not answer the poll.
  while (!try_lock()) {
    if (context.poll) context.poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  clear();
}

bool Draft::is_begun(const fs::path& folder, std::string_view subject) {
  return is_taken(draft_path(folder, subject));
}

// The saver before removes the folder and the lock as it leaves, at any point in this.
bool Draft::try_lock() {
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

Draft::~Draft() {
  clear();
  ::unlink((path_ / lock_name).c_str());
  lock_ = Descriptor();
  if (is_swept_) ::rmdir(path_.c_str());
}

void Draft::clear() const noexcept {
  std::error_code error;
  for (fs::directory_iterator entry(path_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == part_extension) ::unlink(entry->path().c_str());
  }
}

fs::path Draft::new_file() const { return path_ / (unique_token() + part_extension); }

void Draft::commit(const fs::path& path, std::string_view text) const {
  check_listing_size(text.size());
  const fs::path part = new_file();
  {
    const auto store = context_.runtime.open(part, Opening::create);
    store->write(0, std::as_bytes(std::span(text)));
    store->sync();
  }
  sync_folder(path.parent_path());
  move_file(part, path);
  sync_folder(path.parent_path());
}

void Draft::between_sweeps(const std::function<void()>& sweep,
                           const std::function<void()>& work) const {
  const auto try_sweep = [&] {
    try {
      is_swept_ = false;
      sweep();
      is_swept_ = true;
    } catch (const Error& error) {
      context_.tally.fallback({"sweep_failed",
                               fmt::format("Old files were left: {}.", error.what()),
                               "The next save tries again."});
    }
  };
  try_sweep();
  try {
    work();
  } catch (...) {
    try_sweep();
    throw;
  }
  try_sweep();
}

}  // namespace headrace
