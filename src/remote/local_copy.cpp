#include "local_copy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "fail.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t block_size = CacheEntry::block_size;
// So much is still in the core's own cache when it is summed.
constexpr std::uint64_t step_size = 4 * block_size;

std::atomic<std::uint64_t> copies = 0;

}  // namespace

LocalCopy::LocalCopy(CacheEntry entry, const StoreTraits& object, const OpenFile& open_file)
    : entry_(std::move(entry)),
      object_(object),
      file_(open_file(entry_.path(), Opening::read)),
      serial_(++copies) {}

void LocalCopy::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const bool is_whole = offset % block_size == 0 && out.size() >= block_size;
    const std::uint64_t count = is_whole ? std::min(step_size, align_down(out.size(), block_size))
                                         : std::min(out.size(), block_size - offset % block_size);
    is_whole ? read_blocks(offset, out.first(count)) : read_within_block(offset, out.first(count));
    offset += count;
    out = out.subspan(count);
  }
}

void LocalCopy::read_blocks(std::uint64_t offset, std::span<std::byte> out) const {
  std::exception_ptr failure;
  try {
    file_->read(offset, out);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  check({Direction::read, offset, out, out.size()}, failure);
}

// Neighbours share a block, and one thread reads them in turn. So it keeps the last.
void LocalCopy::read_within_block(std::uint64_t offset, std::span<std::byte> out) const {
  thread_local std::vector<std::byte> block(block_size);
  thread_local std::pair<std::uint64_t, std::uint64_t> held;
  const std::uint64_t start = align_down(offset, block_size);
  if (held != std::pair(serial_, start)) {
    held = {};
    read_blocks(start, std::span(block).first(std::min(block_size, object_.size - start)));
    held = {serial_, start};
  }
  std::memcpy(out.data(), &block[offset - start], out.size());
}

Access LocalCopy::whole(Access access) const {
  access.needed = std::min(access.bytes.size(), object_.size - access.offset);
  return access;
}

void LocalCopy::check(const Access& access, const std::exception_ptr& failure) const {
  std::string cause = "does not match its checksums";
  try {
    if (failure) std::rethrow_exception(failure);
    if (entry_.check(access.offset, access.bytes.first(access.needed))) return;
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    cause = fmt::format("cannot be read ({})", error.what());
    entry_.forget({access.offset, access.needed});
  }
  throw Refusal({"cache_damaged",
                 fmt::format("A part of the cache's copy of {} {}, so the server's is needed.",
                             object_.name, cause),
                 "If the node has not crashed since the copy was made, check its drive."});
}

}  // namespace headrace
