#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "storage/backend.hpp"
#include "storage/cache/local_copy.hpp"

namespace headrace::storage::cache {

/// Wraps a remote store so that it reads from a CacheEntry what that has, and adds the rest as it
/// is downloaded. A subclass says where the entry is: in the node's cache, or in the hub's.
///
/// No failure of the cache fails a read. If several processes want a range at one time, one
/// downloads it and the others wait.
// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class CachedStore : public Store, public RemoteStore {
 public:
  const StoreTraits& traits() const final { return traits_; }
  /// Bypasses the cache.
  void read(std::uint64_t offset, std::span<std::byte> out) override { object_->read(offset, out); }
  void start(const Access& access, Completion done) override;
  std::vector<Reason> fallbacks() final;
  LocalCopy* local() final;

  RemoteStore* remote() final { return this; }
  std::uint64_t server() const final { return object_->remote()->server(); }
  unsigned depth() const final { return object_->remote()->depth(); }
  bool is_local(Extent extent) override;
  SecondRead* version_record() final { return object_->second_read(); }
  void join(const std::shared_ptr<SecondRead>& shared) final { object_->remote()->join(shared); }
  void check_prefix() override { object_->remote()->check_prefix(); }

 protected:
  /// `drive` is the device that the entry is on.
  CachedStore(std::unique_ptr<Store> object, std::uint64_t drive, BackendContext context);

  Store& object() const { return *object_; }

 private:
  struct Miss;

  /// Opens the entry if there is one. It is called once, when the entry is first needed.
  virtual std::optional<CacheEntry> find_entry() = 0;
  /// Opens or makes the entry, to fill it. It is called once, at the first miss.
  virtual CacheEntry make_entry() = 0;
  /// Called on any thread after blocks were stored, and before their access ends.
  virtual void on_stored(const CacheEntry& /*entry*/, CancelToken /*cancel*/) {}
  /// Called when `make_entry`, `on_stored` or a write has thrown, which ends the filling. Returns
  /// the fallback to report.
  virtual Reason on_failure(const Error& error) = 0;

  http::Network& network() const { return *context_.network; }
  void queue(const std::shared_ptr<Miss>& miss);
  std::optional<Route> serve(const std::shared_ptr<Miss>& miss);
  bool wait_for_other(const std::shared_ptr<Miss>& miss);
  bool read_all_but(Extent missing, const Miss& miss);
  std::nullopt_t download(const std::shared_ptr<Miss>& miss, Extent missing, Extent claim);
  /// Stores the bytes, unless the entry has them all and `overwrites` is false.
  void keep(std::uint64_t offset, std::span<const std::byte> bytes, bool overwrites,
            CancelToken cancel);
  void admit(CancelToken cancel);
  void stop_filling(const Error& error);
  void add_fallback(const Reason& reason);
  void adopt(CacheEntry entry);

  const BackendContext context_;
  const std::unique_ptr<Store> object_;
  StoreTraits traits_;
  std::once_flag searched_;
  std::once_flag admitted_;
  std::optional<LocalCopy> owned_copy_;
  std::atomic<LocalCopy*> copy_ = nullptr;
  std::atomic<bool> is_filling_ = false;
  std::atomic<bool> waits_for_others_ = true;
  std::mutex mutex_;  // guards reasons_
  std::vector<Reason> reasons_;
};

}  // namespace headrace::storage::cache
