#include "storage/local/uncached_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <utility>

#include "storage/local/file_io.hpp"
#include "util/error.hpp"
#include "util/handles.hpp"

namespace headrace::storage::local {
namespace {

// The alignment that O_DIRECT needs. 0 if the file system says that it would not bypass the cache.
std::uint64_t direct_alignment([[maybe_unused]] int fd) {
  constexpr std::uint32_t usual = 4096;
#ifdef STATX_DIOALIGN
  constexpr std::uint64_t largest = 64 * KiB;
  struct statx status{};
  if (::statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0) {
    const std::uint64_t needed =
        std::max({usual, status.stx_dio_offset_align, status.stx_dio_mem_align});
    return status.stx_dio_offset_align == 0 || largest % needed != 0 ? 0 : needed;
  }
#endif
  return usual;
}

// btrfs reads through the page cache, in spite of O_DIRECT, if the memory has never been touched.
bool needs_touched_memory(int fd) {
  struct statfs mount{};
  return ::fstatfs(fd, &mount) == 0 && std::cmp_equal(mount.f_type, BTRFS_SUPER_MAGIC);
}

void touch_for_read(const Access& access) {
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older headers lack
  if (access.direction != Direction::read) return;
  const std::uint64_t lead = reinterpret_cast<std::uintptr_t>(access.bytes.data()) % page_size();
  ::madvise(access.bytes.data() - lead, lead + access.bytes.size(), populate_write);
}

}  // namespace

UncachedFile::UncachedFile(int buffered, std::filesystem::path path, Opening opening,
                           StoreTraits& traits, std::shared_ptr<SharedIoQueue> queue)
    : buffered_(buffered),
      path_(std::move(path)),
      opening_(opening),
      traits_(traits),
      queue_(std::move(queue)) {
  if (const std::uint64_t alignment = direct_alignment(buffered); alignment != 0) {
    traits.alignment = alignment;
  } else {
    error_ = EOPNOTSUPP;
  }
}

void UncachedFile::open() {
  if (error_ != 0) return;
  // Reopen through /proc if possible, since the path may name another file by now.
  const int flags = (fcntl(buffered_, F_GETFL) & O_ACCMODE) | O_DIRECT | O_CLOEXEC;
  int fd = ::open(fmt::format("/proc/self/fd/{}", buffered_).c_str(), flags);
  if (fd < 0 && errno != EINVAL) fd = ::open(path_.c_str(), flags);
  file_ = Descriptor(fd);
  touches_memory_ = file_ && needs_touched_memory(fd);
  if (file_ && opening_ == Opening::write_once) file_.keep_from_children();
  if (!file_) {
    error_ = errno;
  } else if (!is_same_file(fd, buffered_)) {
    error_ = ESTALE;
  }
}

std::optional<Reason> UncachedFile::refusal() {
  if (traits_.in_memory) {
    return Reason{"in_memory", traits_.name + " is on tmpfs, where there is no drive.", ""};
  }
  std::call_once(opened_, [&] { open(); });
  if (error_ == 0) return std::nullopt;
  return Reason{"o_direct_refused",
                fmt::format("O_DIRECT is refused for {} ({}), so only the page cache works.",
                            traits_.name, errno_text(error_)),
                error_ == EMFILE
                    ? "Raise the limit with 'ulimit -n'."
                    : "Keep the file on a file system that has O_DIRECT, such as ext4 or XFS."};
}

int UncachedFile::descriptor() {
  if (const auto reason = refusal()) throw RouteUnavailable(*reason);
  return file_.get();
}

bool UncachedFile::advance(Access& access, std::int64_t result) {
  if (result == -EINVAL || result == -EOPNOTSUPP) {
    error_ = static_cast<int>(-result);
    throw RouteUnavailable(*refusal());
  }
  return advance_access(access, result, traits_, false);
}

void UncachedFile::start(const Access& access, Completion done) {
  const int fd = descriptor();
  if (touches_memory_) touch_for_read(access);
  queued_ = true;
  queue_->submit({fd, access.direction, access.offset, access.bytes,
                  [this, rest = access, done = std::move(done)](std::int64_t result) mutable {
                    std::exception_ptr error;
                    try {
                      if (advance(rest, result)) return start(rest, done);
                    } catch (...) {
                      error = std::current_exception();
                    }
                    done(std::move(error), Route::staged);
                  }});
}

void UncachedFile::perform(Access access) {
  const int fd = descriptor();
  if (touches_memory_) touch_for_read(access);
  while (advance(access, IoRequest{fd, access.direction, access.offset, access.bytes}.perform())) {
  }
}

}  // namespace headrace::storage::local
