#include "outgoing.hpp"

#include <algorithm>
#include <set>

#include "new_header.hpp"
#include "one_stream.hpp"
#include "strides.hpp"

namespace headrace {
namespace {

std::vector<Piece> pieces_of(const Tensor& tensor) {
  const DType unit = addressable_dtype(tensor.dtype);
  const Shape shape = addressable_shape(tensor.shape, tensor.dtype);
  const auto stored = dense_strides(shape, width_of(unit));
  const auto& held = tensor.strides.empty() ? stored : tensor.strides;
  std::vector<Axis> axes(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    axes[d] = {shape[d], static_cast<std::uint64_t>(stored[d]), held[d]};
  }
  std::vector<Piece> pieces;
  append_box(pieces, {0, tensor.memory.data + tensor.offset, {unit, unit, nullptr}}, axes);
  return pieces;
}

}  // namespace

std::vector<Outgoing> outgoing_of(const std::map<std::string, Tensor>& tensors, Stream stream) {
  std::vector<Outgoing> all;
  all.reserve(tensors.size());
  std::map<int, bool> devices;
  for (const auto& [name, tensor] : tensors) {
    Outgoing& outgoing = all.emplace_back(Outgoing{
        {name, tensor.dtype, tensor.shape}, tensor.memory.device, {}, tensor.memory.owner});
    check_storable(outgoing.info);
    check_tensor(Direction::write, name, tensor);
    if (outgoing.info.bytes() == 0) continue;
    outgoing.pieces = pieces_of(tensor);
    devices[outgoing.device.ordinal()] = true;
  }
  check_one_stream(devices, stream, "tensors");
  return all;
}

bool has_pinned(const std::vector<Outgoing>& tensors, Device& gpu) {
  return std::ranges::any_of(tensors, [&](const Outgoing& tensor) {
    return tensor.device.is_host() && !tensor.pieces.empty() &&
           gpu.is_pinned(tensor.pieces[0].target);
  });
}

std::uint64_t bytes_of(const std::vector<Outgoing>& tensors) {
  std::uint64_t total = 0;
  for (const Outgoing& tensor : tensors) total += tensor.info.bytes();
  return total;
}

std::string devices_of(const std::vector<Outgoing>& tensors) {
  std::set<int> seen;
  std::string names;
  for (const Outgoing& tensor : tensors) {
    if (!seen.insert(tensor.device.ordinal()).second) continue;
    if (!names.empty()) names += ',';
    names += to_string(tensor.device);
  }
  return names;
}

}  // namespace headrace
