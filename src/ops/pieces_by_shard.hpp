#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "shard.hpp"
#include "transfer.hpp"

namespace headrace {

/// Gathers the pieces of a read that spans several files.
class PiecesByShard {
 public:
  std::vector<Piece>& of(const Shard& shard) {
    const auto [found, is_new] = pieces_.try_emplace(&shard);
    if (is_new) shards_.push_back(&shard);
    return found->second;
  }
  const std::vector<const Shard*>& shards() const { return shards_; }

  /// Adds them to a transfer that has admitted their stores.
  void start(Transfer& transfer) {
    for (const Shard* shard : shards_) {
      std::vector<Piece>& pieces = pieces_[shard];
      // Ranks need not have stored their tensors in one order.
      if (!std::ranges::is_sorted(pieces, {}, &Piece::begin)) {
        std::ranges::sort(pieces, {}, &Piece::begin);
      }
      transfer.add(*shard->store, pieces);
    }
  }

 private:
  std::vector<const Shard*> shards_;
  std::unordered_map<const Shard*, std::vector<Piece>> pieces_;
};

}  // namespace headrace
