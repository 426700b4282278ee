#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device.hpp"
#include "direction.hpp"
#include "handles.hpp"
#include "piece.hpp"
#include "refusal.hpp"
#include "waiting.hpp"

namespace headrace {

enum class Opening : std::uint8_t {
  snapshot,  ///< For reading an object that must not change.
  read,
  update,  ///< For reading and writing one that exists.
  create,  ///< The same, for a new or emptied one.
  draft,   ///< The same, and a forked child does not keep it open.
};

struct StoreTraits {
  std::string name;
  std::uint64_t size = 0;          ///< When it was opened.
  std::uint64_t drive = 0;         ///< Stores that share it share a queue.
  std::uint64_t alignment = 4096;  ///< Of the offset and length of an Access.
  bool in_memory = false;          ///< There is no drive behind its cache.
  std::string version;             ///< Differs once the object has changed, where that can be told.
};

/// An aligned read or write that goes past the page cache, to a drive or to a server.
struct Access {
  Direction direction = Direction::read;
  std::uint64_t offset = 0;
  std::span<std::byte> bytes;
  /// How many of the bytes must move. A read may pass the object's end with the others.
  std::uint64_t needed = 0;
};

/// Is called once, from any thread, with the failure or else with the way that the bytes went.
/// The failure may be a Refusal.
using Completion = std::function<void(std::exception_ptr, Route)>;

/// An object's path to GPU memory by DMA. Any thread may call it.
class DirectStore {
 public:
  virtual ~DirectStore() = default;

  /// Why it is not worth trying, as far as that is known at no cost.
  virtual SharedReason known_refusal(Direction direction) = 0;
  /// The same, after a trial with scratch memory. Unless `required`, a trial of another object on
  /// the same mount counts.
  virtual std::optional<Reason> prove(Device& device, Direction direction, bool required) = 0;

  /// Starts an access whose bytes are on the device; or throws, and does not call `done`.
  virtual void start(Device& device, const Access& access, Completion done) = 0;
  /// Makes device memory a target for DMA, for every store. Null where that is refused.
  virtual std::unique_ptr<Pin> register_memory(Device& device, std::span<std::byte> memory) = 0;
  virtual bool is_registered(std::span<const std::byte> memory) = 0;
};

/// An object's path over the network. Any thread may call it.
class RemoteStore {
 public:
  /// What a transfer asks of its accesses.
  struct Demand {
    IsAbandoned is_abandoned;  ///< If so, they end soon, with a failure.
    bool insists = false;      ///< On the server's bytes, whatever the node holds.
  };

  virtual ~RemoteStore() = default;

  /// Stores that share it share a queue. No drive has this number.
  virtual std::uint64_t server() const = 0;
  /// The chunks that are worth having in flight on that server now. It never waits.
  virtual unsigned depth() const = 0;
  /// Whether the node holds the extent, so that the store's other calls can read it. They throw a
  /// Refusal if that turns out wrong.
  virtual bool is_local(Extent extent) = 0;

  /// Starts an access to host memory; or throws, and does not call `done`.
  virtual void start(const Access& access, const Demand& demand, Completion done) = 0;
  /// Reads a header, and waits for it.
  virtual void fetch(std::uint64_t offset, std::span<std::byte> out) = 0;
};

/// One opened object. Any thread may call it. A call moves all that was asked, or fails.
class Store {
 public:
  virtual ~Store() = default;
  virtual const StoreTraits& traits() const = 0;
  virtual std::uint64_t current_size() = 0;

  /// An estimate of whether the extent is in the page cache.
  virtual bool is_cached(Extent extent) = 0;
  /// Advises that the extent will be read now, and that all of the object is welcome in the cache.
  virtual void fill_cache(Extent /*extent*/) {}
  /// These two go through the page cache.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) = 0;
  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes) = 0;

  /// Why an Access cannot work, as far as that is known yet.
  virtual std::optional<Reason> uncached_refusal() = 0;
  /// Starts an access to aligned host memory; or throws, and does not call `done`.
  virtual void start(const Access& access, Completion done) = 0;
  /// The same, on this thread and to its end.
  virtual void perform(const Access& access) = 0;

  virtual DirectStore& direct() = 0;
  /// Null for a file.
  virtual RemoteStore* remote() { return nullptr; }

  /// Maps a page-aligned extent, or throws a Refusal. Touching it can raise SIGBUS.
  virtual Mapping map(Extent extent) = 0;

  /// Gives an extent its blocks, where that lets writes to it run side by side.
  virtual void reserve(Extent extent) = 0;
  /// Gives back what was reserved from there on. No write is in flight, and none will pass it.
  virtual void shorten(std::uint64_t size) = 0;
  /// Makes all that was written durable.
  virtual void sync() = 0;

  /// Throws if a snapshot has changed since it was opened.
  virtual void check_unchanged() = 0;
  /// What the node has refused this store so far, and what it does instead.
  virtual std::vector<Reason> fallbacks() = 0;
};

}  // namespace headrace
