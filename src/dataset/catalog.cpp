#include "dataset/catalog.hpp"

#include <algorithm>

#include "dataset/documents.hpp"
#include "dataset/raw_file.hpp"
#include "dataset/shard_list.hpp"
#include "storage/backend.hpp"
#include "storage/second_read.hpp"
#include "util/cancel.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

using Records = std::vector<TensorInfo>;

// What the Catalog keeps of each shard until all shards have been checked.
struct ShardSummary {
  storage::StoreTraits file;
  Records stored;
  std::uint64_t records = 0;
  std::uint64_t min_read = 0;
  bool is_checked = false;
  std::optional<Reason> stale_reason;
  std::uint32_t sample_checksum = 0;
  format::RawLayout layout;
  std::shared_ptr<storage::SecondRead> second_read;
};

Records records_of(const RecordFile& file) {
  Records records;
  for (const RecordFile::Column& column : file.columns()) records.push_back(column.record);
  return records;
}

std::uint64_t min_read_of(const RecordFile& file) {
  const auto& tensors = file.tensors();
  if (file.store().remote() != nullptr) return MiB;
  if (tensors && tensors->frames) return codec::frame_size;
  return tensors && tensors->checksums ? tensors->checksums->block_size : 4 * KiB;
}

ShardSummary summarize_shard(const storage::Location& location, const DatasetOptions& options,
                             const Runtime& runtime) {
  format::RawLayout layout;
  const RecordFile file(runtime.open(location), options, [&](const format::FileProbe& raw) {
    return layout = find_raw_layout(raw, location, options, runtime.storage());
  });
  const auto second_read =
      file.store().second_read() != nullptr ? std::make_shared<storage::SecondRead>() : nullptr;
  file.store().share_version(second_read);
  if (options.documents) document_finder(file, layout, options, runtime.storage(), second_read);
  const auto& tensors = file.tensors();
  return {file.store().traits(),
          records_of(file),
          file.records(),
          min_read_of(file),
          tensors && tensors->is_checked(),
          tensors && tensors->is_stale ? std::optional(tensors->stale_reason()) : std::nullopt,
          file.sample_checksum(),
          layout,
          second_read};
}

bool is_same(const TensorInfo& a, const TensorInfo& b) {
  return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape;
}

void check_same_fields(const ShardSummary& shard, const ShardSummary& first) {
  const auto [own, other] = std::ranges::mismatch(shard.stored, first.stored, is_same);
  if (own == shard.stored.end() && other == first.stored.end()) return;
  const auto described = [](Records::const_iterator field, const Records& all) {
    if (field == all.end()) return std::string("no more fields");
    return fmt::format("records {}of {} {}", field->name.empty() ? "" : quote(field->name) + ' ',
                       to_string(field->dtype), format_shape(field->shape));
  };
  fail(ErrorKind::format,
       "{}: has {}, where {} has {}; all shards must have the same dtypes and shapes",
       shard.file.name, described(own, shard.stored), first.file.name,
       described(other, first.stored));
}

[[noreturn]] void fail_changed(const storage::Store& store) {
  throw Error(ErrorKind::storage,
              fmt::format("{}: was changed after the dataset was made; make that again",
                          store.traits().name),
              ErrorCause::changed);
}

}  // namespace

Catalog::Catalog(const Source& source, const DatasetOptions& options, const Runtime& runtime)
    : options_(options), runtime_(runtime), bounds_{0} {
  const CancelScope scope(options.poll);
  if (options.cut) check_cut(*options.cut);
  const ShardList list = list_shards(source, options.cut.has_value(), runtime.storage());
  const std::vector<storage::Location>& files = list.files;
  std::vector<ShardSummary> summaries(files.size());
  storage::for_each_file(files[0].is_remote(), files.size(), [&](std::size_t i) {
    check_cancelled();
    summaries[i] = summarize_shard(files[i], options, runtime);
  });

  // An empty shard may have any dtype and shape, as numpy.array([]) does.
  const auto filled = std::ranges::find_if(summaries, [](auto& each) { return each.records > 0; });
  const ShardSummary& first = filled == summaries.end() ? summaries[0] : *filled;
  std::vector<std::uint32_t> samples;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const ShardSummary& shard = summaries[i];
    if (shard.records == 0 && &shard != &first) continue;
    check_same_fields(shard, first);
    // Keep an absolute location, since the working directory may change before the shard is
    // reopened.
    shards_.push_back({files[i].absolute(), shard.file.version, shard.file.status, shard.file.size,
                       shard.layout, shard.second_read});
    samples.push_back(shard.sample_checksum);
    bounds_.push_back(records() + shard.records);
    drives_.insert(shard.file.drive);
    file_bytes_ += shard.file.size;
    min_read_ = std::max(min_read_, shard.min_read);
    is_checked_ = is_checked_ && shard.is_checked;
    if (!stale_reason_) stale_reason_ = shard.stale_reason;
  }
  for (std::size_t i = 0; const std::size_t end : list.source_ends) {
    source_bounds_.push_back(source_bounds_.back());
    for (; i < end; ++i) source_bounds_.back() += summaries[i].records;
  }
  sizes_checksum_ = crc32c(std::as_bytes(std::span(bounds_)));
  contents_checksum_ = crc32c(std::as_bytes(std::span(samples)));
  stored_ = first.stored;
  fields_ = make_fields(stored_, options);
  for (const Field& field : fields_) record_bytes_ += field.bytes();
  if (record_bytes_ == 0) fail(ErrorKind::format, "{}: its records hold no bytes", first.file.name);
}

void Catalog::describe(engine::ReportBuilder& report_builder) const {
  report_builder.verified(options_.verify != Verify::never && is_checked_);
  if (stale_reason_) report_builder.fallback(*stale_reason_);
}

std::unique_ptr<storage::Store> Catalog::open_store(std::size_t shard) const {
  const ShardEntry& listed = shards_[shard];
  auto store = runtime_.open(listed.location);
  const storage::StoreTraits& now = store->traits();
  if (now.version != listed.version || now.size != listed.size) fail_changed(*store);
  if (now.status.shows_write_since(listed.status)) throw storage::hidden_write_error(now.name);
  return store;
}

std::unique_ptr<RecordFile> Catalog::open(std::size_t shard) const {
  const ShardEntry& listed = shards_[shard];
  auto file = std::make_unique<RecordFile>(open_store(shard), options_,
                                           [&](const format::FileProbe&) { return listed.layout; });
  if (file->records() != bounds_[shard + 1] - bounds_[shard] ||
      !std::ranges::equal(records_of(*file), stored_, is_same))
    fail_changed(file->store());
  file->store().share_version(listed.second_read);
  file->remember_checks(listed.verified);
  if (options_.documents)
    file->find_documents =
        document_finder(*file, listed.layout, options_, runtime_.storage(), listed.second_read);
  return file;
}

}  // namespace headrace::dataset
