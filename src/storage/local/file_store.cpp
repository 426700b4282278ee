#include "storage/local/file_store.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <utility>

#include "storage/cufile/cufile_store.hpp"
#include "storage/local/file_io.hpp"
#include "storage/local/file_version.hpp"
#include "storage/local/mapped_copier.hpp"
#include "storage/local/page_cache.hpp"
#include "storage/local/uncached_file.hpp"
#include "storage/location.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::storage::local {
namespace {

namespace fs = std::filesystem;

// A smaller read is faster by pread, since a copy from a mapping takes more system calls.
constexpr std::uint64_t min_mapped_copy = 256 * KiB;

fs::path real_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored).parent_path();
}

StoreTraits traits_of(const fs::path& path, Opening opening, const Descriptor& file,
                      const struct stat& status, const struct statfs& mount,
                      const std::optional<FileVersion>& version) {
  return {.name = path.string(),
          .size = static_cast<std::uint64_t>(status.st_size),
          .drive = status.st_dev,
          .in_memory = mount.f_type == TMPFS_MAGIC || std::cmp_equal(mount.f_type, RAMFS_MAGIC),
          .version = version ? version->text() : "",
          .descriptor = file.get(),
          .maps_stale_copy = opening == Opening::read && mount.f_type == OVERLAYFS_SUPER_MAGIC,
          .status = version ? version->status() : FileStatus()};
}

// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class FileStore final : public Store, public PageCache {
 public:
  FileStore(const fs::path& path, Opening opening, Descriptor file, const struct stat& status,
            std::shared_ptr<SharedIoQueue> queue,
            const std::shared_ptr<cufile::CuFileEngine>& cufile, const struct statfs& mount,
            std::optional<FileVersion> version)
      : file_(std::move(file)),
        version_(std::move(version)),
        traits_(traits_of(path, opening, file_, status, mount, version_)),
        residency_(file_.get(), traits_.size),
        copier_(file_.get(), traits_.size),
        uncached_(file_.get(), fs::absolute(path), opening, traits_, std::move(queue)),
        cufile_(cufile->session()),
        direct_(cufile::open_cufile_store(
            cufile, *this, opening >= Opening::update ? real_folder(path) : fs::path(),
            [this] { return uncached_.descriptor(); })) {
    // After a probe is read, read-ahead would put tensors in the page cache.
    if (!residency_.uses_mincore()) stop_read_ahead(file_.get());
  }

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override {
    return static_cast<std::uint64_t>(status_of_open_file(traits_).st_size);
  }

  bool is_cached(Extent extent) override {
    if (traits_.in_memory) return true;
    if (!residency_.uses_mincore()) probed_ = true;
    return residency_.is_cached(extent);
  }

  void fill(Extent extent) override {
    // Without mincore, the probe itself would cache a small page, which prevents a huge one.
    if (residency_.uses_mincore() && !is_cached(extent)) cache_as_huge_pages(file_.get(), extent);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (traits_.in_memory && out.size() >= min_mapped_copy && copier_.copy(offset, out)) return;
    perform_whole(file_.get(), {Direction::read, offset, out, out.size()}, traits_);
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    perform_whole(file_.get(),
                  {Direction::write,
                   offset,
                   {const_cast<std::byte*>(bytes.data()), bytes.size()},
                   bytes.size()},
                  traits_);
  }

  std::optional<Reason> bypass_refusal() override {
    auto refusal = uncached_.refusal();
    // Cold reads now go through the page cache, and want its read-ahead.
    if (refusal && residency_.uses_mincore()) posix_fadvise(file_.get(), 0, 0, POSIX_FADV_NORMAL);
    return refusal;
  }

  void start(const Access& access, Completion done) override {
    uncached_.start(access, std::move(done));
  }
  void bypass(const Access& access) override { uncached_.perform(access); }

  PageCache* page_cache() override { return this; }
  DirectStore* direct() override { return direct_.get(); }
  SharedReason dma_refusal(Direction direction) override {
    return cufile_.refusal(traits_.drive, direction);
  }

  Mapping map(Extent extent) override {
    if (traits_.maps_stale_copy) {
      throw RouteUnavailable(
          {"mapping_refused",
           traits_.name + " is on overlayfs, where a mapping may miss later writes.", ""});
    }
    Mapping window(extent.size, PROT_READ, MAP_SHARED | MAP_POPULATE, file_.get(), extent.offset);
    if (window) return window;
    throw RouteUnavailable(
        {"mapping_refused",
         fmt::format("{} cannot be mapped ({}).", traits_.name, errno_text(errno)), ""});
  }

  void reserve(Extent extent) override {
    if (extent.end() <= current_size()) return;
    // If fallocate fails for a cause that matters, the writes fail too, and name the offset.
    static_cast<void>(::fallocate(file_.get(), 0, static_cast<off_t>(extent.offset),
                                  static_cast<off_t>(extent.size)));
  }

  void shorten(std::uint64_t size) override {
    if (::ftruncate(file_.get(), static_cast<off_t>(size)) != 0)
      throw system_failure(traits_.name, "set the size", errno);
  }

  void sync() override {
    // The error is kept, since the kernel drops the dirty pages, and a second sync would succeed.
    if (::fdatasync(file_.get()) != 0) sync_error_ = errno;
    if (sync_error_ != 0) throw system_failure(traits_.name, "sync", sync_error_);
  }

  void check_unchanged() override {
    if (version_) version_->check(traits_);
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
    if (const int code = copier_.refusal(); code != 0) {
      reasons.push_back(
          {"mapping_refused",
           fmt::format("{} cannot be mapped and copied with process_vm_writev ({}), so its first "
                       "read is slower.",
                       traits_.name, errno_text(code)),
           ""});
    }
    if (auto reason = uncached_.queue_fallback()) reasons.push_back(*reason);
    return reasons;
  }

 private:
  const Descriptor file_;
  const std::optional<FileVersion> version_;  // of an immutable file
  StoreTraits traits_;
  Residency residency_;
  MappedCopier copier_;
  UncachedFile uncached_;
  cufile::Session& cufile_;                    // kept alive by direct_
  const std::unique_ptr<DirectStore> direct_;  // after uncached_, whose descriptor it registers
  std::atomic<bool> probed_ = false;
  std::atomic<int> sync_error_ = 0;
};

int flags_for(Opening opening) {
  if (opening >= Opening::create) return O_RDWR | O_CREAT | O_TRUNC;
  return opening == Opening::update ? O_RDWR : O_RDONLY;
}

std::pair<Descriptor, struct stat> open_regular(const fs::path& path, Opening opening) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer. Regular files ignore it.
  Descriptor file(::open(path.c_str(), flags_for(opening) | O_CLOEXEC | O_NONBLOCK, 0666));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    const int code = errno;
    if (std::error_code ignored; code == ENOENT && fs::is_symlink(path, ignored)) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: is a link to {}, which does not exist; mount its drive, or "
                              "download the file again",
                              path.string(), fs::read_symlink(path, ignored).string()),
                  code);
    }
    throw system_failure(Location::redact(path.native()), "open", code);
  }
  if (opening == Opening::write_once) file.keep_from_children();
  if (!S_ISREG(status.st_mode))
    fail(ErrorKind::storage, "{}: is not a regular file", path.string());
  return {std::move(file), status};
}

}  // namespace

std::unique_ptr<Store> open_file_store(const fs::path& path, Opening opening,
                                       const std::shared_ptr<SharedIoQueue>& queue,
                                       const std::shared_ptr<cufile::CuFileEngine>& cufile,
                                       bool trusts_dates) {
  auto [file, status] = open_regular(path, opening);
  struct statfs mount{};
  ::fstatfs(file.get(), &mount);
  std::optional<FileVersion> version;
  if (opening == Opening::immutable) {
    // After a header is read, read-ahead would put tensors in the page cache.
    stop_read_ahead(file.get());
    version.emplace(path, file.get(), status, mount, trusts_dates);
  }
  return std::make_unique<FileStore>(path, opening, std::move(file), status, queue, cufile, mount,
                                     std::move(version));
}

}  // namespace headrace::storage::local
