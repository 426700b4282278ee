#include "model.hpp"

#include <algorithm>
#include <unordered_set>

#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "location.hpp"
#include "sniff.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

std::string read_text(Store& store, std::uint64_t offset, std::uint64_t size) {
  std::string text(size, '\0');
  store.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_start(Store& store) {
  return read_text(store, 0, std::min<std::uint64_t>(store.traits().size, sniff_size));
}

void keep_only(std::vector<StoredTensor>& tensors, const std::vector<std::string>& names,
               std::string_view file) {
  std::unordered_set<std::string_view> wanted(names.begin(), names.end());
  std::erase_if(tensors,
                [&](const StoredTensor& tensor) { return wanted.erase(tensor.info.name) == 0; });
  if (wanted.empty()) return;
  fail(ErrorKind::format,
       "{}: lacks tensor {}, which the index places there; the two may be from different revisions",
       file, quote(std::ranges::min(wanted)));
}

}  // namespace

Model::Model(const Source& source, const Runtime& runtime, const LoadOptions& options)
    : poll_([progress = options.progress] {
        if (progress) progress(0, 0);
      }) {
  const auto& paths = source.paths();
  if (paths.empty()) fail(ErrorKind::argument, "the source is an empty list of files");
  name_ =
      paths[0].string() + (paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "");
  for (const fs::path& path : paths) {
    check_path(path.string());
    if (std::error_code ignored; fs::is_directory(path, ignored)) {
      for (const fs::path& file : model_files_in(path)) add_file(file, runtime);
    } else {
      add_file(path, runtime);
    }
  }
  by_name_.reserve(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    poll_sometimes(poll_, i);
    const auto [first, added] = by_name_.emplace(tensors_[i].name, i);
    if (added) continue;
    fail(ErrorKind::format,
         "tensor {} is in both {} and {}; give the files of one model, or its index",
         quote(tensors_[i].name), places_[first->second].store->traits().name,
         places_[i].store->traits().name);
  }
  if (options.verify == Verify::always) {
    fail(ErrorKind::format, "{}: has no checksums, so it cannot be verified", name_);
  }
}

std::optional<std::size_t> Model::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t Model::index_of(std::string_view name) const {
  if (const auto index = find(name)) return *index;
  fail(ErrorKind::argument, "{}: has no tensor named {}", name_, quote(name));
}

void Model::add_file(const fs::path& path, const Runtime& runtime) {
  auto store = runtime.open(path);
  if (looks_like_json(read_start(*store))) return add_shards(path, *store, runtime);
  add_tensors(path, std::move(store), nullptr);
}

void Model::add_shards(const fs::path& index_path, Store& index, const Runtime& runtime) {
  const std::uint64_t size = index.traits().size;
  if (size > max_index_size) {
    fail(ErrorKind::format, "{}: is {} bytes of JSON, and an index may be at most {}",
         index_path.string(), size, max_index_size);
  }
  for (const auto& [shard, names] : parse_index(read_text(index, 0, size), index_path.string())) {
    const fs::path path = index_path.parent_path() / shard;
    try {
      add_tensors(path, runtime.open(path), &names);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::not_found) throw;
      throw Error(error.kind(),
                  fmt::format("{}: a shard is missing: {}", index_path.string(), error.what()),
                  error.system_error());
    }
  }
}

void Model::add_tensors(const fs::path& path, std::unique_ptr<Store> store,
                        const std::vector<std::string>* only) {
  if (!files_.empty()) poll_();
  const StoreTraits& file = store->traits();
  const std::uint64_t size = header_size(read_start(*store), file.size, file.name);
  const std::uint64_t data_start = length_prefix_size + size;
  Header header = parse_header(read_text(*store, length_prefix_size, size), file.size - data_start,
                               file.name, poll_);
  if (only != nullptr) keep_only(header.tensors, *only, file.name);
  for (StoredTensor& tensor : header.tensors) {
    tensors_.push_back(std::move(tensor.info));
    places_.push_back({store.get(), data_start + tensor.begin});
  }
  if (header.metadata) (metadata_ ? *metadata_ : metadata_.emplace()).merge(*header.metadata);
  files_.push_back(path);
  stores_.push_back(std::move(store));
}

}  // namespace headrace
