// Writing a packed file. Nothing here commits it.
#pragma once

#include <deque>
#include <functional>

#include "framing.hpp"
#include "transfer.hpp"
#include "writer.hpp"

namespace headrace {

/// What brings some frames of the original into host memory.
struct Intake {
  std::unique_ptr<Store> store;  ///< For a transfer that needs one of its own.
  std::deque<Transfer> transfers;
};

/// A safetensors file, which need not exist anywhere.
struct Original {
  Framing framing;
  /// Starts filling host memory with its part of the tensors. The parts come in order, and each
  /// element lies in one.
  std::function<void(const Landing&, Intake&)> start_part;
  /// All that comes before the tensors. It is asked for once they have been read.
  std::function<std::string()> header;
  bool is_remote = false;
};

/// Reading, coding on the engine's number of threads and writing overlap, in buffers that stay
/// within its pinned budget. The store is new, and is left to be synced. The tally counts the
/// original's bytes as `bytes`, and the frames' as `storage_bytes`. Gives the file's size.
std::uint64_t write_packed(const Original& original, Codec codec, Store& store,
                           const WriteContext& context);

}  // namespace headrace
