#include "save.hpp"

#include <set>

#include "copy_marker.hpp"
#include "draft.hpp"
#include "durable.hpp"
#include "entry_files.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "shard.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

std::vector<NewShard> split_by_size(const std::vector<Outgoing>& tensors, std::uint64_t most,
                                    const Metadata& metadata) {
  std::vector<NewShard> shards{{.metadata = metadata}};
  std::uint64_t size = 0;
  for (const Outgoing& tensor : tensors) {
    if (size > 0 && size + tensor.info.bytes() > most && !tensor.pieces.empty()) {
      shards.push_back({.metadata = metadata});
      size = 0;
    }
    shards.back().tensors.push_back(&tensor);
    size += tensor.info.bytes();
  }
  return shards;
}

// Makes a committed file the model that its folder loads as, if its name says that it is.
void take_over_folder(const fs::path& saved, const WriteContext& context) {
  auto shadowing = files_shadowing(saved, context.runtime);
  std::erase_if(shadowing, [&](const fs::path& file) { return !replaces_model(saved, file); });
  retire(shadowing, context.runtime);
  if (replaces_model(saved, {})) remove_copy_marker(parent_of(saved), context.runtime);
  report_rivals(saved, context);
}

void publish_file(const fs::path& path, const Metadata& metadata,
                  const std::vector<Outgoing>& tensors, const WriteContext& context) {
  std::error_code ignored;
  if (is_folder(path, context.runtime)) {
    throw Error(ErrorKind::storage, "it is a folder; name a file, or give max_shard_size", EISDIR);
  }
  if (fs::is_other(path, ignored)) fail(ErrorKind::storage, "it is not a regular file");
  const auto draft = begin_draft(parent_of(path), file_name_of(path), context);
  auto shards = split_by_size(tensors, UINT64_MAX, metadata);
  shards[0].path = draft->new_file(path);
  write_shards(shards, context);
  draft->place(shards[0].path, path);
  sync_folder(parent_of(path));
  take_over_folder(path, context);
}

// A folder's name may have any ending too. One that cannot be read counts, and so fails the sweep.
bool is_file(const fs::path& location, const Runtime& runtime) {
  std::error_code ignored;
  return is_url(location) ? !is_folder(location, runtime) : fs::is_regular_file(location, ignored);
}

// The text need not be valid JSON, since a damaged index can still be repaired.
void add_shards_named_in(std::string_view text, const Draft::Names& shards, Draft::Names& named) {
  constexpr std::string_view extension = ".safetensors";
  constexpr std::size_t longest_name = 80;
  for (std::size_t at = 0; (at = text.find(model_shards.stem, at)) != std::string_view::npos;
       ++at) {
    const std::size_t size = text.substr(at, longest_name).find(extension);
    if (size == std::string_view::npos) continue;
    const std::string plain(text.substr(at, size + extension.size()));
    for (const std::string& name : {plain, packed_name(plain)}) {
      if (shards.contains(name)) named.insert(name);
    }
  }
}

// A user may have kept an earlier index under another name, so any JSON file may hold a shard back.
void sweep_shards(const fs::path& folder, Draft& draft, const Runtime& runtime) {
  const auto names = names_if_any(folder, runtime);
  Draft::Names shards;
  for (const std::string& name : names) {
    if (model_shards.generation_of(name)) shards.insert(name);
  }
  Draft::Names live;
  for (const std::string& name : names) {
    if (live.size() == shards.size() || lower_case(name).find(".json") == std::string::npos)
      continue;
    const bool is_index = name == usual_index_name;
    const fs::path path = inside(folder, name);
    if (!is_index && !is_file(path, runtime)) continue;
    const auto store = runtime.open(path);
    if (!is_index && store->traits().size > max_index_size) continue;
    std::string text = read_listing(*store);
    if (is_utf16(text)) std::erase(text, '\0');
    add_shards_named_in(text, shards, live);
  }
  const Draft::Names dead = draft.sift(folder, shards, live);
  if (dead.empty()) return;
  sync_folder(folder);  // or a loss of power could bring back the index that named them
  for (const std::string& name : dead) remove_file(inside(folder, name), runtime);
}

void write_sharded(const fs::path& folder, std::vector<NewShard> shards, std::uint64_t bytes,
                   Draft& draft, const WriteContext& context) {
  const std::string generation = unique_token();
  const auto name_of = [&](std::size_t i) {
    return model_shards.name(generation, i + 1, shards.size());
  };
  const auto path_of = [&](std::size_t i) { return inside(folder, context.file_name(name_of(i))); };
  for (std::size_t i = 0; i < shards.size(); ++i) shards[i].path = draft.new_file(path_of(i));
  write_shards(shards, context);
  ShardIndex index;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    draft.place(shards[i].path, path_of(i));
    auto& names = index[name_of(i)];
    for (const Outgoing* tensor : shards[i].tensors) names.push_back(tensor->info.name);
  }
  draft.commit(inside(folder, usual_index_name), index_text(index, bytes));
  take_over_folder(inside(folder, usual_index_name), context);
}

void publish_sharded(const fs::path& folder, std::uint64_t most, const Metadata& metadata,
                     const std::vector<Outgoing>& tensors, const WriteContext& context) {
  refuse_object(folder, context.runtime);
  make_folders(folder);
  const auto draft = begin_draft(folder, usual_index_name, context);
  draft->between_sweeps([&] { sweep_shards(folder, *draft, context.runtime); },
                        [&] {
                          write_sharded(folder, split_by_size(tensors, most, metadata),
                                        bytes_of(tensors), *draft, context);
                        });
}

std::vector<Outgoing> to_write(const std::map<std::string, Tensor>& tensors, const fs::path& path,
                               const SaveOptions& options) {
  if (options.max_shard_size && tensors.empty()) {
    fail(ErrorKind::argument, "an index needs at least one tensor; leave max_shard_size out");
  }
  if (!options.max_shard_size && file_name_of(path).empty()) {
    fail(ErrorKind::argument, "{}: names a folder; name a file, or give max_shard_size",
         shown(path));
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
