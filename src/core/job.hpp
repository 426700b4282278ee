// A chunk on its way, and the two steps that move it. Pipeline decides which thread takes them.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "ledger.hpp"
#include "slot_pool.hpp"
#include "store.hpp"

namespace headrace {

class DecodeQueue;

enum class Step : std::uint8_t { storage, device };

/// What a Meter notes of a job.
struct Timing {
  unsigned depth = 0;  ///< Of its queue, with it, as it started.
  Span storage;
  Span device;
  std::vector<Span> phases;  ///< Of the device step, where the device has timed them.
  Span* open = nullptr;
  std::uint64_t nvtx_range = 0;
};

/// What a job counts for.
struct Moved {
  Route route = Route::cached;
  std::uint64_t bytes = 0;
  std::uint64_t storage_bytes = 0;
};

/// Its transfer keeps the ledger and the store alive until it is closed. A read takes the storage
/// step and then the device step; a write takes them the other way round.
struct Job {
  Chunk chunk;
  Ledger* ledger = nullptr;
  Store* store = nullptr;

  Lease lease;
  Mapping window;
  std::unique_ptr<Pin> window_pin;
  std::vector<Segment> segments;
  std::unique_ptr<Fence> fence;
  std::unique_ptr<Fence> decoded;  ///< Follows that one, where the device decodes.

  bool gives_way = false;          ///< A window that is to be copied through slots instead.
  DecodeQueue* decoder = nullptr;  ///< Of its frames, unless the CPU decodes or sums them.
  bool is_released = false;        ///< By the Backlog.
  unsigned steps_begun = 0;
  std::size_t open_accesses = 0;
  std::optional<Route> route_taken;  ///< Where the store has said.
  std::exception_ptr error;          ///< Of an access.
  Timing timing;

  Direction direction() const { return ledger->terms().direction; }
  bool needs_slot() const { return chunk.route != Route::mapped && !chunk.in_place; }
  /// Whether its storage step waits for a drive or a server.
  bool is_uncached() const { return chunk.route != Route::cached && chunk.route != Route::mapped; }

  /// Gives a slot on the device its memory, the first time that it is used.
  void prepare_slot(Device& device, std::uint64_t size) const;
  /// The storage step of the routes `cached` and `mapped`.
  void use_page_cache(Device& device);
  /// What the storage step of the other routes consists of.
  std::vector<Access> accesses() const;
  /// Starts one of those; or throws, and does not call `done`.
  void start(Device& device, const Access& access, Completion done) const;
  /// Notes the end of one of those, and says whether it was the last.
  bool end_access(std::exception_ptr failure, std::optional<Route> route);
  /// Reports DMA that turned out not to be, or throws if it was required.
  void check_route();
  /// Starts the device step. It has ended unless it leaves a fence.
  void copy(Device& device, Hurry hurry);
  /// After both steps: hands on the sums, which may throw, and counts the bytes.
  Moved account() const;
};

}  // namespace headrace
