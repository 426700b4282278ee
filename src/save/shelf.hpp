#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "outgoing.hpp"
#include "slab_pool.hpp"
#include "tally.hpp"

namespace headrace {

/// Lays tensors of one device end to end in the slabs of one pool, which it holds while it lives.
class Shelf {
 public:
  Shelf(SlabPool& pool, Device& device) : pool_(pool), device_(device) {}

  /// The pieces of the tensor's copy. Unset if there is no room for all of it.
  std::optional<std::vector<Piece>> add(const Outgoing& tensor, Tally& tally);
  /// What makes the copies.
  const std::vector<Capture>& captures() const { return captures_; }

 private:
  bool extend_to(std::uint64_t end, Tally& tally);

  SlabPool& pool_;
  Device& device_;
  std::vector<std::shared_ptr<const Slab>> slabs_;
  std::vector<Capture> captures_;  // one for each slab
  std::uint64_t end_ = 0;
  bool is_refused_ = false;
};

}  // namespace headrace
