#include "model.hpp"

#include <algorithm>
#include <unordered_set>

#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "location.hpp"
#include "sniff.hpp"

namespace headrace {

namespace fs = std::filesystem;

const Shard& Model::Place::shard() const {
  auto* const* listed = std::get_if<ListedShard*>(&file);
  return listed != nullptr ? (*listed)->open() : *std::get<const Shard*>(file);
}

Model::Model(const Source& source, const Runtime& runtime, const LoadOptions& options)
    : runtime_(runtime), verify_(options.verify), poll_([progress = options.progress] {
        if (progress) progress(0, 0);
      }) {
  const auto& paths = source.paths();
  if (paths.empty()) fail(ErrorKind::argument, "the source is an empty list of files");
  name_ =
      paths[0].string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
  for (const fs::path& path : paths) {
    check_path(path.string());
    if (std::error_code ignored; fs::is_directory(path, ignored)) {
      for (const fs::path& file : model_files_in(path)) add_file(file);
    } else {
      add_file(path);
    }
  }
  by_name_.reserve(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    poll_sometimes(poll_, i);
    const auto [first, added] = by_name_.emplace(tensors_[i].name, i);
    if (added) continue;
    fail(ErrorKind::format,
         "tensor {} is in both {} and {}; give the files of one model, or its index",
         quote(tensors_[i].name), places(first->second)[0].shard().name(),
         places(i)[0].shard().name());
  }
}

std::span<const Model::Place> Model::places(std::size_t tensor) const {
  const std::size_t first = place_bounds_[tensor];
  return std::span(places_).subspan(first, place_bounds_[tensor + 1] - first);
}

void Model::open_all() const {
  for (ListedShard& shard : listed_) shard.open();
}

void Model::describe(Tally& tally) const {
  const auto has_checksums = [](const Shard& shard) { return shard.checksums.has_value(); };
  tally.verified(verify_ != Verify::never && std::ranges::all_of(shards_, has_checksums));
  const auto stale = std::ranges::find(shards_, true, &Shard::is_stale);
  if (stale == shards_.end()) return;
  tally.fallback({"stale_checksums",
                  fmt::format("The header of {} does not match its digest, so the file is not "
                              "verified. Another program rewrote it, or it is damaged.",
                              stale->name()),
                  "If it is sound, save it again with Headrace."});
}

std::optional<std::size_t> Model::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t Model::index_of(std::string_view name) const {
  if (const auto index = find(name)) return *index;
  fail(ErrorKind::argument, "{}: has no tensor named {}", name_, quote(name));
}

void Model::add_file(const fs::path& path) {
  if (!files_.empty()) poll_();
  auto store = runtime_.open(path);
  const std::string start = read_start(*store);
  if (looks_like_manifest(start) || path.filename() == manifest_name) {
    return add_checkpoint(path, parse_manifest(read_listing(*store), path.string()));
  }
  if (looks_like_json(start)) return add_indexed(path, read_listing(*store));
  add_shard(Shard(std::move(store), verify_, poll_), nullptr);
}

void Model::add_indexed(const fs::path& path, const std::string& text) {
  const ShardIndex index = parse_index(text, path.string());
  std::vector<std::unique_ptr<Store>> stores;
  try {
    for (const auto& [shard, names] : index) {
      stores.push_back(runtime_.open(path.parent_path() / shard));
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    stores.clear();
    // A save may have replaced the model just now.
    if (const std::string now = read_listing(*runtime_.open(path)); now != text) {
      return add_indexed(path, now);
    }
    throw Error(error.kind(),
                fmt::format("{}: a shard is missing: {}", path.string(), error.what()),
                error.system_error());
  }
  auto store = stores.begin();
  for (const auto& [shard, names] : index) {
    if (store != stores.begin()) poll_();
    add_shard(Shard(std::move(*store++), verify_, poll_), &names);
  }
}

void Model::add_shard(Shard opened, const std::vector<std::string>* only) {
  Shard& shard = shards_.emplace_back(std::move(opened));
  std::unordered_set<std::string_view> wanted;
  if (only != nullptr) wanted.insert(only->begin(), only->end());
  for (std::size_t i = 0; i < shard.entries.size(); ++i) {
    if (only != nullptr && wanted.erase(shard.entries[i].info.name) == 0) continue;
    tensors_.push_back(std::move(shard.entries[i].info));
    places_.push_back({&shard, i});
    place_bounds_.push_back(places_.size());
  }
  if (!wanted.empty()) {
    fail(ErrorKind::format,
         "{}: lacks tensor {}, which the index places there; the two may be from different "
         "revisions",
         shard.name(), quote(std::ranges::min(wanted)));
  }
  if (shard.metadata) merge(std::move(*shard.metadata));
  files_.emplace_back(shard.name());
}

void Model::add_checkpoint(const fs::path& path, Manifest parsed) {
  Manifest& manifest = manifests_.emplace_back(std::move(parsed));
  std::vector<std::vector<Place>> places(manifest.tensors.size());
  std::vector<std::size_t> order;
  for (const Manifest::File& file : manifest.files) {
    files_.push_back(path.parent_path() / file.name);
    ListedShard& shard = listed_.emplace_back(runtime_, files_.back(), manifest, file, verify_);
    for (std::size_t i = 0; i < file.parts.size(); ++i) {
      const auto& [tensor, box] = file.parts[i];
      if (places[tensor].empty()) order.push_back(tensor);
      const bool is_whole = box.shape == manifest.tensors[tensor].shape;
      places[tensor].push_back({&shard, i, is_whole ? nullptr : &box});
    }
  }
  for (const std::size_t tensor : order) {
    tensors_.push_back(manifest.tensors[tensor]);
    places_.insert(places_.end(), places[tensor].begin(), places[tensor].end());
    place_bounds_.push_back(places_.size());
  }
  if (!manifest.metadata.empty()) merge(std::move(manifest.metadata));
}

void Model::merge(Metadata metadata) {
  (metadata_ ? *metadata_ : metadata_.emplace()).merge(metadata);
}

}  // namespace headrace
