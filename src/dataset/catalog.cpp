#include "catalog.hpp"

#include <algorithm>

#include "crc32c.hpp"
#include "fail.hpp"
#include "objects.hpp"
#include "raw_file.hpp"
#include "shard_list.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Records = std::vector<TensorInfo>;

// What is kept of a shard until all have been seen.
struct Seen {
  StoreTraits file;
  Records stored;
  std::uint64_t records = 0;
  std::uint64_t least_read = 0;
  bool is_checked = false;
  std::optional<Reason> staleness;
  std::uint32_t sample_checksum = 0;
  RawLayout layout;
};

Records records_of(const RecordFile& file) {
  Records records;
  for (const RecordFile::Column& column : file.columns()) records.push_back(column.record);
  return records;
}

std::uint64_t least_read_of(const RecordFile& file) {
  const auto& tensors = file.tensors();
  if (file.store().remote() != nullptr) return MiB;
  if (tensors && tensors->frames) return frame_size;
  return tensors && tensors->checksums ? tensors->checksums->block_size : 4 * KiB;
}

Seen look_at(const fs::path& location, const DatasetOptions& options, const Runtime& runtime) {
  RawLayout layout;
  const RecordFile file(runtime.open(location), options, [&](const FileProbe& raw) {
    return layout = find_raw_layout(raw, location, options, runtime);
  });
  const auto& tensors = file.tensors();
  return {file.store().traits(),
          records_of(file),
          file.records(),
          least_read_of(file),
          tensors && tensors->is_checked(),
          tensors && tensors->is_stale ? std::optional(tensors->staleness()) : std::nullopt,
          file.sample_checksum(),
          layout};
}

bool is_same(const TensorInfo& a, const TensorInfo& b) {
  return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape;
}

void check_alike(const Seen& shard, const Seen& first) {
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

}  // namespace

Catalog::Catalog(const Source& source, const DatasetOptions& options, const Runtime& runtime)
    : options_(options), runtime_(runtime), bounds_{0} {
  const PollScope scope(options.poll);
  if (options.cut) check_cut(*options.cut);
  const std::vector<fs::path> files = list_shards(source, options.cut.has_value(), runtime);
  std::vector<Seen> seen(files.size());
  for_each_file(is_url(files[0]), files.size(), [&](std::size_t i) {
    PollScope::poll();
    seen[i] = look_at(files[i], options, runtime);
  });

  // An empty shard may be of any kind, as numpy.array([]) is.
  const auto filled = std::ranges::find_if(seen, [](auto& each) { return each.records > 0; });
  const Seen& first = filled == seen.end() ? seen[0] : *filled;
  std::vector<std::uint32_t> samples;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const Seen& shard = seen[i];
    if (shard.records == 0 && &shard != &first) continue;
    check_alike(shard, first);
    // The working directory may change before it is opened again.
    shards_.push_back({is_url(files[i]) ? files[i] : fs::absolute(files[i]), shard.file.version,
                       shard.file.size, shard.layout});
    samples.push_back(shard.sample_checksum);
    bounds_.push_back(records() + shard.records);
    file_bytes_ += shard.file.size;
    least_read_ = std::max(least_read_, shard.least_read);
    is_checked_ = is_checked_ && shard.is_checked;
    if (!staleness_) staleness_ = shard.staleness;
  }
  sizes_checksum_ = crc32c(std::as_bytes(std::span(bounds_)));
  contents_checksum_ = crc32c(std::as_bytes(std::span(samples)));
  stored_ = first.stored;
  fields_ = make_fields(stored_, options);
  for (const Field& field : fields_) record_bytes_ += field.bytes();
  if (record_bytes_ == 0) fail(ErrorKind::format, "{}: its records hold no bytes", first.file.name);
}

void Catalog::describe(Tally& tally) const {
  tally.verified(options_.verify != Verify::never && is_checked_);
  if (staleness_) tally.fallback(*staleness_);
}

Catalog::Place Catalog::locate(std::uint64_t record) const {
  const auto end = std::ranges::upper_bound(bounds_, record);
  return {static_cast<std::size_t>(end - bounds_.begin() - 1), record - end[-1], *end - record};
}

std::unique_ptr<RecordFile> Catalog::open(std::size_t shard) const {
  const Listed& listed = shards_[shard];
  auto store = runtime_.open(listed.location);
  const StoreTraits now = store->traits();
  if (now.version == listed.version && now.size == listed.size) {
    auto file = std::make_unique<RecordFile>(std::move(store), options_,
                                             [&](const FileProbe&) { return listed.layout; });
    if (file->records() == bounds_[shard + 1] - bounds_[shard] &&
        std::ranges::equal(records_of(*file), stored_, is_same)) {
      return file;
    }
  }
  throw Error(ErrorKind::storage,
              fmt::format("{}: was changed after the dataset was made; make that again", now.name),
              ESTALE);
}

}  // namespace headrace
