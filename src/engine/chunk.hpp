// A *chunk* is the unit of work of a pipeline: the pieces of one file that move together, by one
// route, through one slot or one window. A *slot* is a staging buffer, and a *window* is a mapped
// range of the file.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "codec/frames.hpp"
#include "device/piece.hpp"
#include "headrace/report.hpp"

namespace headrace::engine {

struct Chunk {
  Route route = Route::cached;
  /// The ranges of the file that cover the pieces. They lie end to end in the slot, and are aligned
  /// unless the route is `cached`.
  std::vector<Extent> extents;
  std::vector<device::Piece> pieces;
  bool in_place = false;  ///< The store uses the pieces' own memory, with no slot.
  /// The read asks the page cache for the whole blocks of 2 MiB that it touches, as huge pages.
  bool wants_huge_pages = false;
  /// The route is `cached`, but the bytes are not cached yet, so a worker waits for the drive.
  bool is_cold = false;
  /// The code of the reason why the route is not `direct`. It lives as long as the transfer.
  std::string_view not_direct;
  /// Set for a packed file. The chunk then has one extent, which covers these frames, and its
  /// pieces refer to offsets in the unpacked file.
  std::optional<codec::FrameRun> frames;
  bool gpu_decodes = false;  ///< The device decodes the frames, and not the CPU.

  /// The bytes that the chunk delivers to its targets.
  std::uint64_t bytes() const;
  /// The bytes that the chunk occupies in a slot.
  std::uint64_t size() const;
  /// The file offset at which the bytes that must move end. An aligned extent may go further.
  std::uint64_t needed_end() const { return frames ? frames->stored().end() : pieces.back().end(); }
  /// The pieces with their offsets shifted to match the slot, where the extents lie end to end, and
  /// with needless layouts removed. Unset if `pieces` already are like that.
  std::optional<std::vector<device::Piece>> pieces_in_slot() const;
};

}  // namespace headrace::engine
