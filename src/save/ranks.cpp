// A checkpoint of which each rank writes a part, and one commits the whole.
#include <unordered_map>

#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "headrace/detail/saving.hpp"
#include "launch.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "new_header.hpp"
#include "objects.hpp"
#include "run_folder.hpp"
#include "shard.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view torch_metadata_name = ".metadata";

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
  if (is_url(path) || is_taken(path)) return Shard(runtime.open(path), Verify::always, nullptr);
  throw Error(
      ErrorKind::not_found,
      fmt::format("{}: a rank's file is missing; all ranks must see one folder", path.string()),
      ENOENT);
}

Manifest describe(const fs::path& waiting, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                  const WriteContext& context) {
  Manifest manifest{.tensors = tensors};
  manifest.metadata = metadata;
  std::unordered_map<std::string_view, std::size_t> indices;
  for (const TensorInfo& tensor : tensors) {
    check_storable(tensor);
    indices.emplace(tensor.name, indices.size());
  }
  std::vector<std::vector<Shard::Entry>> entries(files.size());
  manifest.files.resize(files.size());
  for_each_file(is_url(waiting), files.size(), [&](std::size_t i) {
    Shard shard = open_rank_file(inside(waiting, files[i].first), context.runtime);
    manifest.files[i] = {is_url(waiting) ? files[i].first : rank_shard_name(i + 1), shard.digest};
    entries[i] = std::move(shard.entries);
    PollScope::poll();
  });
  for (std::size_t i = 0; i < files.size(); ++i) {
    const auto& corners = files[i].second;
    for (const Shard::Entry& entry : entries[i]) {
      const auto index = indices.find(entry.info.name);
      if (index == indices.end() || !corners.contains(entry.info.name) ||
          tensors[index->second].dtype != entry.info.dtype) {
        fail(ErrorKind::argument, "the ranks do not agree on tensor {}", quote(entry.info.name));
      }
      manifest.files[i].parts.push_back(
          {index->second, {corners.at(entry.info.name), entry.info.shape}});
    }
  }
  return manifest;
}

void check_vacant(const fs::path& folder, const Runtime& runtime) {
  const bool is_local = !is_url(folder);
  if (is_local && !is_taken(folder)) return;
  refuse_object(folder, runtime);
  const bool was_begun = is_local && is_taken(folder / ranks_folder_name);
  for (const std::string& name : is_local ? names_in(folder) : names_if_any(folder, runtime)) {
    const bool is_of_ranks = is_local ? was_begun && is_rank_shard_name(name)
                                      : state_shards.generation_of(name).has_value();
    if ((plain_name(name).ends_with(".safetensors") && !is_of_ranks) || name == manifest_name ||
        name == torch_metadata_name) {
      fail_occupied(folder, name);
    }
  }
  if (is_local && is_taken(folder / torch_metadata_name))
    fail_occupied(folder, torch_metadata_name);
}

void commit_in_folder(const fs::path& folder, const RankFiles& files,
                      const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                      const WriteContext& context) {
  const fs::path waiting = folder / ranks_folder_name;
  make_folders(folder);
  const auto draft = begin_draft(folder, manifest_name, context);
  check_vacant(folder, context.runtime);
  draft->between_sweeps([&] { sweep_rank_shards(folder); },
                        [&] {
                          const Manifest manifest =
                              describe(waiting, files, tensors, metadata, context);
                          const std::string text = manifest_text(manifest, folder.string());
                          for (std::size_t i = 0; i < files.size(); ++i) {
                            move_file(waiting / files[i].first, folder / manifest.files[i].name);
                          }
                          draft->commit(folder / manifest_name, text);
                        });
  std::error_code ignored;
  fs::remove_all(waiting, ignored);
}

// Objects cannot be renamed, so the ranks' files are already where they stay.
void commit_in_bucket(const fs::path& folder, const RankFiles& files,
                      const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                      const WriteContext& context) {
  const auto draft = begin_draft(folder, manifest_name, context);
  draft->between_sweeps(
      [&] { sweep_step(folder, names_if_any(folder, context.runtime), *draft, context.runtime); },
      [&] {
        for (const auto& [name, corners] : files) draft->new_file(inside(folder, name));
        check_vacant(folder, context.runtime);
        const Manifest manifest = describe(folder, files, tensors, metadata, context);
        try {
          draft->commit_new(inside(folder, manifest_name),
                            manifest_text(manifest, folder.string()));
        } catch (const Error& error) {
          if (error.system_error() != EEXIST) throw;
          fail_occupied(folder, manifest_name);
        }
      });
}

}  // namespace

void refuse_occupied(const fs::path& given, const std::optional<Engine>& engine) {
  const fs::path folder = anchored(given);
  check_writable(folder);
  check_vacant(folder, Runtime::of(engine_or_shared(engine)));
}

fs::path new_rank_file(const fs::path& folder) {
  if (is_url(folder)) return inside(anchored(folder), state_shards.name(unique_token(), 1, 1));
  const fs::path waiting = anchored(folder) / ranks_folder_name;
  make_folders(waiting);
  return waiting / (unique_token() + ".part");
}

void commit_ranks(const fs::path& given, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options) {
  const fs::path folder = anchored(given);
  try {
    publish_now(folder, {}, options, std::nullopt, [&](const auto&, const WriteContext& context) {
      const auto commit = is_url(folder) ? commit_in_bucket : commit_in_folder;
      commit(folder, files, tensors, metadata_to_save(options), context);
    });
  } catch (...) {
    if (is_url(folder)) throw;
    const fs::path waiting = folder / ranks_folder_name;
    std::error_code ignored;
    for (const auto& [name, corners] : files) fs::remove(waiting / name, ignored);
    if (fs::exists(folder / manifest_name, ignored)) fs::remove(waiting, ignored);
    throw;
  }
}

}  // namespace headrace::detail
