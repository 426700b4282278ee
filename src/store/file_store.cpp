#include "file_store.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <utility>

#include "access.hpp"
#include "arithmetic.hpp"
#include "cheaper_way.hpp"
#include "clock.hpp"
#include "cufile_store.hpp"
#include "descriptors.hpp"
#include "fail.hpp"
#include "huge_pages.hpp"
#include "intermittent_store.hpp"
#include "mapped_copier.hpp"
#include "residency.hpp"
#include "uncached_file.hpp"
#include "url.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Below this, a copy from a mapping cannot make up for its further calls.
constexpr std::uint64_t least_mapped_copy = 256 * KiB;

bool is_in_memory(int fd) {
  struct statfs facts{};
  return ::fstatfs(fd, &facts) == 0 &&
         (facts.f_type == TMPFS_MAGIC || std::cmp_equal(facts.f_type, RAMFS_MAGIC));
}

fs::path real_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored).parent_path();
}

// The number of a file that is not held open may pass to a new one, with any time of modification.
// But renaming changes the other time, and must not fail a file that is held.
enum class Held : std::uint8_t { no, yes };

void check_same(const struct stat& opened, const struct stat& now, const StoreTraits& file,
                Held held) {
  const auto version = [held](const struct stat& facts) {
    const timespec& time = held == Held::yes ? facts.st_mtim : facts.st_ctim;
    return std::tie(facts.st_dev, facts.st_ino, facts.st_size, time.tv_sec, time.tv_nsec);
  };
  if (version(now) == version(opened)) return;
  if (now.st_ino == opened.st_ino && now.st_size < opened.st_size)
    throw io_failure(file, Direction::read, static_cast<std::uint64_t>(now.st_size), 0);
  throw Error(ErrorKind::storage,
              file.name + ": was changed while it was being read; load it again", ESTALE);
}

StoreTraits traits_of(const fs::path& path, const Descriptor& file, const struct stat& facts) {
  return {.name = path.string(),
          .size = static_cast<std::uint64_t>(facts.st_size),
          .drive = facts.st_dev,
          .in_memory = is_in_memory(file.get()),
          .version = fmt::format("{}.{}", facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec)};
}

class FileStore final : public Store {
 public:
  FileStore(StoreTraits traits, const fs::path& path, Opening opening, Descriptor file,
            const struct stat& facts, std::shared_ptr<SharedIoQueue> queue,
            std::shared_ptr<CuFileEngine> cufile)
      : opening_(opening),
        file_(std::move(file)),
        opened_(facts),
        traits_(std::move(traits)),
        residency_(file_.get(), traits_.size),
        copier_(file_.get(), traits_.size),
        uncached_(file_.get(), fs::absolute(path), opening, traits_, std::move(queue)),
        direct_(open_cufile_store(std::move(cufile), *this,
                                  opening >= Opening::update ? real_folder(path) : fs::path(),
                                  [this] { return uncached_.descriptor(); })) {
    // Read-ahead would put tensors in the page cache on the heels of a header or of a probe.
    if (opening == Opening::snapshot || !residency_.uses_mincore()) stop_read_ahead(file_.get());
  }

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override { return static_cast<std::uint64_t>(examine().st_size); }

  bool is_cached(Extent extent) override {
    if (traits_.in_memory) return true;
    if (!residency_.uses_mincore()) probed_ = true;
    return residency_.is_cached(extent);
  }

  void fill_cache(Extent extent) override {
    // A probe would put a small page in the way.
    if (residency_.uses_mincore() && !is_cached(extent)) cache_as_huge_pages(file_.get(), extent);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    const Access access{Direction::read, offset, out, out.size()};
    if (!traits_.in_memory || out.size() < least_mapped_copy) return through_cache(access);
    // pread is the faster for pages that it has read before, and only its time tells of that.
    const Way way = reads_.choose();
    const auto start = Clock::now();
    if (way == Way::usual || !copier_.copy(offset, out)) through_cache(access);
    reads_.record(way, in_seconds(Clock::now() - start) / static_cast<double>(out.size()));
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    through_cache({Direction::write,
                   offset,
                   {const_cast<std::byte*>(bytes.data()), bytes.size()},
                   bytes.size()});
  }

  std::optional<Reason> uncached_refusal() override {
    auto refusal = uncached_.refusal();
    // Cold reads now go through the page cache, and want its read-ahead.
    if (refusal && residency_.uses_mincore()) advise(POSIX_FADV_NORMAL);
    return refusal;
  }

  void start(const Access& access, Completion done) override {
    uncached_.start(access, std::move(done));
  }
  void perform(const Access& access) override { uncached_.perform(access); }
  DirectStore& direct() override { return *direct_; }

  Mapping map(Extent extent) override {
    Mapping window(extent.size, PROT_READ, MAP_SHARED | MAP_POPULATE, file_.get(), extent.offset);
    if (window) return window;
    throw Refusal({"mapping_refused",
                   fmt::format("{} cannot be mapped ({}).", traits_.name, errno_text(errno)), ""});
  }

  void reserve(Extent extent) override {
    if (extent.end() <= current_size()) return;
    // Where this fails for a cause that matters, the writes will too, and they say where.
    static_cast<void>(::fallocate(file_.get(), 0, static_cast<off_t>(extent.offset),
                                  static_cast<off_t>(extent.size)));
  }

  void shorten(std::uint64_t size) override {
    if (::ftruncate(file_.get(), static_cast<off_t>(size)) != 0)
      throw system_failure(traits_.name, "set the size", errno);
  }

  void sync() override {
    // After a failure the kernel forgets the pages, so that a second try would succeed.
    if (::fdatasync(file_.get()) != 0) sync_error_ = errno;
    if (sync_error_ != 0) throw system_failure(traits_.name, "sync", sync_error_);
  }

  void check_unchanged() override {
    if (opening_ == Opening::snapshot) check_same(opened_, examine(), traits_, Held::yes);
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
  void advise(int advice) const { posix_fadvise(file_.get(), 0, 0, advice); }

  struct stat examine() const {
    struct stat now{};
    if (::fstat(file_.get(), &now) != 0) throw system_failure(traits_.name, "examine", errno);
    return now;
  }

  void through_cache(Access access) const {
    const auto attempt = [&] {
      return IoRequest{file_.get(), access.direction, access.offset, access.bytes}.perform();
    };
    while (access.needed > 0 && take_result(access, attempt(), traits_, true)) {
    }
  }

  const Opening opening_;
  const Descriptor file_;
  const struct stat opened_;
  StoreTraits traits_;
  Residency residency_;
  MappedCopier copier_;
  CheaperWay reads_;
  UncachedFile uncached_;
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
  struct stat facts{};
  if (!file || ::fstat(file.get(), &facts) != 0) {
    const int code = errno;
    if (std::error_code ignored; code == ENOENT && fs::is_symlink(path, ignored)) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: is a link to {}, which does not exist; download the file again",
                              path.string(), fs::read_symlink(path, ignored).string()),
                  code);
    }
    throw system_failure(shown(path), "open", code);
  }
  if (opening == Opening::draft) file.keep_from_children();
  if (!S_ISREG(facts.st_mode)) fail(ErrorKind::storage, "{}: is not a regular file", path.string());
  return {std::move(file), facts};
}

WayBack way_back_to(const fs::path& path, const struct stat& opened, const StoreTraits& traits,
                    const std::shared_ptr<SharedIoQueue>& queue,
                    const std::shared_ptr<CuFileEngine>& cufile) {
  return {[=] {
            auto [file, now] = open_regular(path, Opening::snapshot);
            check_same(opened, now, traits, Held::no);
            return std::make_unique<FileStore>(traits, path, Opening::snapshot, std::move(file),
                                               now, queue, cufile);
          },
          [=] {
            struct stat now{};
            if (::stat(path.c_str(), &now) != 0)
              throw system_failure(traits.name, "examine", errno);
            check_same(opened, now, traits, Held::no);
          }};
}

}  // namespace

std::unique_ptr<Store> open_file_store(const fs::path& path, Opening opening,
                                       const std::shared_ptr<SharedIoQueue>& queue,
                                       const std::shared_ptr<CuFileEngine>& cufile) {
  auto [file, facts] = open_regular(path, opening);
  const StoreTraits traits = traits_of(path, file, facts);
  if (opening != Opening::snapshot || is_within(Quota::lasting_files, file.get()))
    return std::make_unique<FileStore>(traits, path, opening, std::move(file), facts, queue,
                                       cufile);
  return make_intermittent(traits, way_back_to(fs::absolute(path), facts, traits, queue, cufile));
}

}  // namespace headrace
