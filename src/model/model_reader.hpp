// ModelReader: the one type for an opened model.
//
// A load opens a ModelReader, which finds the files (folder.hpp) and turns each into a Shard
// (shard.hpp). It then makes a Selection of the tensors (selection.hpp), and a TensorRead moves
// those through the engine (tensor_read.hpp). jobs.hpp has the blocking jobs on an open reader, and
// pending_read.hpp and prefetch.hpp have the reads that run in the background.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <ranges>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/report_builder.hpp"
#include "format/manifest.hpp"
#include "model/shard.hpp"
#include "storage/location.hpp"
#include "storage/second_read.hpp"
#include "util/fork.hpp"

namespace headrace {

class Runtime;

namespace format::torch {

struct DcpMetadata;

}  // namespace format::torch

}  // namespace headrace

namespace headrace::model {

/// Tensors are numbered in file order. Every header is checked by the constructor, except those of
/// a checkpoint, whose files are opened when first needed, since a rank needs few of them.
///
/// Thread-safe. The reader keeps to one version of its files, and a read fails if one has changed.
/// The reader must outlive every read that was started on it.
class ModelReader {
  class File;

 public:
  /// Where a tensor is stored, or one tile of it.
  struct Place {
    File* file = nullptr;
    std::size_t entry = 0;             ///< An index into the shard's entries.
    const format::Box* box = nullptr;  ///< The tile. Null for the whole tensor.

    /// Opens the file if it is not open yet, so it may throw.
    const Shard& shard() const;
  };

  /// Opens a source. The reader keeps the options `engine`, `verify`, `require`, `dtype` and
  /// `progress`.
  ModelReader(const Source& source, const LoadOptions& options);
  /// Opens files whose index the caller supplies. `IndexEntry::file` numbers the source's paths.
  /// Of the index, only `entries` and `metadata` count. Throws if an entry is not within its file.
  ModelReader(const Source& source, format::TensorIndex index, const LoadOptions& options);
  /// Opens a file or a folder on a runtime, which must outlive it. The option `engine` is ignored.
  ModelReader(const storage::Location& location, Runtime& runtime, const LoadOptions& options);
  /// Opens one safetensors file, packed or not, such as bytes in memory. It opens no other file and
  /// reads no pickle.
  ModelReader(std::unique_ptr<storage::Store> file, const LoadOptions& options);
  ModelReader(const ModelReader&) = delete;
  ModelReader& operator=(const ModelReader&) = delete;
  ~ModelReader();

  /// The source, as messages name it.
  const std::string& name() const { return name_; }
  const LoadOptions& options() const { return options_; }
  Runtime& runtime() const { return runtime_; }

  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  std::span<const Place> places(std::size_t tensor) const;
  /// Unset if no file has any. Where files disagree on a key, the first wins. For a GGUF file with
  /// a tokenizer, the first call takes some tens of milliseconds.
  const std::optional<Metadata>& metadata() const;

  std::optional<std::size_t> find(std::string_view name) const;
  /// Throws if no tensor has that name.
  std::size_t index_of(std::string_view name) const;
  /// Throws if a shard index lists the name and no shard holds it. Call it for a name that the user
  /// asked for.
  void refuse_unstored(std::string_view name) const;
  /// The names for which `refuse_unstored` may throw.
  auto unstored_names() const { return std::views::keys(unstored_); }
  /// Why a tensor cannot be read, such as "is sparse", or else null. The dtype and the shape that
  /// `tensors` gives for it mean nothing. A tile of a DCP checkpoint may show a fault only when it
  /// is read.
  const std::string* fault_of(std::string_view name) const;
  /// Throws if the tensor has a fault.
  void refuse_unreadable(std::string_view name) const;

  /// Null unless the source is a checkpoint that PyTorch's FileSystemWriter wrote.
  const format::torch::DcpMetadata* dcp() const;
  /// The bytes of one of that checkpoint's values, which are not unpickled.
  std::string read_dcp_value(const std::string& name) const;

  /// Opens and checks the files that have not been needed yet, in parallel if they are remote.
  void open_all() const;
  /// The same for the files of these places only.
  void open(std::span<const Place* const> places) const;
  /// Every file that holds tensors. It calls `open_all`.
  std::vector<const Shard*> shards() const;

  /// A checksum that is equal for one source, and for copies of it that have checksums. It covers
  /// the manifests, samples of the other files, and the locations of those without checksums.
  std::uint32_t fingerprint() const;

  /// Says that no other tensor will be read, which can save downloads. Call it before any read.
  void expect_only(std::size_t tensor);

  /// Tells a report whether reads of this model are verified, and if not, why.
  void describe(engine::ReportBuilder& report_builder) const;
  /// Counts the reads that have no report of their own. A forked child starts a new one.
  engine::ReportBuilder& report_builder() const { return report_builder_.get(); }
  /// What `report_builder` has counted, and the time since the reader began to open.
  Report report() const;

 private:
  struct FoundFile {
    storage::Location location;
    std::unique_ptr<storage::Store> store;
  };

  struct Dcp;
  /// Makes the shard of a manifest's file, given the file's number there.
  using ParseListed = std::function<Shard(std::unique_ptr<storage::Store>, std::size_t)>;

  ModelReader(const LoadOptions& options, Runtime* runtime);

  void add_sources(std::span<const storage::Location> sources);
  std::vector<FoundFile> find_files(const storage::Location& source) const;
  void add_file(FoundFile file);
  void add_shard_index(const storage::Location& location, const std::string& text);
  void add_manifest(const storage::Location& location, format::Manifest parsed);
  void add_dcp(const storage::Location& location, const std::string& version,
               const format::FileProbe& file);
  /// The manifest must live as long as the reader.
  void add_tiles(const storage::Location& folder, const format::Manifest& manifest,
                 const ParseListed& parse);
  void complete_splits();
  void add_tensor_index(std::vector<FoundFile> files, format::TensorIndex index);
  /// Adds the tensors for which `is_used` holds, or all of them.
  const Shard& add_shard(Shard opened,
                         const std::function<bool(const std::string&)>& is_used = nullptr);
  void add_metadata(Metadata metadata);
  void index_names();
  void open_files(std::span<File* const> files) const;

  // The report builder is first, so that its clock covers opening.
  mutable PerProcess<engine::ReportBuilder> report_builder_;
  const LoadOptions options_;  // its `engine` keeps the runtime alive
  Runtime& runtime_;
  std::string name_;
  const std::shared_ptr<storage::SecondRead> second_read_ = std::make_shared<storage::SecondRead>();
  std::vector<std::unique_ptr<File>> files_;
  std::vector<const Shard*> unlisted_shards_;  // those that no manifest lists
  std::deque<format::Manifest> manifests_;
  std::vector<std::unique_ptr<Dcp>> dcps_;
  std::vector<std::pair<storage::Location, format::Split>> splits_;  // used only while opening
  std::vector<TensorInfo> tensors_;
  std::vector<Place> places_;
  std::vector<std::size_t> place_bounds_{0};  // a tensor's places lie between two of these
  mutable std::optional<Metadata> metadata_;
  mutable format::LateMetadata late_metadata_;
  mutable std::once_flag has_late_metadata_;
  /// Names that a shard index lists and its shards lack, each with the file that should hold it.
  std::map<std::string, const Shard*, std::less<>> unstored_;
  std::map<std::string, std::string, std::less<>> faults_;
  std::unordered_map<std::string_view, std::size_t> by_name_;  // views into tensors_
};

/// Makes the options' `progress` this thread's check for cancellation, with (0, 0) as its
/// arguments. It is for the work before any tensor's bytes move. The options must outlive it.
CancelScope preparation_scope(const LoadOptions& options);

/// The error for a std::bad_alloc in a job that reads `source`.
Error out_of_memory_for(const Source& source);

}  // namespace headrace::model
