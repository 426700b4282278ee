// A ChunkTask is a chunk in progress, with the resources that it holds. It takes two steps: the
// *storage step* moves bytes between the file and a slot, and the *device step* between the slot
// and the targets. A read takes them in that order, and a write in reverse. Pipeline decides which
// thread takes each step.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "engine/slot_pool.hpp"
#include "engine/transfer_state.hpp"
#include "storage/store.hpp"

namespace headrace::engine {

enum class Step : std::uint8_t { storage, device };

/// The times that a ChunkTimer records for one task.
struct Timing {
  unsigned depth = 0;  ///< The tasks running in its queue when it started, itself included.
  Span storage;
  Span device;
  std::vector<Span> phases;  ///< The device step's phases, if the device times them.
  Span* open = nullptr;
  std::uint64_t nvtx_range = 0;
};

/// What a finished task adds to the report and the counters.
struct ChunkCounts {
  Route route = Route::cached;
  std::uint64_t bytes = 0;
  std::uint64_t storage_bytes = 0;
};

/// One thread at a time owns a task. The transfer keeps `state` and `store` alive until the chunk
/// has been closed.
struct ChunkTask {
  Chunk chunk;
  TransferState* state = nullptr;
  storage::Store* store = nullptr;

  Lease lease;
  Mapping window;
  std::unique_ptr<device::Pin> window_pin;
  std::vector<device::Segment> segments;
  std::vector<device::CodedFrame> frames;  ///< Those that the GPU decodes.
  std::unique_ptr<device::Fence> fence;

  bool gives_way = false;  ///< A mapped chunk that is to go through slots instead.
  unsigned steps_begun = 0;
  std::size_t open_accesses = 0;
  std::optional<Route> route_taken;  ///< The route that the store reported, if any.
  std::exception_ptr error;          ///< The first failure of an access.
  Timing timing;

  Direction direction() const { return state->config().direction; }
  bool needs_slot() const { return chunk.route != Route::mapped && !chunk.in_place; }
  /// Whether the storage step waits for a drive or a server.
  bool is_uncached() const { return chunk.route != Route::cached && chunk.route != Route::mapped; }

  /// Allocates the GPU memory of a slot of the direct route, on the slot's first use.
  void prepare_slot(device::Device& device, std::uint64_t size) const;
  /// Takes the storage step of the routes `cached` and `mapped`, on this thread.
  void use_page_cache(device::Device& device);
  /// The accesses that make up the storage step of the other routes.
  std::vector<storage::Access> accesses() const;
  /// Starts one access. If this throws, `done` is not called.
  void start(device::Device& device, const storage::Access& access, storage::Completion done) const;
  /// Records the end of one access. Returns whether it was the last.
  bool end_access(std::exception_ptr failure, std::optional<Route> route);
  /// If cuFile did not confirm DMA, adds the reason to the report, or throws if the route was
  /// required.
  void check_route();
  /// Starts the device step. The step has ended unless this sets `fence`.
  void copy(device::Device& device, device::CopyMode mode);
  /// After both steps: checks the frames and the checksums, which may throw, and adds the bytes
  /// to the report.
  ChunkCounts account() const;
};

}  // namespace headrace::engine
