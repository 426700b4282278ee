#include "storage/cache/cache_entry.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "node/system.hpp"
#include "storage/local/file_io.hpp"
#include "storage/local/file_system.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/handles.hpp"
#include "util/json_output.hpp"

namespace headrace::storage::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t block_size = CacheEntry::block_size;
constexpr std::uint64_t record_size = sizeof(std::uint64_t);
constexpr std::uint64_t description_size = 4 * KiB;
// A URL of this length fits in the description even if every byte is escaped.
constexpr std::size_t longest_url = 640;

std::uint64_t blocks_in(std::uint64_t size) { return align_up(size, block_size) / block_size; }

std::uint64_t size_of(const Descriptor& file) {
  struct stat status{};
  return ::fstat(file.get(), &status) == 0 ? static_cast<std::uint64_t>(status.st_size) : 0;
}

// Opens an entry with a shared lock, which prevents eviction. A forked child shares that lock.
Descriptor open_in_use(const fs::path& path, int flags) {
  Descriptor file(::open(path.c_str(), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0666));
  // A cache that was filled beforehand may be mounted only for reading.
  if (!file && flags == 0 && errno != ENOENT)
    file = Descriptor(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (!file) return file;
  // Where there are no locks, an entry that is removed stays readable through its descriptor.
  const bool is_being_evicted = ::flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  return is_being_evicted || !still_names(path, file.get()) ? Descriptor() : std::move(file);
}

bool lock_range(const Descriptor& file, short type, Extent extent) {
  struct flock range{.l_type = type,
                     .l_whence = SEEK_SET,
                     .l_start = static_cast<off_t>(extent.offset),
                     .l_len = static_cast<off_t>(extent.size)};
  // Where there are no locks, everyone downloads.
  return ::fcntl(file.get(), F_OFD_SETLK, &range) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace

CacheEntry::CacheEntry(fs::path path, Descriptor file, std::uint64_t object_size)
    : path_(std::move(path)), file_(std::move(file)), size_(object_size) {
  const std::string name = path_.filename();
  salt_ = crc32c(std::as_bytes(std::span(name)));
}

std::uint64_t CacheEntry::file_size_for(std::uint64_t object_size) {
  const std::uint64_t blocks = blocks_in(object_size);
  return blocks * block_size + align_up(blocks * record_size, description_size) + description_size;
}

std::optional<CacheEntry> CacheEntry::peek(const fs::path& path, std::uint64_t object_size) {
  Descriptor file = open_in_use(path, 0);
  if (!file || size_of(file) != file_size_for(object_size)) return std::nullopt;
  return CacheEntry(path, std::move(file), object_size);
}

std::optional<CacheEntry> CacheEntry::open(const fs::path& path, std::uint64_t object_size) {
  auto entry = peek(path, object_size);
  if (!entry || !node::is_within(node::Quota::cache_entries, entry->file_.get()))
    return std::nullopt;
  ::futimens(entry->file_.get(), nullptr);
  ::posix_fadvise(entry->file_.get(), static_cast<off_t>(entry->record_offset(0)), 0,
                  POSIX_FADV_WILLNEED);
  return entry;
}

CacheEntry CacheEntry::create(const fs::path& path, const Description& description) {
  Descriptor file = open_in_use(path, O_CREAT);
  const std::uint64_t size = file_size_for(description.size);
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    throw system_failure(path.string(), "make", errno);
  }
  CacheEntry entry(path, std::move(file), description.size);
  std::string text =
      ascii_text({{"url", description.url.substr(0, longest_url)}, {"size", description.size}});
  text.resize(description_size, ' ');
  entry.write(entry.file_, size - description_size, std::as_bytes(std::span(text)));
  return entry;
}

std::optional<CacheEntry> CacheEntry::open_split(const fs::path& path, const fs::path& records,
                                                 std::uint64_t object_size, bool creates) {
  const auto open_sized = [&](const fs::path& name, std::uint64_t size) {
    Descriptor file = open_in_use(name, creates ? O_CREAT : 0);
    if (file && !node::is_within(node::Quota::cache_entries, file.get()))
      throw system_failure(name.parent_path().string(), "keep another object open", EMFILE);
    if (file && size_of(file) == size) return file;
    if (!creates) return Descriptor();
    if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0)
      throw system_failure(name.string(), "make", errno);
    return file;
  };
  CacheEntry entry(path, open_sized(path, object_size), object_size);
  entry.split_records_ = open_sized(records, blocks_in(object_size) * record_size);
  if (!entry.file_ || !entry.split_records_) return std::nullopt;
  return entry;
}

std::pair<CacheEntry::Description, std::uint64_t> CacheEntry::examine(const fs::path& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  const std::uint64_t file_size = size_of(file);
  std::string text(description_size, ' ');
  local::pread_all(file, file_size - description_size, std::as_writable_bytes(std::span(text)));
  Description description;
  try {
    const Json json = Json::parse(text);
    description = {json.at("url"), json.at("size")};
  } catch (const Json::exception&) {
    return {};
  }
  if (description.size > file_size || file_size_for(description.size) != file_size) return {};
  const CacheEntry entry(path, std::move(file), description.size);
  std::uint64_t held = 0;
  for (const std::uint64_t block : entry.held_blocks())
    held += std::min(block_size, description.size - block * block_size);
  return {description, held};
}

std::uint64_t CacheEntry::record_offset(std::uint64_t block) const {
  return (split_records_ ? 0 : align_up(size_, block_size)) + block * record_size;
}

// A record's upper half ties it to this block of this entry, and tells it from a hole.
std::uint64_t CacheEntry::record_for(std::uint64_t block, std::uint32_t crc) const {
  const std::uint32_t tag = (crc ^ salt_ ^ static_cast<std::uint32_t>(block)) | 1U << 31U;
  return std::uint64_t{tag} << 32U | crc;
}

bool CacheEntry::is_record(std::uint64_t block, std::uint64_t record) const {
  return record == record_for(block, static_cast<std::uint32_t>(record));
}

std::vector<std::uint64_t> CacheEntry::read_records(std::uint64_t first,
                                                    std::uint64_t count) const {
  std::vector<std::uint64_t> records(count);
  local::pread_all(records_file(), record_offset(first),
                   std::as_writable_bytes(std::span(records)));
  return records;
}

std::vector<std::uint64_t> CacheEntry::records_of(std::uint64_t offset,
                                                  std::span<const std::byte> bytes) const {
  std::vector<std::uint64_t> records;
  for (std::uint64_t at = offset; at < size_; at += block_size) {
    const std::uint64_t size = std::min(block_size, size_ - at);
    if (at - offset + size > bytes.size()) break;
    records.push_back(record_for(at / block_size, crc32c(bytes.subspan(at - offset, size))));
  }
  return records;
}

Extent CacheEntry::missing(Extent extent) const {
  const std::uint64_t base = extent.offset / block_size;
  std::uint64_t first = base;
  std::uint64_t end = blocks_in(std::min(extent.end(), size_));
  const auto records = read_records(first, end - first);
  while (first < end && is_record(first, records[first - base])) ++first;
  while (first < end && is_record(end - 1, records[end - 1 - base])) --end;
  if (first == end) return {};
  return {first * block_size, std::min(end * block_size, size_) - first * block_size};
}

std::vector<std::uint64_t> CacheEntry::held_blocks() const {
  const auto records = read_records(0, blocks_in(size_));
  std::vector<std::uint64_t> blocks;
  for (std::uint64_t block = 0; block < records.size(); ++block) {
    if (is_record(block, records[block])) blocks.push_back(block);
  }
  return blocks;
}

bool CacheEntry::differs(std::uint64_t offset, std::span<const std::byte> bytes) const {
  if (missing({offset, bytes.size()}).size > 0) return false;
  std::vector<std::byte> held(bytes.size());
  return local::pread_all(file_, offset, held) != 0 ||
         std::memcmp(held.data(), bytes.data(), held.size()) != 0;
}

bool CacheEntry::unlink() const {
  return !still_names(path_, file_.get()) || ::unlink(path_.c_str()) == 0;
}

bool CacheEntry::check(std::uint64_t offset, std::span<const std::byte> bytes) const {
  const auto wanted = records_of(offset, bytes);
  const auto stored = read_records(offset / block_size, wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] != stored[i]) forget({offset + i * block_size, 1});
  }
  return wanted == stored;
}

void CacheEntry::forget(Extent extent) const {
  const std::uint64_t first = extent.offset / block_size;
  const std::vector<std::uint64_t> none(blocks_in(std::min(extent.end(), size_)) - first);
  std::ignore = ::pwrite(records_file().get(), none.data(), none.size() * record_size,
                         static_cast<off_t>(record_offset(first)));
}

void CacheEntry::put(std::uint64_t offset, std::span<const std::byte> bytes) const {
  const auto records = records_of(offset, bytes);
  write(file_, offset, bytes.first(std::min(bytes.size(), records.size() * block_size)));
  write(records_file(), record_offset(offset / block_size), std::as_bytes(std::span(records)));
}

bool CacheEntry::read(std::uint64_t offset, std::span<std::byte> out) const {
  return local::pread_all(file_, offset, out) == 0 && check(offset, out);
}

bool CacheEntry::move_to(const fs::path& target) const {
  if (::fdatasync(file_.get()) != 0) throw system_failure(path_.string(), "sync", errno);
  // No download claims the byte after the object, so that claim selects the one user who renames.
  if (!try_claim({size_, 1}) || !still_names(path_, file_.get())) return false;
  local::move_file(path_, target);
  return true;
}

void CacheEntry::write(const Descriptor& file, std::uint64_t offset,
                       std::span<const std::byte> bytes) const {
  if (const int code = local::pwrite_all(file, offset, bytes); code != 0)
    throw system_failure(path_.string(), "write", code);
}

bool CacheEntry::try_claim(Extent extent) const { return lock_range(file_, F_WRLCK, extent); }
void CacheEntry::release(Extent extent) const { lock_range(file_, F_UNLCK, extent); }

}  // namespace headrace::storage::cache
