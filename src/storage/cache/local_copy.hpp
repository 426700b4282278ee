// LocalCopy: the Store::local of an object in a CacheEntry.
#pragma once

#include <functional>
#include <memory>

#include "storage/backend.hpp"
#include "storage/cache/cache_entry.hpp"

namespace headrace::storage::cache {

/// Reads a cache entry as a file, and verifies the checksum of every block. Every failure is a
/// RouteUnavailable, after which the entry no longer has the bytes in question.
// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class LocalCopy final : public Store, public PageCache {
 public:
  /// `object` and the context's network must outlive the copy.
  LocalCopy(CacheEntry entry, const StoreTraits& object, const BackendContext& context);

  const CacheEntry& entry() const { return entry_; }

  const StoreTraits& traits() const override { return object_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override;
  void start(const Access& access, Completion done) override;
  std::vector<Reason> fallbacks() override { return file_->fallbacks(); }

  PageCache* page_cache() override { return this; }
  bool is_cached(Extent extent) override { return file_->page_cache()->is_cached(extent); }
  void fill(Extent extent) override { file_->page_cache()->fill(extent); }
  std::optional<Reason> bypass_refusal() override { return file_->uncached_refusal(); }
  void bypass(const Access& access) override;

 private:
  void read_blocks(std::uint64_t offset, std::span<std::byte> out) const;
  void read_within_block(std::uint64_t offset, std::span<std::byte> out) const;
  /// Checks a read of whole blocks that ended with this failure, or with none.
  void verify(const Access& access, const std::exception_ptr& failure) const;

  const CacheEntry entry_;
  const StoreTraits& object_;
  http::Network& network_;
  const std::unique_ptr<Store> file_;
  const std::uint64_t id_;  // unique in the process
};

/// Runs one step of an access on the network's pool. A step that returns a route or throws has
/// ended the access, and `done` is called. One that returns nothing has arranged for a later step.
void run_cache_step(http::Network& network, const Completion& done,
                    std::function<std::optional<Route>()> step);

/// A Completion that runs the last step of an access on the network's pool, with the failure if
/// there was one, and then calls `done`.
Completion then_cache_step(http::Network& network, Completion done,
                           std::function<Route(std::exception_ptr)> step);

}  // namespace headrace::storage::cache
