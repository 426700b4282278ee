#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "frames.hpp"
#include "headrace/report.hpp"
#include "piece.hpp"

namespace headrace {

/// Neighbouring frames of a packed file, from `first` to `last` inclusive.
struct FrameRun {
  const Frames* frames = nullptr;
  std::size_t first = 0;
  std::size_t last = 0;

  Extent plain() const { return frames->plain(first, last); }
  Extent stored() const { return frames->stored(first, last); }
};

/// What one slot or window carries.
struct Chunk {
  Route route = Route::cached;
  /// They cover the pieces, and lie end to end in the slot. Aligned, unless the route is `cached`.
  std::vector<Extent> extents;
  std::vector<Piece> pieces;
  bool in_place = false;  ///< The store uses the pieces' own memory, with no slot.
  /// The code of the reason, unless the route is `direct`. It lasts as long as the transfer.
  std::string_view not_direct;
  /// Of a packed file. Its one extent then covers these, and its pieces lie in what they decode to.
  std::optional<FrameRun> frames;

  /// The bytes that it delivers.
  std::uint64_t bytes() const;
  /// The bytes that it takes in a slot.
  std::uint64_t size() const;
  /// Where the bytes that it must move end in the store.
  std::uint64_t needed_end() const { return frames ? frames->stored().end() : pieces.back().end(); }
  /// The pieces as if the extents lay end to end in the file too, each in its simplest form.
  /// Unset where they are so already.
  std::optional<std::vector<Piece>> pieces_in_slot() const;
};

}  // namespace headrace
