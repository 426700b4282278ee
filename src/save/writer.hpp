// Writing safetensors files through the pipeline. Nothing here commits them.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "headrace/codec.hpp"
#include "names.hpp"
#include "outgoing.hpp"
#include "poll.hpp"
#include "runtime.hpp"

namespace headrace {

/// What the steps of one save share.
struct WriteContext {
  Runtime& runtime;
  Tally& tally;
  std::optional<Route> require;
  std::optional<Stream> stream;
  Poll poll;
  /// Where set, it is told when the caller's own memory has all been read.
  std::function<void()> sources_read;
  std::optional<Codec> codec;

  /// Of the file for a shard that an index or a manifest lists by this name.
  std::string file_name(const std::string& listed) const {
    return codec ? packed_name(listed) : listed;
  }
};

struct NewShard {
  std::filesystem::path path;
  std::vector<const Outgoing*> tensors;  ///< Writing puts them in file order.
  Metadata metadata;
  std::string digest;  ///< Writing sets it.
};

/// Makes the files, with their checksums, packed if the context has a codec, and syncs them.
void write_shards(std::span<NewShard> shards, const WriteContext& context);

}  // namespace headrace
