#include "checkpoint/save_tensor.hpp"

#include <algorithm>
#include <set>

#include "engine/strides.hpp"
#include "format/safetensors/new_header.hpp"

namespace headrace::checkpoint {
namespace {

std::vector<device::Piece> pieces_to_save(const Tensor& tensor) {
  const DType unit = engine::addressable_dtype(tensor.dtype);
  const Shape shape = engine::addressable_shape(tensor.shape, tensor.dtype);
  const auto in_file = engine::dense_strides(shape, device::width_of(unit));
  const auto& in_memory = tensor.strides.empty() ? in_file : tensor.strides;
  std::vector<device::Axis> axes(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    axes[d] = {shape[d], static_cast<std::uint64_t>(in_file[d]), in_memory[d]};
  }
  std::vector<device::Piece> pieces;
  device::append_box(pieces, {0, tensor.memory.data + tensor.offset, {unit, unit, nullptr}}, axes);
  return pieces;
}

}  // namespace

std::vector<SaveTensor> save_tensors_of(const std::map<std::string, Tensor>& tensors,
                                        Stream stream) {
  std::vector<SaveTensor> all;
  all.reserve(tensors.size());
  std::map<int, bool> devices;
  for (const auto& [name, tensor] : tensors) {
    SaveTensor& described = all.emplace_back(SaveTensor{
        {name, tensor.dtype, tensor.shape}, tensor.memory.device, {}, tensor.memory.owner});
    format::safetensors::check_storable(described.info);
    engine::check_tensor(Direction::write, name, tensor);
    if (described.info.bytes() == 0) continue;
    described.pieces = pieces_to_save(tensor);
    devices[described.device.ordinal()] = true;
  }
  engine::check_one_stream(devices, stream, "tensors");
  return all;
}

bool has_pinned(const std::vector<SaveTensor>& tensors, device::Device& gpu) {
  return std::ranges::any_of(tensors, [&](const SaveTensor& tensor) {
    return tensor.device.is_host() && !tensor.pieces.empty() &&
           gpu.is_pinned(tensor.pieces[0].target);
  });
}

std::uint64_t bytes_of(const std::vector<SaveTensor>& tensors) {
  std::uint64_t total = 0;
  for (const SaveTensor& tensor : tensors) total += tensor.info.bytes();
  return total;
}

std::string devices_of(const std::vector<SaveTensor>& tensors) {
  std::set<int> seen;
  std::string names;
  for (const SaveTensor& tensor : tensors) {
    if (!seen.insert(tensor.device.ordinal()).second) continue;
    if (!names.empty()) names += ',';
    names += to_string(tensor.device);
  }
  return names;
}

}  // namespace headrace::checkpoint
