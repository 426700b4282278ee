#include "model/model_reader.hpp"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <set>
#include <unordered_set>

#include "engine/runtime.hpp"
#include "format/shard_index.hpp"
#include "format/torch/dcp.hpp"
#include "format/torch/unpickler.hpp"
#include "model/folder.hpp"
#include "node/memory.hpp"
#include "storage/revisions.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::model {

/// One file of the model. A file that a manifest lists is opened when it is first needed.
class ModelReader::File {
 public:
  explicit File(Shard shard) : shard_(std::move(shard)) {}
  File(bool is_remote, std::function<Shard()> open_listed)
      : is_remote_(is_remote), open_listed_(std::move(open_listed)) {}

  bool is_listed() const { return open_listed_ != nullptr; }

  const Shard& open() {
    if (!is_listed()) return *shard_;
    const std::lock_guard lock(mutex_);
    if (!shard_) shard_ = open_listed_();
    return *shard_;
  }

  bool would_wait_for_server() {
    const std::lock_guard lock(mutex_);
    return !shard_ && is_remote_;
  }

 private:
  const bool is_remote_ = false;
  const std::function<Shard()> open_listed_;
  std::mutex mutex_;
  std::optional<Shard> shard_;
};

namespace {

// The number of the shard that supplies each stored name. The keys are views into the shards.
using ShardNumbers = std::unordered_map<std::string_view, std::size_t>;

// As in transformers, every tensor of a listed shard counts, whether or not the index lists it. Of
// several shards that hold one name, the index's choice wins, or else the last by file name.
ShardNumbers suppliers_of(const format::ShardIndex& index,
                          std::span<const std::optional<Shard>> shards) {
  ShardNumbers suppliers;
  std::unordered_set<std::string_view> chosen;
  std::size_t number = 0;
  for (const auto& [file, names] : index) {
    const std::unordered_set<std::string_view> listed(names.begin(), names.end());
    for (const Shard::Entry& entry : shards[number]->entries) {
      const std::string& name = entry.info.name;
      if (!chosen.contains(name)) suppliers[name] = number;
      if (listed.contains(name)) chosen.insert(name);
    }
    ++number;
  }
  return suppliers;
}

// Opens a file of a manifest. The shard's entries are the listed tiles, in their order.
Shard open_manifest_file(std::unique_ptr<storage::Store> store, const format::Manifest& manifest,
                         const format::Manifest::File& listed, bool verifies) {
  Shard shard(std::move(store), verifies ? Verify::always : Verify::never);
  const auto is_tile = [&](const Shard::Entry& entry, const format::Manifest::Tile& tile) {
    const TensorInfo& whole = manifest.tensors[tile.tensor];
    return entry.info.name == whole.name && entry.info.dtype == whole.dtype &&
           entry.info.shape == tile.box.shape;
  };
  if ((verifies && shard.digest != listed.digest) ||
      !std::ranges::equal(shard.entries, listed.tiles, is_tile)) {
    fail(ErrorKind::checksum,
         "{}: is not the file that the manifest lists; it may be from another checkpoint",
         shard.name());
  }
  return shard;
}

std::vector<storage::Location> locations_of(const Source& source, storage::Backend& backend) {
  if (source.paths().empty()) fail(ErrorKind::argument, "the source is an empty list of files");
  std::vector<storage::Location> locations;
  for (const auto& path : source.paths()) locations.push_back(storage::Location::parse(path));
  return storage::resolve_together(std::move(locations), backend);
}

std::string source_name(const Source& source) {
  const auto& paths = source.paths();
  return (paths.empty() ? "" : storage::Location::redact(paths[0].native())) +
         (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
}

}  // namespace

struct ModelReader::Dcp {
  storage::Location location;  // of the metadata
  std::string version;
  format::torch::DcpMetadata metadata;
  std::shared_ptr<void> unpickler =
      format::torch::keep_unpickler();  // for the files, which open later

  // Call this after opening a file. A save keeps the files' names, and writes the metadata last.
  void check_unchanged(Runtime& runtime) const {
    if (runtime.open(location)->traits().version != version)
      throw storage::changed_error(location.parent().redacted(), "it was saved again");
  }
};

const Shard& ModelReader::Place::shard() const { return file->open(); }

ModelReader::ModelReader(const LoadOptions& options, Runtime* runtime)
    : options_{.dtype = options.dtype,
               .verify = options.verify,
               .require = options.require,
               .engine = runtime == nullptr
                             ? std::optional(engine::engine_or_shared(options.engine))
                             : std::nullopt,
               .progress = options.progress},
      runtime_(runtime == nullptr ? Runtime::of(*options_.engine) : *runtime) {}

ModelReader::ModelReader(const Source& source, const LoadOptions& options) try
    : ModelReader(options, nullptr) {
  name_ = source_name(source);
  const auto scope = preparation_scope(options_);
  add_sources(locations_of(source, runtime_.storage()));
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

ModelReader::ModelReader(const storage::Location& location, Runtime& runtime,
                         const LoadOptions& options) try
    : ModelReader(options, &runtime) {
  name_ = location.redacted();
  add_sources({&location, 1});
} catch (const std::bad_alloc&) {
  throw node::out_of_host_memory(location.redacted());
}

ModelReader::ModelReader(const Source& source, format::TensorIndex index,
                         const LoadOptions& options) try
    : ModelReader(options, nullptr) {
  name_ = source_name(source);
  const auto scope = preparation_scope(options_);
  std::vector<FoundFile> files;
  for (const storage::Location& location : locations_of(source, runtime_.storage()))
    files.push_back({runtime_.storage().resolve(location)});
  add_tensor_index(std::move(files),
                   {.entries = std::move(index.entries), .metadata = std::move(index.metadata)});
  index_names();
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

ModelReader::ModelReader(std::unique_ptr<storage::Store> file, const LoadOptions& options)
    : ModelReader(options, nullptr) {
  name_ = file->traits().name;
  auto index = format::safetensors::index_from_header(read_file_header(*file), name_,
                                                      options_.verify != Verify::never);
  add_shard(Shard(std::move(file), std::move(index), options_.verify));
  index_names();
}

ModelReader::~ModelReader() = default;

void ModelReader::add_sources(std::span<const storage::Location> sources) {
  const auto scope = preparation_scope(options_);
  const auto unpickler = format::torch::keep_unpickler();
  std::vector<std::vector<FoundFile>> found(sources.size());
  for_each_file_at(sources[0], sources.size(),
                   [&](std::size_t i) { found[i] = find_files(sources[i]); });
  if (sources.size() > 1) {
    std::vector<storage::Location> first_files;
    first_files.reserve(found.size());
    for (const auto& files : found) first_files.push_back(files[0].location);
    refuse_unfinished_copies(first_files, runtime_.storage());
  }
  for (auto& files : found) {
    for (FoundFile& file : files) add_file(std::move(file));
  }
  complete_splits();
  index_names();
}

std::vector<ModelReader::FoundFile> ModelReader::find_files(const storage::Location& source) const {
  storage::Backend& storage = runtime_.storage();
  const storage::Location location = storage.resolve(source);
  std::vector<FoundFile> files;
  if (auto store = open_unless_folder(location, storage)) {
    files.push_back({location, std::move(store)});
    return files;
  }
  for (storage::Location& file : model_files_in(location, storage))
    files.push_back({std::move(file)});
  for_each_file_at(location, files.size(),
                   [&](std::size_t i) { files[i].store = runtime_.open(files[i].location); });
  return files;
}

void ModelReader::add_file(FoundFile file) {
  if (!files_.empty()) check_cancelled();
  storage::Store& store = *file.store;
  const storage::Location location = file.location;
  const std::string start = read_start(store);
  if (format::looks_like_manifest(start) || location.name() == format::manifest_name)
    return add_manifest(location, format::parse_manifest(read_listing(store), store.traits().name));
  if (format::looks_like_json(start)) return add_shard_index(location, read_listing(store));
  if (format::torch::looks_like_dcp_metadata(start))
    return add_dcp(location, store.traits().version, probe_of(store, start));

  format::TensorIndex index = read_tensor_index(store, start, options_.verify);
  if (index.split) splits_.emplace_back(location, *index.split);
  std::vector<FoundFile> files;
  files.push_back(std::move(file));
  for (const std::string& name : index.other_files)
    files.push_back({location.parent() / format::confined_name(name, store.traits().name)});
  add_tensor_index(std::move(files), std::move(index));
}

// One shard of a split model stands for all. Shards that the source left out are found by name.
void ModelReader::complete_splits() {
  std::set<std::string> given;
  std::map<std::uint64_t, std::set<std::uint64_t>> numbers_by_count;
  for (const auto& [location, split] : splits_) {
    given.insert(location.redacted());
    numbers_by_count[split.count].insert(split.number);
  }
  for (const auto& [location, split] : std::exchange(splits_, {})) {
    const auto numbered = format::NumberedName::parse(location.name());
    if (!numbered || numbered->count != split.count) {
      if (numbers_by_count[split.count].size() == split.count) continue;
      fail(ErrorKind::format,
           "{}: is shard {} of {}, but its name does not lead to the others; give a list of all",
           location.redacted(), split.number + 1, split.count);
    }
    for (std::uint64_t number = 0; number < split.count; ++number) {
      const storage::Location other = location.parent() / numbered->name(number + 1);
      if (number == split.number || !given.insert(other.redacted()).second) continue;
      add_file({other, runtime_.open(other)});
      if (splits_.empty() || splits_.back().second != format::Split{number, split.count}) {
        fail(ErrorKind::format, "{}: is not shard {} of {}, as its name says", other.redacted(),
             number + 1, split.count);
      }
    }
  }
}

// Gives each file the entries that name it, and opens those that are not open yet.
void ModelReader::add_tensor_index(std::vector<FoundFile> files, format::TensorIndex index) {
  std::vector<format::TensorIndex> by_file(files.size());
  for (format::IndexEntry& entry : index.entries) {
    if (entry.file >= files.size()) {
      fail(ErrorKind::format, "{}: tensor {} is in file number {}, but the last is number {}",
           name_, quote(entry.info.name), entry.file, files.size() - 1);
    }
    if (entry.file > 0) by_file[entry.file].entries.push_back(entry);
  }
  std::erase_if(index.entries, [](const format::IndexEntry& entry) { return entry.file > 0; });
  by_file[0] = std::move(index);
  for_each_file_at(files[0].location, files.size(), [&](std::size_t i) {
    if (!files[i].store) files[i].store = runtime_.open(files[i].location);
  });
  for (std::size_t i = 0; i < files.size(); ++i)
    add_shard(Shard(std::move(files[i].store), std::move(by_file[i]), options_.verify));
}

void ModelReader::add_shard_index(const storage::Location& location, const std::string& text) {
  const format::ShardIndex index = format::parse_index(text, location.redacted());
  const storage::Location folder = location.parent();
  std::vector<FoundFile> files;
  for (const auto& [shard, names] : index) files.push_back({folder / shard});
  try {
    for_each_file_at(location, files.size(), [&](std::size_t i) {
      files[i].store = open_listed_file(files[i].location, runtime_.storage());
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    files.clear();
    // A save may have replaced the model just now.
    if (const std::string now = read_listing(*runtime_.open(location)); now != text)
      return add_shard_index(location, now);
    throw with_message(
        error, fmt::format("{}: a shard is missing: {}", location.redacted(), error.what()));
  }
  // Shards that keep their names from one revision to the next may have been caught in a copy.
  if (!std::ranges::all_of(std::views::keys(index), has_generation))
    refuse_unfinished_copies({&location, 1}, runtime_.storage());
  std::vector<std::optional<Shard>> shards(files.size());
  for_each_file_at(location, files.size(), [&](std::size_t i) {
    if (i > 0) check_cancelled();
    shards[i].emplace(std::move(files[i].store), options_.verify);
  });
  const ShardNumbers suppliers = suppliers_of(index, shards);
  std::size_t number = 0;
  for (const auto& [file, listed] : index) {
    const Shard& shard = add_shard(std::move(*shards[number]), [&](const std::string& name) {
      return suppliers.at(name) == number;
    });
    for (const std::string& name : listed) {
      if (!suppliers.contains(name)) unstored_.emplace(name, &shard);
    }
    ++number;
  }
}

const Shard& ModelReader::add_shard(Shard opened,
                                    const std::function<bool(const std::string&)>& is_used) {
  for (auto& [key, make_text] : std::exchange(opened.late_metadata, {})) {
    if (!metadata_ || !metadata_->contains(key)) late_metadata_[key] = std::move(make_text);
  }
  if (opened.metadata) add_metadata(std::move(*opened.metadata));
  opened.store->share_version(second_read_);
  File& file = *files_.emplace_back(std::make_unique<File>(std::move(opened)));
  const Shard& shard = file.open();
  unlisted_shards_.push_back(&shard);
  for (std::size_t i = 0; i < shard.entries.size(); ++i) {
    if (is_used && !is_used(shard.entries[i].info.name)) continue;
    if (const auto fault = shard.faults.find(shard.entries[i].info.name);
        fault != shard.faults.end())
      faults_.insert(*fault);
    tensors_.push_back(shard.entries[i].info);
    places_.push_back({&file, i});
    place_bounds_.push_back(places_.size());
  }
  return shard;
}

void ModelReader::add_manifest(const storage::Location& location, format::Manifest parsed) {
  format::Manifest& manifest = manifests_.emplace_back(std::move(parsed));
  add_tiles(location.parent(), manifest, [this, &manifest](auto store, std::size_t number) {
    return open_manifest_file(std::move(store), manifest, manifest.files[number],
                              options_.verify != Verify::never);
  });
  if (!manifest.metadata.empty()) add_metadata(std::move(manifest.metadata));
}

void ModelReader::add_dcp(const storage::Location& location, const std::string& version,
                          const format::FileProbe& file) {
  const Dcp& dcp = *dcps_.emplace_back(
      std::make_unique<Dcp>(Dcp{location, version, format::torch::parse_dcp_metadata(file)}));
  faults_.insert(dcp.metadata.faults.begin(), dcp.metadata.faults.end());
  add_tiles(location.parent(), dcp.metadata.manifest, [this, &dcp](auto store, std::size_t number) {
    dcp.check_unchanged(runtime_);
    auto index = format::torch::parse_dcp_file(probe_of(*store, {}), dcp.metadata, number);
    return Shard(std::move(store), std::move(index), options_.verify);
  });
}

void ModelReader::add_tiles(const storage::Location& folder, const format::Manifest& manifest,
                            const ParseListed& parse) {
  std::vector<std::vector<Place>> places(manifest.tensors.size());
  std::vector<std::size_t> order;
  for (std::size_t number = 0; number < manifest.files.size(); ++number) {
    const format::Manifest::File& listed = manifest.files[number];
    const auto open = [this, parse, number, location = folder / listed.name] {
      auto store = open_listed_file(location, runtime_.storage());
      store->share_version(second_read_);
      return parse(std::move(store), number);
    };
    File& file = *files_.emplace_back(std::make_unique<File>(folder.is_remote(), open));
    for (std::size_t i = 0; i < listed.tiles.size(); ++i) {
      const auto& [tensor, box] = listed.tiles[i];
      if (places[tensor].empty()) order.push_back(tensor);
      const bool is_whole = box.shape == manifest.tensors[tensor].shape;
      places[tensor].push_back({&file, i, is_whole ? nullptr : &box});
    }
  }
  for (const std::size_t tensor : order) {
    tensors_.push_back(manifest.tensors[tensor]);
    places_.insert(places_.end(), places[tensor].begin(), places[tensor].end());
    place_bounds_.push_back(places_.size());
  }
}

void ModelReader::add_metadata(Metadata metadata) {
  (metadata_ ? *metadata_ : metadata_.emplace()).merge(metadata);
}

const std::optional<Metadata>& ModelReader::metadata() const {
  std::call_once(has_late_metadata_, [&] {
    for (const auto& [key, make_text] : late_metadata_) metadata_->at(key) = make_text();
    late_metadata_.clear();
  });
  return metadata_;
}

// The last step of opening.
void ModelReader::index_names() {
  by_name_.reserve(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    check_cancelled_sometimes(i);
    const auto [first, added] = by_name_.emplace(tensors_[i].name, i);
    if (added) continue;
    const Shard& one = places(first->second)[0].shard();
    const Shard& other = places(i)[0].shard();
    if (&one == &other)
      fail(ErrorKind::format, "{}: has two tensors named {}", one.name(), quote(tensors_[i].name));
    fail(ErrorKind::format,
         "tensor {} is in both {} and {}; give the files of one model, or its index",
         quote(tensors_[i].name), one.name(), other.name());
  }
  describe(report_builder());
}

std::span<const ModelReader::Place> ModelReader::places(std::size_t tensor) const {
  const std::size_t first = place_bounds_[tensor];
  return std::span(places_).subspan(first, place_bounds_[tensor + 1] - first);
}

std::optional<std::size_t> ModelReader::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t ModelReader::index_of(std::string_view name) const {
  if (const auto index = find(name)) return *index;
  refuse_unstored(name);
  fail(ErrorKind::argument, "{}: has no tensor named {}", name_, quote(name));
}

void ModelReader::refuse_unstored(std::string_view name) const {
  const auto listed = unstored_.find(name);
  if (listed == unstored_.end() || find(name)) return;
  fail(ErrorKind::format,
       "{}: lacks tensor {}, which the index places there; the two may be from different revisions",
       listed->second->name(), quote(name));
}

const std::string* ModelReader::fault_of(std::string_view name) const {
  const auto found = faults_.find(name);
  return found == faults_.end() ? nullptr : &found->second;
}

void ModelReader::refuse_unreadable(std::string_view name) const {
  if (const std::string* fault = fault_of(name))
    fail_unreadable(places(index_of(name))[0].shard().name(), name, *fault);
}

const format::torch::DcpMetadata* ModelReader::dcp() const {
  return dcps_.empty() ? nullptr : &dcps_[0]->metadata;
}

std::string ModelReader::read_dcp_value(const std::string& name) const {
  const auto& [file, archive] = dcps_.at(0)->metadata.values.at(name);
  const auto store = runtime_.open(dcps_[0]->location.parent() / file);
  dcps_[0]->check_unchanged(runtime_);
  store->share_version(second_read_);
  const std::uint64_t size = store->traits().size;
  if (archive.end() > size)
    format::fail_truncated(store->traits().name, size, archive.end() - size, false);
  std::string value = read_text(*store, archive.offset, archive.size);
  second_read_->confirm();
  return value;
}

void ModelReader::open_all() const {
  std::vector<File*> listed;
  for (const auto& file : files_) {
    if (file->is_listed()) listed.push_back(file.get());
  }
  open_files(listed);
}

void ModelReader::open(std::span<const Place* const> places) const {
  std::unordered_set<const File*> seen;
  std::vector<File*> listed;
  for (const Place* place : places) {
    if (place->file->is_listed() && seen.insert(place->file).second) listed.push_back(place->file);
  }
  open_files(listed);
}

void ModelReader::open_files(std::span<File* const> files) const {
  const auto scope = preparation_scope(options_);
  storage::for_each_file(std::ranges::any_of(files, &File::would_wait_for_server), files.size(),
                         [&](std::size_t i) { files[i]->open(); });
}

std::vector<const Shard*> ModelReader::shards() const {
  open_all();
  std::vector<const Shard*> all;
  all.reserve(files_.size());
  for (const auto& file : files_) all.push_back(&file->open());
  return all;
}

std::uint32_t ModelReader::fingerprint() const {
  std::vector<std::string> samples(unlisted_shards_.size());
  const bool is_remote = !samples.empty() && unlisted_shards_[0]->store->remote() != nullptr;
  storage::for_each_file(is_remote, samples.size(), [&](std::size_t i) {
    storage::Store& store = *unlisted_shards_[i]->store;
    const std::uint64_t size = store.traits().size;
    const std::uint64_t each = std::min(size, 4 * KiB);
    // The first sample holds the digest of a file that has checksums.
    for (const std::uint64_t offset : {std::uint64_t{0}, (size - each) / 2, size - each})
      samples[i] += read_text(store, offset, each);
    if (unlisted_shards_[i]->is_checked()) return;
    // Samples cannot tell a model from one that differs in a few tensors.
    samples[i] += store.remote() != nullptr
                      ? store.traits().name + store.traits().version
                      : storage::Location::local(store.traits().name).canonical().text();
  });
  std::string all;
  for (const std::string& sample : samples) all += sample;
  for (const format::Manifest& manifest : manifests_) {
    for (const format::Manifest::File& file : manifest.files) all += file.digest;
  }
  for (const auto& dcp : dcps_) {
    for (const format::Manifest::File& file : dcp->metadata.manifest.files) all += file.digest;
  }
  return crc32c(std::as_bytes(std::span(all)));
}

void ModelReader::expect_only(std::size_t tensor) {
  second_read_->expect([this, tensor](const std::string& name) {
    std::vector<Extent> extents;
    for (const Place& place : places(tensor)) {
      if (const Shard& shard = place.shard(); shard.name() == name)
        extents.push_back(shard.entries[place.entry].extent);
    }
    return extents;
  });
}

// A file that a manifest lists does not open without valid checksums, so it need not be asked.
void ModelReader::describe(engine::ReportBuilder& report_builder) const {
  report_builder.verified(options_.verify != Verify::never && dcps_.empty() &&
                          std::ranges::all_of(unlisted_shards_, &Shard::is_checked));
  const auto stale = std::ranges::find(unlisted_shards_, true, &Shard::is_stale);
  if (stale != unlisted_shards_.end()) report_builder.fallback((*stale)->stale_reason());
}

Report ModelReader::report() const {
  describe(report_builder());  // again, for a forked child
  return report_builder().report();
}

CancelScope preparation_scope(const LoadOptions& options) {
  std::function<void()> check;
  if (options.progress) check = [&options] { options.progress(0, 0); };
  return CancelScope(std::move(check));
}

Error out_of_memory_for(const Source& source) {
  return node::out_of_host_memory(
      source.paths().empty() ? "" : storage::Location::redact(source.paths()[0].native()));
}

}  // namespace headrace::model
