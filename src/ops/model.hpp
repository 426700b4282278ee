#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "listed_shard.hpp"
#include "objects.hpp"

namespace headrace {

/// An opened source. Tensors are numbered in file order. Every header is checked at once, but a
/// checkpoint's when they are needed.
class Model {
 public:
  using File = std::variant<const Shard*, ListedShard*>;

  /// Where a tensor lies, or one piece of it.
  struct Place {
    File file;
    std::size_t entry = 0;
    const Box* box = nullptr;  ///< Null for the whole.

    /// May open it, and so throw.
    const Shard& shard() const;
  };

  /// The runtime must outlive it.
  Model(const Source& source, const Runtime& runtime, const LoadOptions& options);

  /// The source, as messages name it.
  const std::string& name() const { return name_; }
  /// Of its first file, and pinned if it is a URL.
  const std::filesystem::path& folder() const { return folder_; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  std::span<const Place> places(std::size_t tensor) const;
  const std::optional<Metadata>& metadata() const { return metadata_; }

  /// Checks the headers that have not been needed yet.
  void open_all() const;
  /// The same for the files of these places, side by side where they are remote.
  void open(std::span<const Place* const> places) const;
  /// Every file that holds tensors. It opens them.
  std::vector<const Shard*> shards() const;
  /// Tells a job's report whether what it reads is verified, and why not.
  void describe(Tally& tally) const;
  /// A checksum of the manifests, of samples of the other files, and of the locations of those that
  /// have no checksums.
  std::uint32_t fingerprint() const;
  /// Tells the options' `progress` that no byte has moved yet.
  const Poll& poll() const { return poll_; }

  std::optional<std::size_t> find(std::string_view name) const;
  /// Throws if no tensor has that name.
  std::size_t index_of(std::string_view name) const;
  /// Throws if an index lists the name and no shard holds it. Call it for a name that the user
  /// asked for.
  void refuse_unstored(std::string_view name) const;

 private:
  struct OpenedFile {
    std::filesystem::path path;
    std::unique_ptr<Store> store;
  };

  std::vector<OpenedFile> open_files_of(const std::filesystem::path& given) const;
  void open_listed(std::span<ListedShard* const> shards) const;
  void add_file(OpenedFile file);
  void add_indexed(const std::filesystem::path& path, const std::string& text);
  /// Takes the tensors for which `is_used` holds, or all of them.
  void add_shard(Shard opened, const std::function<bool(const std::string&)>& is_used = nullptr);
  void add_checkpoint(const std::filesystem::path& path, Manifest parsed);
  void merge(Metadata metadata);

  const Runtime& runtime_;
  const Verify verify_;
  const Poll poll_;
  std::string name_;
  std::filesystem::path folder_;
  std::vector<File> files_;
  std::deque<Shard> shards_;
  std::deque<Manifest> manifests_;
  mutable std::deque<ListedShard> listed_;
  std::vector<TensorInfo> tensors_;
  std::vector<Place> places_;
  std::vector<std::size_t> place_bounds_{0};  // a tensor's places lie between two of these
  std::optional<Metadata> metadata_;
  /// Names that an index lists and its shards lack, each with the file that should hold it.
  std::map<std::string, const Shard*, std::less<>> unstored_;
  std::unordered_map<std::string_view, std::size_t> by_name_;  // views into tensors_
};

/// The error for a std::bad_alloc in a job that reads `source`.
Error out_of_memory_for(const Source& source);

}  // namespace headrace
