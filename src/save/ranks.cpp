// A checkpoint of which each rank writes a part, and one commits the whole.
#include <unordered_map>

#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "headrace/detail/saving.hpp"
#include "launch.hpp"
#include "model.hpp"
#include "names.hpp"
#include "new_header.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_occupied(const fs::path& folder, std::string_view name) {
  throw Error(ErrorKind::storage,
              fmt::format("{}: already holds a checkpoint ({}); save to a new folder, or remove it",
                          folder.string(), name),
              EEXIST);
}

// Only a commit that was cut short leaves these.
void sweep_rank_shards(const fs::path& folder) {
  if (is_taken(folder / manifest_name)) return;
  for (const std::string& name : names_in(folder)) {
    if (is_rank_shard_name(name)) remove_file(folder / name);
  }
}

Shard open_rank_file(const fs::path& path, const Runtime& runtime) {
  if (is_taken(path)) return Shard(runtime.open(path), Verify::always, nullptr);
  throw Error(
      ErrorKind::not_found,
      fmt::format("{}: a rank's file is missing; all ranks must see one folder", path.string()),
      ENOENT);
}

Manifest describe(const fs::path& waiting, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const WriteContext& context) {
  Manifest manifest{.tensors = tensors};
  std::unordered_map<std::string_view, std::size_t> indices;
  for (const TensorInfo& tensor : tensors) {
    check_storable(tensor);
    indices.emplace(tensor.name, indices.size());
  }
  for (const auto& [name, corners] : files) {
    const Shard shard = open_rank_file(waiting / name, context.runtime);
    manifest.files.push_back({rank_shard_name(manifest.files.size() + 1), shard.digest});
    for (const Shard::Entry& entry : shard.entries) {
      const auto index = indices.find(entry.info.name);
      if (index == indices.end() || !corners.contains(entry.info.name) ||
          tensors[index->second].dtype != entry.info.dtype) {
        fail(ErrorKind::argument, "the ranks do not agree on tensor {}", quote(entry.info.name));
      }
      manifest.files.back().parts.push_back(
          {index->second, {corners.at(entry.info.name), entry.info.shape}});
    }
    if (context.poll) context.poll();
  }
  return manifest;
}

void commit(const fs::path& folder, const RankFiles& files, const std::vector<TensorInfo>& tensors,
            const Metadata& metadata, const WriteContext& context) {
  const fs::path waiting = folder / ranks_folder_name;
  make_folders(folder);
  const Draft draft(folder, manifest_name, context);
  refuse_occupied(folder);
  draft.between_sweeps([&] { sweep_rank_shards(folder); },
                       [&] {
                         Manifest manifest = describe(waiting, files, tensors, context);
                         manifest.metadata = metadata;
                         const std::string text = manifest_text(manifest, folder.string());
                         for (std::size_t i = 0; i < files.size(); ++i) {
                           move_file(waiting / files[i].first, folder / manifest.files[i].name);
                         }
                         draft.commit(folder / manifest_name, text);
                       });
  std::error_code ignored;
  fs::remove_all(waiting, ignored);
}

}  // namespace

void refuse_occupied(const fs::path& given) {
  const fs::path folder = anchored(given);
  if (!is_taken(folder)) return;
  const bool was_begun = is_taken(folder / ranks_folder_name);
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with(".safetensors") && !(was_begun && is_rank_shard_name(name))) {
      fail_occupied(folder, name);
    }
  }
  for (const std::string_view name : {manifest_name, std::string_view(".metadata")}) {
    if (is_taken(folder / name)) fail_occupied(folder, name);
  }
}

fs::path new_rank_file(const fs::path& folder) {
  const fs::path waiting = anchored(folder) / ranks_folder_name;
  make_folders(waiting);
  return waiting / (unique_token() + ".part");
}

void commit_ranks(const fs::path& given, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options) {
  const fs::path folder = anchored(given);
  try {
    publish_now(folder, {}, options, std::nullopt, [&](const auto&, const WriteContext& context) {
      commit(folder, files, tensors, metadata_to_save(options), context);
    });
  } catch (...) {
    const fs::path waiting = folder / ranks_folder_name;
    std::error_code ignored;
    for (const auto& [name, corners] : files) fs::remove(waiting / name, ignored);
    if (fs::exists(folder / manifest_name, ignored)) fs::remove(waiting, ignored);
    throw;
  }
}

Contents contents_of(const Source& source, const LoadOptions& options) {
  const Model model(source, engine_or_shared(options.engine).runtime(), options);
  return {model.tensors(), model.metadata().value_or(Metadata())};
}

}  // namespace headrace::detail
