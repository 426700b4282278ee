// Turning selected elements into Pieces, which are what the engine reads.
#pragma once

#include <unordered_map>
#include <vector>

#include "engine/transfer.hpp"
#include "model/selection.hpp"

namespace headrace::model {

/// Whether any element of the subtensor is stored in that place. It opens no file.
bool overlaps(const Subtensor& subtensor, const ModelReader::Place& place);

/// Appends the pieces that move the subtensor's elements from one place to the target. `stored`
/// describes the whole tensor. The pieces of a dense stored tensor are in file order. Those of a
/// strided one may be in any order, and may overlap in the file.
void append_pieces(std::vector<device::Piece>& pieces, const TensorInfo& stored,
                   const Subtensor& subtensor, const ModelReader::Place& place,
                   const Tensor& target);

/// Splits pieces, which are sorted by where they begin, into the fewest lists without an overlap.
std::vector<std::vector<device::Piece>> split_overlapping(std::vector<device::Piece> pieces);

/// Collects the pieces of a read that spans several files.
class PiecesByShard {
 public:
  /// The list for one shard. Pieces may be in any order. They may overlap in the file, unless the
  /// shard has checksums.
  std::vector<device::Piece>& of(const Shard& shard);
  const std::vector<const Shard*>& shards() const { return shards_; }

  /// Adds all the pieces to a transfer, which must have admitted their stores.
  void start(engine::Transfer& transfer);

 private:
  std::vector<const Shard*> shards_;
  std::unordered_map<const Shard*, std::vector<device::Piece>> pieces_;
};

}  // namespace headrace::model
