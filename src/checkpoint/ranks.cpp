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
#include "node/json_text.hpp"
#include "storage/local/file_system.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

// Where the ranks' files are before and after the commit. On a drive they wait in a hidden folder,
// and are renamed as PyTorch's Hugging Face reader expects. A bucket cannot rename, so there they
// are named like a step's shards from the start.
struct RankLayout {
  explicit RankLayout(const RankFolder& given)
      : folder(given.folder.absolute()), overwrites(given.overwrites) {}

  const storage::Location folder;
  const bool overwrites;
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
  const bool may_have_rank_files =
      layout.renames && (storage.exists(layout.waiting) ||
                         (layout.overwrites && storage.exists(folder / format::manifest_name)));
  for (const std::string& name : storage.names_if_any(folder)) {
    const std::string_view plain = format::plain_name(name);
    const bool is_rank_file = layout.renames
                                  ? may_have_rank_files && format::is_rank_shard_name(plain)
                                  : format::state_shards.generation_of(name).has_value();
    if ((plain.ends_with(format::safetensors_extension) && !is_rank_file) ||
        (name == format::manifest_name && !layout.overwrites)) {
      fail_occupied(folder, name);
    }
  }
  if (!layout.overwrites && storage.exists(folder / format::dcp_metadata_name))
    fail_occupied(folder, format::dcp_metadata_name);
}

// Removes the files of a commit that failed, was cut short or has been replaced.
void sweep_rank_files(const RankLayout& layout, Commit& commit) {
  const storage::Location& folder = layout.folder;
  storage::Backend& storage = commit.storage();
  if (!layout.renames)
    return sweep_steps({describe_step(folder, storage.names_if_any(folder), storage)}, commit);
  SweepPlan plan{.folder = folder, .were_listed = storage.exists(folder / format::manifest_name)};
  for (const std::string& name : storage.visible_names(folder)) {
    if (format::is_rank_shard_name(format::plain_name(name))) plan.candidates.insert(name);
  }
  if (plan.were_listed) {
    for (const auto& file : read_manifest(folder, storage).files)
      plan.live.insert({file.name, format::packed_name(file.name)});
  }
  commit.sweep(plan);
}

// Removes what PyTorch's FileSystemWriter wrote, which the manifest now hides from Headrace.
void remove_stock_checkpoint(const storage::Location& folder, const Commit& commit) {
  storage::Backend& storage = commit.storage();
  if (!storage.exists(folder / format::dcp_metadata_name)) return;
  storage.remove(folder / format::dcp_metadata_name);
  const auto names = model::ending_in(storage.names_if_any(folder), ".distcp");
  commit.remove(folder, {names.begin(), names.end()}, {});
}

// On a drive, the files get the lowest numbers that no file of an older checkpoint has.
std::vector<WrittenFile> add_rank_files(const RankLayout& layout,
                                        const std::vector<std::string>& names, Commit& commit,
                                        const WriteContext& context) {
  std::vector<WrittenFile> files;
  std::size_t number = 0;
  for (const std::string& name : names) {
    WrittenFile& file = files.emplace_back(
        WrittenFile{std::string(format::plain_name(name)), layout.waiting / name});
    for (bool is_taken = layout.renames; is_taken;) {
      file.name = format::rank_shard_name(++number);
      is_taken = context.storage().exists(layout.folder / file.name) ||
                 context.storage().exists(layout.folder / format::packed_name(file.name));
    }
    commit.add_written_file(file.location, layout.folder / context.file_name(file.name));
  }
  return files;
}

void publish_rank_files(const RankLayout& layout, const std::vector<std::string>& names,
                        const std::vector<TensorInfo>& tensors, const Metadata& metadata,
                        const WriteContext& context) {
  using IfExists = storage::Transaction::IfExists;
  const storage::Location& folder = layout.folder;
  storage::Backend& storage = context.storage();
  storage.make_folders(folder);
  Commit commit(folder, format::manifest_name, context);
  // With a lock, the sweep would remove another checkpoint's files, so the check comes before it.
  // Without one, the check comes after the files are added, so that a refusal sweeps them.
  if (commit.is_exclusive()) refuse_occupied(layout, storage);
  const auto publish = [&] {
    std::vector<WrittenFile> files = add_rank_files(layout, names, commit, context);
    if (!commit.is_exclusive()) refuse_occupied(layout, storage);
    read_headers(files, storage);
    const std::string text =
        format::manifest_text(manifest_of(files, metadata, tensors), folder.redacted());
    try {
      commit.publish_with_listing(folder / format::manifest_name, text,
                                  layout.overwrites ? IfExists::replace : IfExists::fail);
    } catch (const Error& error) {
      if (error.cause() != ErrorCause::already_exists) throw;
      fail_occupied(folder, format::manifest_name);
    }
    if (layout.overwrites) remove_stock_checkpoint(folder, commit);
  };
  commit.run_between_sweeps([&] { sweep_rank_files(layout, commit); }, publish);
  if (std::error_code ignored; layout.renames) fs::remove_all(layout.waiting.path(), ignored);
}

// After a failed commit. Without a manifest, the hidden folder stays, since it shows the next save
// that any renamed files are leftovers.
void remove_waiting_files(const RankLayout& layout, const std::vector<std::string>& files) {
  std::error_code ignored;
  for (const std::string& name : files) fs::remove(layout.waiting.path() / name, ignored);
  if (fs::exists(layout.folder.path() / format::manifest_name, ignored))
    fs::remove(layout.waiting.path(), ignored);
}

}  // namespace

void read_headers(std::span<WrittenFile> files, storage::Backend& storage) {
  if (files.empty()) return;
  model::for_each_file_at(files[0].location, files.size(), [&](std::size_t i) {
    WrittenFile& file = files[i];
    if (file.location.is_local() && !storage.exists(file.location)) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: a rank's file is missing; all ranks must see one folder",
                              file.location.redacted()),
                  ENOENT);
    }
    model::Shard shard(storage.open(file.location, storage::Opening::immutable), Verify::always);
    file.digest = shard.digest;
    for (model::Shard::Entry& entry : shard.entries) file.tiles.push_back(std::move(entry.info));
    file.metadata = std::move(shard.metadata).value_or(Metadata());
    check_cancelled();
  });
}

format::Manifest manifest_of(std::span<const WrittenFile> files, const Metadata& metadata,
                             const std::vector<TensorInfo>& expected) {
  format::Manifest manifest{.metadata = metadata};
  std::unordered_map<std::string, std::size_t> indices;
  const auto index_of = [&](const TensorInfo& tensor) {
    const auto [found, is_new] = indices.emplace(tensor.name, indices.size());
    if (is_new) {
      format::safetensors::check_storable(tensor);
      manifest.tensors.push_back(tensor);
    }
    const TensorInfo& known = manifest.tensors[found->second];
    if (known.dtype != tensor.dtype || known.shape != tensor.shape)
      fail(ErrorKind::argument, "the ranks do not agree on tensor {}", quote(tensor.name));
    return found->second;
  };
  for (const TensorInfo& tensor : expected) index_of(tensor);
  for (const WrittenFile& file : files) {
    const auto text = file.metadata.find("DCP_SHARDING_INFO");
    const auto places = node::parse_json_object(text == file.metadata.end() ? "{}" : text->second,
                                                file.location.redacted(), ErrorKind::format);
    manifest.files.push_back({file.name, file.digest});
    for (TensorInfo tensor : file.tiles) {
      format::Box box{Shape(tensor.shape.size()), tensor.shape};
      if (const auto place = places.find(tensor.name); place != places.end()) {
        box.corner = place->at("saved_offsets").get<Shape>();
        tensor.shape = place->at("whole_shape").get<Shape>();
      }
      manifest.files.back().tiles.push_back({index_of(tensor), std::move(box)});
    }
  }
  return manifest;
}

void check_vacant(const RankFolder& folder, const std::optional<Engine>& engine) {
  const RankLayout layout(folder);
  layout.folder.check_writable();
  refuse_occupied(layout, Runtime::of(engine::engine_or_shared(engine)).storage());
}

storage::Location new_rank_file(const storage::Location& folder, const SaveOptions& options) {
  const RankLayout layout({folder});
  if (!layout.renames) {
    const std::string name = format::state_shards.name(format::unique_token(), 1, 1);
    return layout.waiting / (options.codec ? format::packed_name(name) : name);
  }
  storage::local::make_folders(layout.waiting.path());
  return layout.waiting / (format::unique_token() + ".part");
}

void commit_ranks(const RankFolder& folder, const std::vector<std::string>& files,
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
