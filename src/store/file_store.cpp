#include "file_store.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <atomic>

#include "arithmetic.hpp"
#include "fail.hpp"
#include "residency.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t largest_alignment = 64 * KiB;

// 0 where the file system says that it would not bypass the cache.
std::uint64_t direct_alignment([[maybe_unused]] int fd) {
  constexpr std::uint32_t usual = 4096;
#ifdef STATX_DIOALIGN
  struct statx facts{};
  if (::statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 &&
      (facts.stx_mask & STATX_DIOALIGN) != 0) {
    const std::uint64_t needed =
        std::max({usual, facts.stx_dio_offset_align, facts.stx_dio_mem_align});
    return facts.stx_dio_offset_align == 0 || largest_alignment % needed != 0 ? 0 : needed;
  }
#endif
  return usual;
}

bool is_in_memory(int fd) {
  struct statfs facts{};
  return ::fstatfs(fd, &facts) == 0 &&
         (facts.f_type == TMPFS_MAGIC || std::cmp_equal(facts.f_type, RAMFS_MAGIC));
}

class FileStore final : public Store {
 public:
  FileStore(const fs::path& path, Descriptor file, const struct stat& facts,
            std::shared_ptr<SharedReadQueue> queue)
      : path_(fs::absolute(path)),
        file_(std::move(file)),
        opened_(facts),
        traits_{.name = path.string(),
                .size = static_cast<std::uint64_t>(facts.st_size),
                .drive = facts.st_dev,
                .in_memory = is_in_memory(file_.get())},
        residency_(file_.get(), traits_.size),
        queue_(std::move(queue)) {
    // Read-ahead would put tensors in the page cache on the heels of the header.
    posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
    if (const std::uint64_t alignment = direct_alignment(file_.get()); alignment != 0) {
      traits_.alignment = alignment;
    } else {
      direct_error_ = EOPNOTSUPP;
    }
  }

  const StoreTraits& traits() const override { return traits_; }

  bool is_cached(Extent extent) override {
    if (traits_.in_memory) return true;
    if (!residency_.uses_mincore()) probed_ = true;
    return residency_.is_cached(extent);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    while (!out.empty()) {
      const ssize_t count = TEMP_FAILURE_RETRY(
          ::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset)));
      if (count <= 0) throw read_failure(offset, count < 0 ? errno : 0);
      offset += static_cast<std::uint64_t>(count);
      out = out.subspan(static_cast<std::size_t>(count));
    }
  }

  std::optional<Reason> uncached_refusal() override {
    if (traits_.in_memory) {
      return Reason{"in_memory", traits_.name + " is on tmpfs, where there is no drive to read.",
                    ""};
    }
    std::call_once(direct_opened_, [&] { open_direct(); });
    if (direct_error_ == 0) return std::nullopt;
    return direct_refusal();
  }

  void start_read(std::uint64_t offset, std::span<std::byte> out, Completion done) override {
    if (const auto refusal = uncached_refusal()) throw Refusal(*refusal);
    queued_ = true;
    queue_->submit({direct_.get(), offset, out,
                    [this, offset, out, done = std::move(done)](std::int64_t result) {
                      std::exception_ptr error;
                      try {
                        if (continue_read(offset, out, result, done)) return;
                      } catch (...) {
                        error = std::current_exception();
                      }
                      done(std::move(error));
                    }});
  }

  Mapping map(Extent extent) override {
    Mapping window(extent.size, PROT_READ, MAP_SHARED | MAP_POPULATE, file_.get(), extent.offset);
    if (window) return window;
    throw Refusal({"mapping_refused",
                   fmt::format("{} cannot be mapped ({}).", traits_.name, errno_text(errno)), ""});
  }

  void check_unchanged() override {
    struct stat now{};
    if (::fstat(file_.get(), &now) != 0) throw system_failure(traits_.name, "examine", errno);
    if (now.st_size < opened_.st_size)
      throw read_failure(static_cast<std::uint64_t>(now.st_size), 0);
    if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
      fail(ErrorKind::storage, "{}: was changed while it was being read; load it again",
           traits_.name);
    }
  }

  std::vector<Reason> fallbacks() override {
    std::vector<Reason> reasons;
    if (probed_) {
      reasons.push_back(
          {"residency_probed",
           fmt::format("mincore does not tell what is cached of {}, as for any read-only file of "
                       "another user, so trial reads were used.",
                       traits_.name),
           ""});
    }
    if (auto reason = queued_ ? queue_->fallback() : std::nullopt) reasons.push_back(*reason);
    return reasons;
  }

 private:
  void open_direct() {
    if (direct_error_ != 0) return;
    // By the descriptor where /proc allows, since the path may by now name another file.
    constexpr int flags = O_RDONLY | O_DIRECT | O_CLOEXEC;
    int fd = ::open(fmt::format("/proc/self/fd/{}", file_.get()).c_str(), flags);
    if (fd < 0 && errno != EINVAL) fd = ::open(path_.c_str(), flags);
    direct_ = Descriptor(fd);
    struct stat facts{};
    if (!direct_ || ::fstat(fd, &facts) != 0) {
      direct_error_ = errno;
    } else if (facts.st_dev != opened_.st_dev || facts.st_ino != opened_.st_ino) {
      direct_error_ = ESTALE;
    }
  }

  Reason direct_refusal() const {
    // Cold reads now go through the page cache, and want its read-ahead.
    if (residency_.uses_mincore()) posix_fadvise(file_.get(), 0, 0, POSIX_FADV_NORMAL);
    const bool no_descriptor = direct_error_ == EMFILE || direct_error_ == ENFILE;
    return {"o_direct_refused",
            fmt::format("O_DIRECT is refused for {} ({}), so only buffered reads work.",
                        traits_.name, errno_text(direct_error_)),
            no_descriptor
                ? "Raise the limit with 'ulimit -n'."
                : "Keep the file on a file system that has O_DIRECT, such as ext4 or XFS."};
  }

  // Deals with one result of a direct read. True if it has started another for the rest.
  bool continue_read(std::uint64_t offset, std::span<std::byte> out, std::int64_t result,
                     const Completion& done) {
    if (result == -EINVAL || result == -EOPNOTSUPP) {
      direct_error_ = static_cast<int>(-result);
      throw Refusal(direct_refusal());
    }
    if (result == -EINTR) {
      start_read(offset, out, done);
      return true;
    }
    if (result < 0) throw read_failure(offset, static_cast<int>(-result));
    const auto count = static_cast<std::uint64_t>(result);
    if (offset + count >= std::min(offset + out.size(), traits_.size)) return false;
    const std::uint64_t whole = align_down(count, traits_.alignment);
    if (whole == 0) throw read_failure(offset + count, 0);
    start_read(offset + whole, out.subspan(whole), done);
    return true;
  }

  // A code of 0 stands for the end of the file.
  Error read_failure(std::uint64_t offset, int code) const {
    if (code != 0)
      return system_failure(traits_.name, fmt::format("read at offset {}", offset), code);
    return {ErrorKind::storage, fmt::format("{}: was truncated while it was being read: it had {} "
                                            "bytes, and now has none at offset {}",
                                            traits_.name, traits_.size, offset)};
  }

  const fs::path path_;
  const Descriptor file_;
  const struct stat opened_;
  StoreTraits traits_;
  Residency residency_;
  const std::shared_ptr<SharedReadQueue> queue_;

  std::once_flag direct_opened_;
  Descriptor direct_;
  std::atomic<int> direct_error_ = 0;
  std::atomic<bool> probed_ = false;
  std::atomic<bool> queued_ = false;
};

}  // namespace

std::unique_ptr<Store> open_file_store(const fs::path& path,
                                       std::shared_ptr<SharedReadQueue> queue) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer. Regular files ignore it.
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (!file || ::fstat(file.get(), &facts) != 0) {
    const int code = errno;
    if (std::error_code ignored; code == ENOENT && fs::is_symlink(path, ignored)) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: is a link to {}, which does not exist; download the file again",
                              path.string(), fs::read_symlink(path, ignored).string()),
                  code);
    }
    throw system_failure(path.string(), "open", code);
  }
  if (!S_ISREG(facts.st_mode)) fail(ErrorKind::storage, "{}: is not a regular file", path.string());
  return std::make_unique<FileStore>(path, std::move(file), facts, std::move(queue));
}

}  // namespace headrace
