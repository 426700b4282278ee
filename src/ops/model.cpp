#include "model.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "crc32c.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "headrace/detail/memory.hpp"
#include "index.hpp"
#include "sniff.hpp"

namespace headrace {

namespace fs = std::filesystem;

namespace {

// The shard that supplies each stored name. The keys are views into the shards' entries.
using Holders = std::unordered_map<std::string_view, std::size_t>;

// As in transformers, every tensor of a listed shard counts, whether or not the index lists it. Of
// several shards that hold one name, the index's choice wins, or else the last by file name.
Holders holders_of(const ShardIndex& index, std::span<const std::optional<Shard>> shards) {
  Holders holders;
  std::unordered_set<std::string_view> chosen;
  std::size_t number = 0;
  for (const auto& [file, names] : index) {
    const std::unordered_set<std::string_view> listed(names.begin(), names.end());
    for (const Shard::Entry& entry : shards[number]->entries) {
      const std::string& name = entry.info.name;
      if (!chosen.contains(name)) holders[name] = number;
      if (listed.contains(name)) chosen.insert(name);
    }
    ++number;
  }
  return holders;
}

}  // namespace

Error out_of_memory_for(const Source& source) {
  return detail::out_of_host_memory(source.paths().empty() ? "" : shown(source.paths()[0]));
}

const Shard& Model::Place::shard() const {
  auto* const* listed = std::get_if<ListedShard*>(&file);
  return listed != nullptr ? (*listed)->open() : *std::get<const Shard*>(file);
}

Model::Model(const Source& source, const Runtime& runtime, const LoadOptions& options) try
    : runtime_(runtime), verify_(options.verify), poll_([progress = options.progress] {
        if (progress) progress(0, 0);
      }) {
  const auto& paths = source.paths();
  if (paths.empty()) fail(ErrorKind::argument, "the source is an empty list of files");
  const PollScope scope(poll_);
  std::vector<std::vector<OpenedFile>> found(paths.size());
  for_each_file(is_url(paths[0]), paths.size(),
                [&](std::size_t i) { found[i] = open_files_of(paths[i]); });
  name_ = shown(paths[0]) + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
  folder_ = parent_of(found[0][0].path);
  if (paths.size() > 1) {
    std::vector<fs::path> named;
    for (const auto& files : found) named.push_back(files[0].path);
    refuse_unfinished_copies(named, runtime_);
  }
  for (auto& files : found) {
    for (OpenedFile& file : files) add_file(std::move(file));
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
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

std::span<const Model::Place> Model::places(std::size_t tensor) const {
  const std::size_t first = place_bounds_[tensor];
  return std::span(places_).subspan(first, place_bounds_[tensor + 1] - first);
}

void Model::open_all() const {
  std::vector<ListedShard*> all;
  all.reserve(listed_.size());
  for (ListedShard& shard : listed_) all.push_back(&shard);
  open_listed(all);
}

void Model::open(std::span<const Place* const> places) const {
  std::unordered_set<const ListedShard*> seen;
  std::vector<ListedShard*> shards;
  for (const Place* place : places) {
    auto* const* listed = std::get_if<ListedShard*>(&place->file);
    if (listed != nullptr && seen.insert(*listed).second) shards.push_back(*listed);
  }
  open_listed(shards);
}

void Model::open_listed(std::span<ListedShard* const> shards) const {
  const PollScope scope(poll_);
  for_each_file(std::ranges::any_of(shards, &ListedShard::is_far), shards.size(),
                [&](std::size_t i) { shards[i]->open(); });
}

std::vector<const Shard*> Model::shards() const {
  open_all();
  std::vector<const Shard*> all;
  all.reserve(files_.size());
  for (const File& file : files_) all.push_back(&Place{file}.shard());
  return all;
}

void Model::describe(Tally& tally) const {
  tally.verified(verify_ != Verify::never && std::ranges::all_of(shards_, &Shard::is_checked));
  const auto stale = std::ranges::find(shards_, true, &Shard::is_stale);
  if (stale != shards_.end()) tally.fallback(stale->staleness());
}

std::uint32_t Model::fingerprint() const {
  std::vector<std::string> samples(shards_.size());
  for_each_file(is_url(folder_), shards_.size(), [&](std::size_t i) {
    Store& store = *shards_[i].store;
    const std::uint64_t size = store.traits().size;
    const std::uint64_t each = std::min(size, 4 * KiB);
    // The first holds the digest of a file that has checksums.
    for (const std::uint64_t offset : {std::uint64_t{0}, (size - each) / 2, size - each})
      samples[i] += read_text(store, offset, each);
    if (shards_[i].is_checked()) return;
    // Samples cannot tell a model from one that differs in a few tensors.
    std::error_code ignored;
    samples[i] += store.remote() != nullptr ? store.traits().name + store.traits().version
                                            : fs::canonical(store.traits().name, ignored).string();
  });
  std::string all;
  for (const std::string& sample : samples) all += sample;
  for (const Manifest& manifest : manifests_) {
    for (const Manifest::File& file : manifest.files) all += file.digest;
  }
  return crc32c(std::as_bytes(std::span(all)));
}

std::optional<std::size_t> Model::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t Model::index_of(std::string_view name) const {
  if (const auto index = find(name)) return *index;
  refuse_unstored(name);
  fail(ErrorKind::argument, "{}: has no tensor named {}", name_, quote(name));
}

void Model::refuse_unstored(std::string_view name) const {
  const auto listed = unstored_.find(name);
  if (listed == unstored_.end() || find(name)) return;
  fail(ErrorKind::format,
       "{}: lacks tensor {}, which the index places there; the two may be from different revisions",
       listed->second->name(), quote(name));
}

std::vector<Model::OpenedFile> Model::open_files_of(const fs::path& given) const {
  const fs::path location = pinned(given, runtime_);
  std::vector<OpenedFile> files;
  if (auto store = open_unless_folder(location, runtime_)) {
    files.push_back({location, std::move(store)});
    return files;
  }
  for (fs::path& path : model_files_in(location, runtime_)) files.push_back({std::move(path)});
  for_each_file(is_url(location), files.size(),
                [&](std::size_t i) { files[i].store = runtime_.open(files[i].path); });
  return files;
}

void Model::add_file(OpenedFile file) {
  if (!files_.empty()) poll_();
  auto& [path, store] = file;
  const std::string start = read_start(*store);
  if (looks_like_manifest(start) || file_name_of(path) == manifest_name) {
    return add_checkpoint(path, parse_manifest(read_listing(*store), store->traits().name));
  }
  if (looks_like_json(start)) return add_indexed(path, read_listing(*store));
  add_shard(Shard(std::move(store), verify_, poll_));
}

void Model::add_indexed(const fs::path& path, const std::string& text) {
  const ShardIndex index = parse_index(text, shown(path));
  std::vector<OpenedFile> files;
  for (const auto& [shard, names] : index) files.push_back({inside(parent_of(path), shard)});
  try {
    for_each_file(is_url(path), files.size(), [&](std::size_t i) {
      files[i].store = open_listed_file(files[i].path, runtime_);
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    files.clear();
    // A save may have replaced the model just now.
    if (const std::string now = read_listing(*runtime_.open(path)); now != text) {
      return add_indexed(path, now);
    }
    throw Error(error.kind(), fmt::format("{}: a shard is missing: {}", shown(path), error.what()),
                error.system_error());
  }
  // Shards that keep their names from one revision to the next may have been caught in a copy.
  if (!std::ranges::all_of(std::views::keys(index), has_generation))
    refuse_unfinished_copies({&path, 1}, runtime_);
  std::vector<std::optional<Shard>> shards(files.size());
  for_each_file(is_url(path), files.size(), [&](std::size_t i) {
    if (i > 0) PollScope::poll();
    shards[i].emplace(std::move(files[i].store), verify_, PollScope::poll);
  });
  const Holders holders = holders_of(index, shards);
  std::size_t number = 0;
  for (const auto& [file, listed] : index) {
    add_shard(std::move(*shards[number]),
              [&](const std::string& name) { return holders.at(name) == number; });
    for (const std::string& name : listed) {
      if (!holders.contains(name)) unstored_.emplace(name, &shards_.back());
    }
    ++number;
  }
}

void Model::add_shard(Shard opened, const std::function<bool(const std::string&)>& is_used) {
  Shard& shard = shards_.emplace_back(std::move(opened));
  for (std::size_t i = 0; i < shard.entries.size(); ++i) {
    if (is_used && !is_used(shard.entries[i].info.name)) continue;
    tensors_.push_back(shard.entries[i].info);
    places_.push_back({&shard, i});
    place_bounds_.push_back(places_.size());
  }
  if (shard.metadata) merge(std::move(*shard.metadata));
  files_.emplace_back(&shard);
}

void Model::add_checkpoint(const fs::path& path, Manifest parsed) {
  Manifest& manifest = manifests_.emplace_back(std::move(parsed));
  std::vector<std::vector<Place>> places(manifest.tensors.size());
  std::vector<std::size_t> order;
  for (const Manifest::File& file : manifest.files) {
    const fs::path location = inside(parent_of(path), file.name);
    ListedShard& shard = listed_.emplace_back(runtime_, location, manifest, file, verify_);
    files_.emplace_back(&shard);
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
