#include "index.hpp"

#include <algorithm>
#include <filesystem>

#include "fail.hpp"
#include "json_text.hpp"

namespace headrace {
namespace {

// Judged by name alone: a symlink inside the folder may lead anywhere, as a model cache's do.
std::string confined(const std::string& shard, std::string_view file) {
  if (shard.empty() || shard.find('\0') != std::string::npos) {
    fail(ErrorKind::format, "{}: names the shard {}, which is no file name", file, quote(shard));
  }
  const auto path = std::filesystem::path(shard).lexically_normal();
  if (path.is_absolute() || *path.begin() == "..") {
    fail(ErrorKind::format, "{}: names the shard {}, which lies outside the index's folder", file,
         quote(shard));
  }
  return path.string();
}

}  // namespace

void check_listing_size(std::uint64_t size) {
  if (size <= max_index_size) return;
  fail(ErrorKind::argument,
       "the names, metadata and plain values take {} bytes, and may take at most {}; keep large "
       "values in tensors",
       size, max_index_size);
}

ShardIndex parse_index(std::string_view text, std::string_view file) {
  const auto json = parse_json_object(text, file, ErrorKind::format);
  const auto weights = json.find("weight_map");
  if (weights == json.end() || !weights->is_object()) {
    fail(ErrorKind::format,
         "{}: is JSON, but neither safetensors nor an index: it has no \"weight_map\" object",
         file);
  }
  if (weights->empty()) fail(ErrorKind::format, "{}: its \"weight_map\" names no tensor", file);
  ShardIndex index;
  for (const auto& [name, shard] : weights->items()) {
    if (!shard.is_string()) {
      fail(ErrorKind::format, "{}: the shard of tensor {} is not a string", file, quote(name));
    }
    index[confined(shard.get_ref<const std::string&>(), file)].push_back(name);
  }
  return index;
}

std::string index_text(const ShardIndex& index, std::uint64_t total_size) {
  nlohmann::json weights = nlohmann::json::object();
  for (const auto& [shard, names] : index) {
    for (const std::string& name : names) weights[name] = shard;
  }
  const nlohmann::json json{{"metadata", {{"total_size", total_size}}},
                            {"weight_map", std::move(weights)}};
  return json.dump(2) + '\n';
}

}  // namespace headrace
