#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device.hpp"
#include "headrace/load.hpp"

namespace headrace {

/// A tensor on its way to a file.
struct Outgoing {
  TensorInfo info;
  DeviceId device;
  std::vector<Piece> pieces;  ///< As if it began the file. None if it is empty.
  std::shared_ptr<void> owner;
  bool is_source = true;  ///< The caller's own memory, and not a snapshot's.
};

/// In name order. Throws for a tensor that cannot be saved.
std::vector<Outgoing> outgoing_of(const std::map<std::string, Tensor>& tensors, Stream stream);

/// Whether any is host memory that this GPU could be writing.
bool has_pinned(const std::vector<Outgoing>& tensors, Device& gpu);
std::uint64_t bytes_of(const std::vector<Outgoing>& tensors);
/// As a report names them.
std::string devices_of(const std::vector<Outgoing>& tensors);

}  // namespace headrace
