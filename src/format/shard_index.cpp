#include "format/shard_index.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <set>
#include <unordered_map>

#include "node/json_text.hpp"
#include "node/memory.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format {
namespace {

// Collects "weight_map" from a streaming parse, so that a large index costs no document tree. Of
// keys that are repeated, the last counts.
class IndexEvents {
 public:
  explicit IndexEvents(std::string_view file) : file_(file) {}

  bool null() { return other_value(); }
  bool boolean(bool /*value*/) { return other_value(); }
  bool number_integer(std::int64_t /*value*/) { return other_value(); }
  bool number_unsigned(std::uint64_t /*value*/) { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return other_value(); }
  bool binary(nlohmann::json::binary_t& /*value*/) { return other_value(); }

  bool string(std::string& value) {
    if (!is_in_map()) return other_value();
    entries_.push_back({key_, &*shards_.insert(value).first});
    return true;
  }

  bool key(std::string& key) {
    key_ = key;
    if (depth_ > 1) return true;
    is_under_map_key_ = key == "weight_map";
    if (is_under_map_key_) {
      has_map_ = false;
      entries_.clear();
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    if (depth_ == 1 && is_under_map_key_) has_map_ = true;
    if (depth_ > 0) other_value();
    return enter();
  }
  bool start_array(std::size_t /*size*/) { return other_value() && enter(); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) {
    fail(ErrorKind::format, "{}: is not valid JSON: {}", file_, node::json_error_text(error));
  }

  ShardIndex take() {
    if (!has_map_) {
      fail(ErrorKind::format,
           "{}: is JSON, but neither safetensors nor an index: it has no \"weight_map\" object",
           file_);
    }
    if (entries_.empty()) fail(ErrorKind::format, "{}: its \"weight_map\" names no tensor", file_);
    if (!std::ranges::is_sorted(entries_, {}, &Entry::tensor))
      std::ranges::stable_sort(entries_, {}, &Entry::tensor);
    ShardIndex index;
    std::unordered_map<const std::string*, std::vector<std::string>*> tensors_by_shard;
    for (; !entries_.empty(); entries_.pop_front()) {
      auto& [tensor, shard] = entries_.front();
      if (entries_.size() > 1 && entries_[1].tensor == tensor) continue;
      auto*& tensors = tensors_by_shard[shard];
      if (tensors == nullptr) tensors = &index[confined_name(*shard, file_)];
      tensors->push_back(std::move(tensor));
    }
    return index;
  }

 private:
  struct Entry {
    std::string tensor;
    const std::string* shard;
  };

  bool is_in_map() const { return depth_ == 2 && is_under_map_key_ && has_map_; }

  // Handles any value but the outermost object and a shard's name.
  bool other_value() const {
    if (depth_ == 0) fail(ErrorKind::format, "{}: must hold a JSON object", file_);
    if (is_in_map())
      fail(ErrorKind::format, "{}: the shard of tensor {} is not a string", file_, quote(key_));
    return true;
  }

  bool enter() {
    if (++depth_ <= node::max_json_depth) return true;
    fail(ErrorKind::format, "{}: nests deeper than {} levels", file_, node::max_json_depth);
  }

  bool leave() {
    --depth_;
    return true;
  }

  std::string_view file_;
  int depth_ = 0;
  std::string key_;
  bool is_under_map_key_ = false;
  bool has_map_ = false;
  std::set<std::string> shards_;  // as the index spells them
  std::deque<Entry> entries_;
};

}  // namespace

std::string confined_name(const std::string& shard, std::string_view file) {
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

void check_listing_size(std::uint64_t size) {
  if (size <= max_index_size) return;
  fail(ErrorKind::argument,
       "the names, metadata and plain values take {} bytes, and may take at most {}; keep large "
       "values in tensors",
       size, max_index_size);
}

ShardIndex parse_index(std::string_view text, std::string_view file) {
  refuse_utf16(text, file, ErrorKind::format);
  return node::name_file_if_out_of_memory(file, [&] {
    IndexEvents events(file);
    nlohmann::json::sax_parse(text, &events);
    return events.take();
  });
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

}  // namespace headrace::format
