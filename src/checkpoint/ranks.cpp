#include "checkpoint/ranks.hpp"

#include <unordered_map>

#include "checkpoint/commit.hpp"
#include "checkpoint/save_job.hpp"
#include "checkpoint/step_sweep.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/safetensors/new_header.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "storage/local/file_system.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view torch_metadata_name = ".metadata";

// Where the ranks' files are before and after the commit. On a drive they wait in a hidden folder,
// and are renamed as PyTorch's Hugging Face reader expects. A bucket cannot rename, so there they
// are named like a step's shards from the start.
struct RankLayout {
  explicit RankLayout(const storage::Location& given) : folder(given.absolute()) {}

  std::string final_name(const RankFiles& files, std::size_t i) const {
    return renames ? format::rank_shard_name(i + 1) : files[i].first;
  }

  const storage::Location folder;
  const bool renames = folder.is_local();
  const storage::Location waiting = renames ? folder / format::ranks_folder_name : folder;
};

[[noreturn]] void fail_occupied(const storage::Location& folder, std::string_view name) {
  throw Error(ErrorKind::storage,
              fmt::format("{}: already holds a checkpoint ({}); save to a new folder, or remove it",
                          folder.redacted(), name),
              ErrorCause::already_exists);
}

// The files of ranks do not occupy a folder while no manifest names them.
void refuse_occupied(const RankLayout& layout, storage::Backend& storage) {
  const storage::Location& folder = layout.folder;
  if (layout.renames && !storage.exists(folder)) return;
  storage.check_not_shadowed(folder);
  const bool was_begun = layout.renames && storage.exists(layout.waiting);
  for (const std::string& name :
       layout.renames ? storage.visible_names(folder) : storage.names_if_any(folder)) {
    const bool is_rank_file = layout.renames ? was_begun && format::is_rank_shard_name(name)
                                             : format::state_shards.generation_of(name).has_value();
    if ((format::plain_name(name).ends_with(format::safetensors_extension) && !is_rank_file) ||
        name == format::manifest_name || name == torch_metadata_name) {
      fail_occupied(folder, name);
    }
  }
  if (layout.renames && storage.exists(folder / torch_metadata_name))
    fail_occupied(folder, torch_metadata_name);
}

// Removes the files of a commit that failed or was cut short.
void sweep_rank_files(const RankLayout& layout, Commit& commit) {
  const storage::Location& folder = layout.folder;
  storage::Backend& storage = commit.storage();
  if (!layout.renames)
    return sweep_steps({describe_step(folder, storage.names_if_any(folder), storage)}, commit);
  if (storage.exists(folder / format::manifest_name)) return;
  SweepPlan plan{.folder = folder, .were_listed = false};
  for (const std::string& name : storage.visible_names(folder)) {
    if (format::is_rank_shard_name(name)) plan.candidates.insert(name);
  }
  commit.sweep(plan);
}

model::Shard open_rank_file(const storage::Location& file, storage::Backend& storage) {
  if (file.is_remote() || storage.exists(file))
    return model::Shard(storage.open(file, storage::Opening::immutable), Verify::always);
  throw Error(
      ErrorKind::not_found,
      fmt::format("{}: a rank's file is missing; all ranks must see one folder", file.redacted()),
      ENOENT);
}

// Builds the manifest from the headers of the ranks' files.
format::Manifest rank_manifest(const RankLayout& layout, const RankFiles& files,
                               const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                               storage::Backend& storage) {
  format::Manifest manifest{.tensors = tensors};
  manifest.metadata = metadata;
  std::unordered_map<std::string_view, std::size_t> indices;
  for (const TensorInfo& tensor : tensors) {
    format::safetensors::check_storable(tensor);
    indices.emplace(tensor.name, indices.size());
  }
  std::vector<std::vector<model::Shard::Entry>> entries(files.size());
  manifest.files.resize(files.size());
  model::for_each_file_at(layout.folder, files.size(), [&](std::size_t i) {
    model::Shard shard = open_rank_file(layout.waiting / files[i].first, storage);
    manifest.files[i] = {layout.final_name(files, i), shard.digest};
    entries[i] = std::move(shard.entries);
    check_cancelled();
  });
  for (std::size_t i = 0; i < files.size(); ++i) {
    const auto& corners = files[i].second;
    for (const model::Shard::Entry& entry : entries[i]) {
      const auto index = indices.find(entry.info.name);
      if (index == indices.end() || !corners.contains(entry.info.name) ||
          tensors[index->second].dtype != entry.info.dtype) {
        fail(ErrorKind::argument, "the ranks do not agree on tensor {}", quote(entry.info.name));
      }
      manifest.files[i].tiles.push_back(
          {index->second, {corners.at(entry.info.name), entry.info.shape}});
    }
  }
  return manifest;
}

void publish_rank_files(const RankLayout& layout, const RankFiles& files,
                        const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                        const WriteContext& context) {
  const storage::Location& folder = layout.folder;
  storage::Backend& storage = context.storage();
  storage.make_folders(folder);
  Commit commit(folder, format::manifest_name, context);
  // With a lock, the sweep would remove another checkpoint's files, so the check comes before it.
  // Without one, the check comes after the files are added, so that a refusal sweeps them.
  if (commit.is_exclusive()) refuse_occupied(layout, storage);
  const auto publish = [&] {
    for (std::size_t i = 0; i < files.size(); ++i)
      commit.add_written_file(layout.waiting / files[i].first,
                              folder / layout.final_name(files, i));
    if (!commit.is_exclusive()) refuse_occupied(layout, storage);
    const std::string text = format::manifest_text(
        rank_manifest(layout, files, tensors, metadata, storage), folder.redacted());
    try {
      commit.publish_with_listing(folder / format::manifest_name, text,
                                  storage::Transaction::IfExists::fail);
    } catch (const Error& error) {
      if (error.cause() != ErrorCause::already_exists) throw;
      fail_occupied(folder, format::manifest_name);
    }
  };
  commit.run_between_sweeps([&] { sweep_rank_files(layout, commit); }, publish);
  if (std::error_code ignored; layout.renames) fs::remove_all(layout.waiting.path(), ignored);
}

// After a failed commit. Without a manifest, the hidden folder stays, since it shows the next save
// that any renamed files are leftovers.
void remove_waiting_files(const RankLayout& layout, const RankFiles& files) {
  std::error_code ignored;
  for (const auto& [name, corners] : files) fs::remove(layout.waiting.path() / name, ignored);
  if (fs::exists(layout.folder.path() / format::manifest_name, ignored))
    fs::remove(layout.waiting.path(), ignored);
}

}  // namespace

void check_vacant(const storage::Location& folder, const std::optional<Engine>& engine) {
  const RankLayout layout(folder);
  layout.folder.check_writable();
  refuse_occupied(layout, Runtime::of(engine::engine_or_shared(engine)).storage());
}

storage::Location new_rank_file(const storage::Location& folder) {
  const RankLayout layout(folder);
  if (!layout.renames)
    return layout.waiting / format::state_shards.name(format::unique_token(), 1, 1);
  storage::local::make_folders(layout.waiting.path());
  return layout.waiting / (format::unique_token() + ".part");
}

void commit_ranks(const storage::Location& folder, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options) {
  const RankLayout layout(folder);
  try {
    run_save(layout.folder, {}, options, std::nullopt,
             [&](const auto&, const WriteContext& context) {
               publish_rank_files(layout, files, tensors, metadata_to_save(options), context);
             });
  } catch (...) {
    if (layout.renames) remove_waiting_files(layout, files);
    throw;
  }
}

std::optional<storage::Location> find_manifest(const storage::Location& location,
                                               const std::optional<Engine>& engine) {
  const Engine used = engine::engine_or_shared(engine);
  storage::Backend& storage = Runtime::of(used).storage();
  const storage::Location source = storage.resolve(location);
  if (const auto file = model::open_unless_folder(source, storage))
    return format::looks_like_manifest(model::read_start(*file)) ? std::optional(source)
                                                                 : std::nullopt;
  const storage::Location manifest = source / format::manifest_name;
  return storage.open_if_exists(manifest) ? std::optional(manifest) : std::nullopt;
}

}  // namespace headrace::checkpoint
