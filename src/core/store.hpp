#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "handles.hpp"
#include "headrace/error.hpp"
#include "headrace/report.hpp"
#include "piece.hpp"

namespace headrace {

/// A store or device cannot serve a route after all. The engine may take another.
class Refusal : public Error {
 public:
  explicit Refusal(Reason reason)
      : Error(ErrorKind::route, reason.message), reason_(std::move(reason)) {}
  const Reason& reason() const { return reason_; }

 private:
  Reason reason_;
};

struct StoreTraits {
  std::string name;
  std::uint64_t size = 0;
  std::uint64_t drive = 0;         ///< Stores that share it share a queue.
  std::uint64_t alignment = 4096;  ///< Of the offset, length and memory of a start_read.
  bool in_memory = false;          ///< There is no drive behind its cache.
};

/// One opened object. Any thread may call it. A read delivers all that was asked, or fails.
class Store {
 public:
  using Completion = std::function<void(std::exception_ptr)>;

  virtual ~Store() = default;
  virtual const StoreTraits& traits() const = 0;

  /// An estimate of whether the extent is in the page cache.
  virtual bool is_cached(Extent extent) = 0;
  /// Reads through the page cache.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) = 0;

  /// Why start_read cannot work, as far as that is known yet.
  virtual std::optional<Reason> uncached_refusal() = 0;
  /// Reads past the page cache, and calls `done` once, from any thread; or throws and does not.
  /// The range may pass the object's end by less than the alignment. May end in a Refusal.
  virtual void start_read(std::uint64_t offset, std::span<std::byte> out, Completion done) = 0;

  /// Maps a page-aligned extent, or throws a Refusal. Touching it can raise SIGBUS.
  virtual Mapping map(Extent extent) = 0;

  /// Throws if the object has changed since it was opened.
  virtual void check_unchanged() = 0;
  /// What the node has refused this store so far, and what it does instead.
  virtual std::vector<Reason> fallbacks() = 0;
};

}  // namespace headrace
