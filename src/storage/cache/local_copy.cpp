#include "storage/cache/local_copy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "storage/http/network.hpp"
#include "util/error.hpp"

namespace headrace::storage::cache {
namespace {

constexpr std::uint64_t cache_block_size = CacheEntry::block_size;
// A read of this size is still in the core's own cache when its checksums are computed.
constexpr std::uint64_t verify_step_size = 4 * cache_block_size;

std::atomic<std::uint64_t> local_copy_count = 0;

}  // namespace

LocalCopy::LocalCopy(CacheEntry entry, const StoreTraits& object, const BackendContext& context)
    : entry_(std::move(entry)),
      object_(object),
      network_(*context.network),
      file_(context.local->open(Location::local(entry_.path()), Opening::read)),
      id_(++local_copy_count) {}

void LocalCopy::read(std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const bool is_whole = offset % cache_block_size == 0 && out.size() >= cache_block_size;
    const std::uint64_t count =
        is_whole ? std::min(verify_step_size, align_down(out.size(), cache_block_size))
                 : std::min(out.size(), cache_block_size - offset % cache_block_size);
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
  verify({Direction::read, offset, out, out.size()}, failure);
}

// Each thread keeps its last block, since it often reads several small tensors of one block in
// turn.
void LocalCopy::read_within_block(std::uint64_t offset, std::span<std::byte> out) const {
  thread_local std::vector<std::byte> block(cache_block_size);
  thread_local std::pair<std::uint64_t, std::uint64_t> held;
  const std::uint64_t start = align_down(offset, cache_block_size);
  if (held != std::pair(id_, start)) {
    held = {};
    read_blocks(start, std::span(block).first(std::min(cache_block_size, object_.size - start)));
    held = {id_, start};
  }
  std::memcpy(out.data(), &block[offset - start], out.size());
}

void LocalCopy::start(const Access& access, Completion done) {
  Access whole = access;
  whole.needed = std::min(access.bytes.size(), object_.size - access.offset);
  // The drive's queue has one thread, which must not be the one that computes checksums.
  file_->start(whole, then_cache_step(network_, std::move(done),
                                      [whole, this](const std::exception_ptr& failure) {
                                        verify(whole, failure);
                                        return Route::staged;
                                      }));
}

void LocalCopy::bypass(const Access& access) {
  await([&](CancelToken, const DoneCallback& end) {
    start(access, [end](std::exception_ptr error, Route) { end(std::move(error)); });
  });
}

void LocalCopy::verify(const Access& access, const std::exception_ptr& failure) const {
  std::string cause = "does not match its checksums";
  try {
    if (failure) std::rethrow_exception(failure);
    if (entry_.check(access.offset, access.bytes.first(access.needed))) return;
  } catch (const RouteUnavailable&) {
    throw;
  } catch (const Error& error) {
    cause = fmt::format("cannot be read ({})", error.what());
    entry_.forget({access.offset, access.needed});
  }
  throw RouteUnavailable(
      {"cache_damaged",
       fmt::format("A part of the cache's copy of {} {}, so the server's is needed.", object_.name,
                   cause),
       "If the node has not crashed since the copy was made, check its drive."});
}

void run_cache_step(http::Network& network, const Completion& done,
                    std::function<std::optional<Route>()> step) {
  const auto task = [done, step = std::move(step)] {
    std::exception_ptr error;
    // Not assigned to an outer optional, whose first value GCC 12 loses if the step throws.
    try {
      if (const auto route = step()) done(nullptr, *route);
      return;
    } catch (...) {
      error = std::current_exception();
    }
    done(std::move(error), Route::remote);
  };
  try {
    network.pool().submit(task);
  } catch (const Error&) {
    done(std::current_exception(), Route::remote);
  }
}

// The failure is moved from thread to thread, so that two threads never share the exception.
Completion then_cache_step(http::Network& network, Completion done,
                           std::function<Route(std::exception_ptr)> step) {
  return [&network, done = std::move(done), step = std::move(step)](std::exception_ptr failure,
                                                                    Route) {
    run_cache_step(network, done,
                   [step, held = std::make_shared<std::exception_ptr>(std::move(failure))] {
                     return step(std::exchange(*held, nullptr));
                   });
  };
}

}  // namespace headrace::storage::cache
