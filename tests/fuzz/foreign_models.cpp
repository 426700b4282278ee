// GGUF and PyTorch's files. No Python runs here: the JSON within a pickle's bytes stands for the
// unpickler's answer, so mutations reach the code that reads answers too.
#include "format/torch/dcp.hpp"
#include "format/torch/unpickler.hpp"
#include "fuzz.hpp"
#include "headrace/reader.hpp"

namespace headrace::fuzz {
namespace {

std::string answer_within(std::string_view request) {
  request.remove_prefix(std::min(request.find("{\""), request.size()));
  return std::string(request.substr(0, request.rfind('}') + 1));
}

}  // namespace

void model_file(std::string_view input) {
  if (format::looks_like_json(input.substr(0, format::sniff_size))) return index(input);
  if (format::torch::looks_like_dcp_metadata(input)) return dcp(input);
  format::torch::set_unpickler(answer_within);
  // A stride of 0 lets a small file hold a tensor of any size.
  constexpr std::uint64_t max_bytes = 1 << 16;
  const MemoryFile file(input);
  Reader reader(file.path(), {.device = DeviceId()});
  for (const TensorInfo& tensor : reader.tensors()) {
    if (tensor.bytes() > max_bytes) continue;
    insist(load(file.path(), {.device = DeviceId(), .names = {{tensor.name}}})
                   .tensors.at(tensor.name)
                   .shape == tensor.shape,
           "a tensor that is listed loads");
  }
}

void dcp(std::string_view input) {
  format::torch::set_unpickler(answer_within);
  const format::FileProbe file = input_probe(input);
  const format::torch::DcpMetadata metadata = format::torch::parse_dcp_metadata(file);
  // The input serves as each .distcp file too, with its archives after the pickle.
  for (std::size_t i = 0; i < metadata.archives.size(); ++i) {
    format::TensorIndex parsed = format::torch::parse_dcp_file(file, metadata, i);
    for (std::size_t tile = 0; tile < parsed.entries.size(); ++tile) {
      const Extent stored = format::check_entry(parsed.entries[tile], input.size(), "input");
      const Extent archive = metadata.archives[i][tile];
      insist(stored.offset >= archive.offset && stored.end() <= archive.end(),
             "a tile lies within its archive");
    }
  }
}

}  // namespace headrace::fuzz
