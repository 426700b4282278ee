#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "headrace/report.hpp"
#include "piece.hpp"

namespace headrace {

/// What one slot or window carries.
struct Chunk {
  Route route = Route::cached;
  /// They cover the pieces, and lie end to end in the slot. Aligned, unless the route is `cached`.
  std::vector<Extent> extents;
  std::vector<Piece> pieces;
  bool in_place = false;  ///< The store uses the pieces' own memory, with no slot.
  /// The code of the reason, unless the route is `direct`. It lasts as long as the transfer.
  std::string_view not_direct;

  /// The bytes that it delivers.
  std::uint64_t bytes() const;
  /// The bytes that it takes in a slot.
  std::uint64_t size() const;
  /// The pieces as if the extents lay end to end in the file too, each in its simplest form.
  std::vector<Piece> packed_pieces() const;
};

}  // namespace headrace
