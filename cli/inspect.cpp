#include <fmt/format.h>

#include <algorithm>

#include "headrace/headrace.hpp"
#include "load.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

Json describe(const Reader& reader) {
  Json files = Json::array();
  for (const auto& file : reader.files()) files.push_back(file.string());
  Json tensors = Json::array();
  for (const TensorInfo& tensor : reader.tensors()) {
    tensors.push_back({{"name", tensor.name},
                       {"dtype", to_string(tensor.dtype)},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes()}});
  }
  return {{"bytes", total_bytes(reader)},
          {"files", files},
          {"metadata", reader.metadata().value_or(Metadata())},
          {"tensors", tensors}};
}

}  // namespace

void run_inspect(const Arguments& arguments) {
  const Reader reader(arguments.paths(), {.device = DeviceId()});
  if (arguments.json) return print_json(describe(reader));
  constexpr std::size_t widest = 72;
  std::size_t width = 0;
  for (const TensorInfo& tensor : reader.tensors())
    width = std::clamp(tensor.name.size(), width, widest);
  for (const TensorInfo& tensor : reader.tensors()) {
    fmt::print("{:<{}}  {:<7}  {:>9}  [{}]\n", printable(tensor.name), width,
               to_string(tensor.dtype), format_bytes(tensor.bytes()),
               fmt::join(tensor.shape, ", "));
  }
  for (const auto& [key, value] : reader.metadata().value_or(Metadata())) {
    fmt::print("Metadata {}: {}\n", printable(key), printable(value));
  }
  const std::size_t files = reader.files().size();
  fmt::print("{}\n",
             bold(fmt::format("{} tensors, {}, in {} file{}", reader.tensors().size(),
                              format_bytes(total_bytes(reader)), files, files == 1 ? "" : "s")));
}

}  // namespace headrace::cli
