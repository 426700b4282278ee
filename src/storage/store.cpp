// The defaults of Store and its capabilities.
#include "storage/store.hpp"

#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::storage {
namespace {

Reason not_on_node(const Store& store) {
  return {"not_on_node", store.traits().name + " is not on this node's storage.", ""};
}

}  // namespace

Error hidden_write_error(const std::string& name) {
  return {ErrorKind::storage,
          name +
              ": was changed since it was opened, by a write that kept its date, or only by a "
              "chmod, a backup or the like; open it again, and set the option trust_file_dates if "
              "every write here changes the date",
          ErrorCause::changed};
}

Mapping PageCache::map(Extent /*extent*/) {
  throw RouteUnavailable({"mapping_refused", "Only a local file can be mapped.", ""});
}

void Store::read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) {
  fail(ErrorKind::argument, "{}: is not open for reading", traits().name);
}

void Store::write(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/) {
  fail(ErrorKind::argument, "{}: is not open for writing", traits().name);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the overrides keep `done`
void Store::start(const Access& access, Completion done) {
  const auto bytes = access.bytes.first(access.needed);
  access.direction == Direction::read ? read(access.offset, bytes) : write(access.offset, bytes);
  done(nullptr, remote() != nullptr ? Route::remote : Route::cached);
}

SharedReason Store::dma_refusal(Direction /*direction*/) {
  return made_once([] {
    return share(Reason{
        "url", "The bytes of a URL pass through host memory, from the network or the node's cache.",
        ""});
  });
}

Store& Store::require_local() {
  Store* const copy = local();
  if (copy == nullptr) throw RouteUnavailable(not_on_node(*this));
  return *copy;
}

std::optional<Reason> Store::uncached_refusal() {
  Store* const copy = local();
  if (copy == nullptr) return not_on_node(*this);
  if (PageCache* const cache = copy->page_cache()) return cache->bypass_refusal();
  return Reason{"in_memory", traits().name + " is in memory, where there is no drive.", ""};
}

void Store::share_version(const std::shared_ptr<SecondRead>& shared) {
  if (shared && remote() != nullptr) remote()->join(shared);
}

}  // namespace headrace::storage
