#include "save.hpp"

#include <set>

#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "shard.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

std::vector<NewShard> split_by_size(const std::vector<Outgoing>& tensors, std::uint64_t most,
                                    const Metadata& metadata, const Draft& draft) {
  std::vector<NewShard> shards{{draft.new_file(), {}, metadata}};
  std::uint64_t size = 0;
  for (const Outgoing& tensor : tensors) {
    if (size > 0 && size + tensor.info.bytes() > most && !tensor.pieces.empty()) {
      shards.push_back({draft.new_file(), {}, metadata});
      size = 0;
    }
    shards.back().tensors.push_back(&tensor);
    size += tensor.info.bytes();
  }
  return shards;
}

// Loaders that are given a folder do not agree on which of these comes first.
void mention_rivals(const fs::path& saved, Tally& tally) {
  const auto name = saved.filename();
  if (name != usual_model_name && name != usual_index_name) return;
  for (const std::string_view rival : {usual_model_name, usual_index_name, manifest_name}) {
    if (name == rival || !is_taken(saved.parent_path() / rival)) continue;
    tally.fallback({"shadowed",
                    fmt::format("{} also holds {}, which a loader may take in place of this save.",
                                saved.parent_path().string(), rival),
                    "Remove it if it is out of date."});
  }
}

void publish_file(const fs::path& path, const Metadata& metadata,
                  const std::vector<Outgoing>& tensors, const WriteContext& context) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    throw Error(ErrorKind::storage, "it is a folder; name a file, or give max_shard_size", EISDIR);
  }
  if (fs::is_other(path, ignored)) fail(ErrorKind::storage, "it is not a regular file");
  mention_rivals(path, context.tally);
  const Draft draft(path.parent_path(), path.filename().string(), context);
  auto shards = split_by_size(tensors, UINT64_MAX, metadata, draft);
  write_shards(shards, context);
  move_file(shards[0].path, path);
  sync_folder(path.parent_path());
}

// A user may have kept an earlier index under another name, so any JSON file may hold a shard back.
void sweep_shards(const fs::path& folder, const Runtime& runtime) {
  const auto names = names_in(folder);
  std::set<std::string> dead;
  for (const std::string& name : names) {
    if (model_shards.generation_of(name)) dead.insert(name);
  }
  for (const std::string& name : names) {
    std::error_code unsized;
    if (dead.empty() || lower_case(name).find(".json") == std::string::npos ||
        (name != usual_index_name && fs::file_size(folder / name, unsized) > max_index_size)) {
      continue;
    }
    std::string text = read_listing(*runtime.open(folder / name));
    if (is_utf16(text)) std::erase(text, '\0');
    std::erase_if(dead, [&](const auto& shard) { return text.find(shard) != std::string::npos; });
  }
  if (dead.empty()) return;
  sync_folder(folder);  // or a loss of power could bring back the index that named them
  for (const std::string& name : dead) remove_file(folder / name);
}

void publish_sharded(const fs::path& folder, std::uint64_t most, const Metadata& metadata,
                     const std::vector<Outgoing>& tensors, const WriteContext& context) {
  make_folders(folder);
  mention_rivals(folder / usual_index_name, context.tally);
  const Draft draft(folder, usual_index_name, context);
  draft.between_sweeps(
      [&] { sweep_shards(folder, context.runtime); },
      [&] {
        auto shards = split_by_size(tensors, most, metadata, draft);
        write_shards(shards, context);
        const std::string generation = unique_token();
        ShardIndex index;
        for (const NewShard& shard : shards) {
          const std::string name = model_shards.name(generation, index.size() + 1, shards.size());
          move_file(shard.path, folder / name);
          auto& names = index[name];
          for (const Outgoing* tensor : shard.tensors) names.push_back(tensor->info.name);
        }
        draft.commit(folder / usual_index_name, index_text(index, bytes_of(tensors)));
      });
}

std::vector<Outgoing> to_write(const std::map<std::string, Tensor>& tensors, const fs::path& path,
                               const SaveOptions& options) {
  if (options.max_shard_size && tensors.empty()) {
    fail(ErrorKind::argument, "an index needs at least one tensor; leave max_shard_size out");
  }
  if (!options.max_shard_size && !path.has_filename()) {
    fail(ErrorKind::argument, "{}: names a folder; name a file, or give max_shard_size",
         path.string());
  }
  return outgoing_of(tensors, options.stream);
}

}  // namespace

Publish model_publisher(const fs::path& path, const SaveOptions& options) {
  if (!options.max_shard_size)
    return std::bind_front(publish_file, path, metadata_to_save(options));
  if (options.max_shard_size == 0) fail(ErrorKind::argument, "max_shard_size must be positive");
  return std::bind_front(publish_sharded, path, *options.max_shard_size, metadata_to_save(options));
}

Report save(const std::map<std::string, Tensor>& tensors, const fs::path& path,
            const SaveOptions& options) {
  const fs::path subject = anchored(path);
  return publish_now(subject, to_write(tensors, path, options), options, options.stream,
                     model_publisher(subject, options));
}

Save save_async(const std::map<std::string, Tensor>& tensors, const fs::path& path,
                const SaveOptions& options) {
  const fs::path subject = anchored(path);
  return publish_later(subject, to_write(tensors, path, options), options,
                       model_publisher(subject, options));
}

}  // namespace headrace
