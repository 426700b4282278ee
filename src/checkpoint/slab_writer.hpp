// Placing the copies of tensors in a snapshot's memory, which is leased in slabs of one size.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/save_tensor.hpp"
#include "device/slab_pool.hpp"
#include "engine/report_builder.hpp"

namespace headrace::checkpoint {

/// Lays out the tensors of one device end to end in slabs of one pool. It holds the slabs until it
/// is destroyed.
class SlabWriter {
 public:
  SlabWriter(device::SlabPool& pool, device::Device& device) : pool_(pool), device_(device) {}

  /// Reserves room for a tensor, and returns the pieces of its copy. Unset if it does not all fit.
  std::optional<std::vector<device::Piece>> add(const SaveTensor& tensor,
                                                engine::ReportBuilder& report_builder);
  /// The copies to pass to Device::capture.
  const std::vector<device::Capture>& captures() const { return captures_; }

 private:
  bool extend_to(std::uint64_t end, engine::ReportBuilder& report_builder);

  device::SlabPool& pool_;
  device::Device& device_;
  std::vector<std::shared_ptr<const device::Slab>> slabs_;
  std::vector<device::Capture> captures_;  // one for each slab
  std::uint64_t end_ = 0;
  bool is_refused_ = false;
};

}  // namespace headrace::checkpoint
