#include "dataset/record_file.hpp"

#include <algorithm>

#include "device/transform.hpp"
#include "format/format.hpp"
#include "format/npy/npy.hpp"
#include "format/packed/packed.hpp"
#include "format/raw_content.hpp"
#include "format/sniff.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

// The key in the metadata of each shard that `headrace.prepare` writes.
constexpr const char* prepared_key = "prepared_from";

bool may_hold_tensors(std::string_view start) {
  const format::Format* format = format::sniff_format(start);
  return format != nullptr && format->holds_models;
}

// The extension of `name`, if it is that of a common format which a dataset cannot read.
std::optional<std::string_view> unsupported_extension(std::string_view name) {
  const std::string lower = lower_case(name);
  for (const std::string_view extension :
       {".npz", ".pt", ".pth", ".parquet", ".arrow", ".h5", ".tfrecord", ".tar", ".zip", ".gz",
        ".tgz", ".bz2", ".xz", ".zst", ".lz4"}) {
    if (lower.ends_with(extension)) return extension;
  }
  return std::nullopt;
}

// A dtype from the user overrides the extension, because dolma's raw files end in .npy. An empty
// file with such an extension still counts as a failed download.
bool may_be_raw(std::string_view name, std::string_view start, const RecordCut& cut) {
  if (format::begins_as_tensors(start)) return false;
  return (cut.dtype && !start.empty()) ||
         (format::format_for_name(name) == nullptr && !unsupported_extension(name));
}

[[noreturn]] void fail_unknown_format(const format::FileProbe& file) {
  constexpr std::string_view if_raw = "give stored_dtype and record_shape if it is raw records";
  if (const auto extension = unsupported_extension(file.name)) {
    const bool has_columns = extension == ".parquet" || extension == ".arrow";
    fail(ErrorKind::format, "{}: a {} file is not supported; convert it {}, or {}", file.name,
         *extension, has_columns ? "with headrace.prepare" : "to .npy", if_raw);
  }
  auto what = format::container_format(file, false);
  if (!what) what = format::foreign_format(file.start);
  if (what) fail(ErrorKind::format, "{}: is no .npy or safetensors file, but {}", file.name, *what);
  if (const format::Format* format = format::format_for_name(file.name)) {
    fail(ErrorKind::format, "{}: does not begin as a {} file must; download it again, or {}",
         file.name, format->extensions[0], if_raw);
  }
  fail(ErrorKind::format,
       "{}: is no .npy or safetensors file; for raw records, give dtype and record_shape",
       file.name);
}

// Raw integers can look like the start of a header, so only a header that parses counts.
bool holds_tensors(storage::Store& store, std::string_view start) {
  if (!may_hold_tensors(start)) return false;
  try {
    model::read_tensor_index(store, start, Verify::never);
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::format || format::packed::looks_packed(start)) throw;
    return false;
  }
}

}  // namespace

RecordFile::RecordFile(
    std::unique_ptr<storage::Store> opened, const DatasetOptions& options,
    const std::function<format::RawLayout(const format::FileProbe&)>& find_layout)
    : store_(std::move(opened)), name_(store_->traits().name) {
  const std::string start = model::read_start(*store_);
  if (format::npy::npy_format.sniff(start)) {
    parse_array(start, options.cut);
  } else if (options.cut && !holds_tensors(*store_, start) &&
             may_be_raw(name_, start, *options.cut)) {
    parse_raw(*options.cut, find_layout(model::probe_of(*store_, start)));
  } else if (may_hold_tensors(start)) {
    parse_tensors(options);
  } else if (const auto idx = format::parse_idx_header(model::probe_of(*store_, start));
             idx && idx->record_shape && !options.cut) {
    RecordCut cut;
    cut.shape = *idx->record_shape;
    parse_raw(cut, *idx);
  } else {
    fail_unknown_format(model::probe_of(*store_, start));
  }
  if (options.verify == Verify::always && !tensors_)
    fail(ErrorKind::format, "{}: has no checksums, so it cannot be verified", name_);
  for (Column& column : columns_) {
    column.stored.store = &store();
    column.stored.shard = tensors_ ? &*tensors_ : nullptr;
  }
}

void RecordFile::remember_checks(std::vector<std::unique_ptr<table::VerifiedBlocks>>& verified) {
  for (std::size_t i = 0; tensors_ && i < columns_.size(); ++i) {
    if (i == verified.size())
      verified.push_back(table::make_verified_blocks(*tensors_, columns_[i].stored.entry));
    columns_[i].stored.verified = verified[i].get();
  }
}

std::uint32_t RecordFile::sample_checksum() const {
  constexpr std::uint64_t sample_size = 4 * KiB;
  std::string samples;
  for (const Column& column : columns_) {
    const auto [offset, size] = column.extent;
    if (size <= 3 * sample_size) {
      samples += read_plain(column.extent);
      continue;
    }
    for (const std::uint64_t at : {0UL, (size - sample_size) / 2, size - sample_size})
      samples += read_plain({offset + at, sample_size});
  }
  return crc32c(std::as_bytes(std::span(samples)));
}

std::string RecordFile::read_plain(Extent extent) const {
  if (extent.size == 0) return {};
  if (!tensors_ || !tensors_->frames) return model::read_text(store(), extent.offset, extent.size);
  const codec::Frames& frames = *tensors_->frames;
  frames.require_decoder();
  const std::size_t first = frames.framing().frame_at(extent.offset);
  std::string plain;
  for (std::size_t frame = first; frame <= frames.framing().frame_at(extent.end() - 1); ++frame) {
    const Extent range = frames.stored(frame, frame);
    const std::string stored = model::read_text(store(), range.offset, range.size);
    std::string decoded(frames.plain(frame, frame).size, '\0');
    frames.decode(frame, std::as_bytes(std::span(stored)),
                  std::as_writable_bytes(std::span(decoded)));
    plain += decoded;
  }
  return plain.substr(extent.offset - frames.plain(first, first).offset, extent.size);
}

void RecordFile::parse_tensors(const DatasetOptions& options) {
  const model::Shard& shard = tensors_.emplace(std::move(store_), options.verify);
  if (shard.entries.size() == 2 && shard.metadata && shard.metadata->contains(prepared_key)) {
    for (const std::size_t tokens : {0UL, 1UL}) {
      const TensorInfo& starts = shard.entries[1 - tokens].info;
      if (starts.name == shard.entries[tokens].info.name + ".starts" && starts.dtype == DType::i64)
        return parse_prepared(tokens, options.cut);
    }
  }
  if (options.cut) {
    fail(ErrorKind::argument, "{}: holds tensors, which have their shapes; give no record_shape",
         name_);
  }
  for (const model::Shard::Entry& entry : shard.entries) {
    if (!entry.strides.empty()) {
      fail(ErrorKind::format, "{}: tensor {} is not stored contiguously, which a dataset needs",
           name_, quote(entry.info.name));
    }
    add_column(entry.info, entry.extent.offset);
  }
  std::ranges::sort(columns_, {}, [](const Column& column) { return column.record.name; });
}

// A column of lists is one stream of tokens. It has two dimensions if its rows have one length.
void RecordFile::parse_prepared(std::size_t entry, const std::optional<RecordCut>& cut) {
  const model::Shard::Entry& tokens = tensors_->entries[entry];
  document_starts_ = &tensors_->entries[1 - entry];
  if (!cut && tokens.info.shape.size() < 2) {
    fail(ErrorKind::argument, "{}: holds rows of different lengths; give record_shape to cut them",
         name_);
  }
  cut ? cut_into_records(*cut, true, tokens.info.dtype, tokens.extent)
      : add_column(tokens.info, tokens.extent.offset);
  columns_[0].record.name = tokens.info.name;
  columns_[0].stored.entry = entry;
}

void RecordFile::parse_array(std::string_view start, const std::optional<RecordCut>& cut) {
  const format::IndexEntry entry =
      format::npy::npy_format.parse(model::probe_of(*store_, start), false).entries[0];
  const TensorInfo& array = entry.info;
  if (cut && cut->dtype && *cut->dtype != array.dtype && array.bytes() > 0) {
    fail(ErrorKind::format, "{}: holds {}, not {}", name_, to_string(array.dtype),
         to_string(*cut->dtype));
  }
  if (cut && array.shape.size() == 1)
    return cut_into_records(*cut, false, array.dtype, {entry.offset, array.bytes()});
  add_column(array, entry.offset);
  if (cut && (columns_[0].record.shape != cut->shape || cut->overlap > 0)) {
    fail(ErrorKind::format,
         "{}: has shape {}, and only an array of one dimension is cut into records of shape {}{}",
         name_, format_shape(array.shape), format_shape(cut->shape),
         cut->overlap > 0 ? " that overlap" : "");
  }
}

void RecordFile::parse_raw(const RecordCut& cut, const format::RawLayout& layout) {
  const std::uint64_t size = store_->traits().size;
  if (size > 0 && size < layout.header) {
    fail(ErrorKind::format, "{}: has {} bytes, fewer than its header of {}", name_, size,
         layout.header);
  }
  cut_into_records(cut, layout.holds_tokens(), layout.dtype,
                   {layout.header, size - std::min(size, layout.header)});
}

void RecordFile::add_column(TensorInfo whole, std::uint64_t offset) {
  const std::string what = tensors_ ? "tensor " + quote(whole.name) : "its array";
  if (whole.shape.empty())
    fail(ErrorKind::format, "{}: {} is a scalar, so it has no records", name_, what);
  if (!columns_.empty() && whole.shape[0] != records_) {
    fail(ErrorKind::format, "{}: {} has {} records, but tensor {} has {}", name_, what,
         whole.shape[0], quote(columns_[0].record.name), records_);
  }
  records_ = whole.shape[0];
  const Extent extent{offset, whole.bytes()};
  whole.shape.erase(whole.shape.begin());
  columns_.push_back({std::move(whole), extent, {.entry = columns_.size()}});
}

void RecordFile::cut_into_records(RecordCut cut, bool holds_tokens, DType dtype, Extent data) {
  // Otherwise a rest is a sign of a wrong dtype or shape.
  cut.drop_partial = cut.drop_partial || holds_tokens;
  if (bit_width(dtype) < 8)
    fail(ErrorKind::argument, "{} is packed, and a dataset needs whole bytes", to_string(dtype));
  columns_.push_back({{"", dtype, cut.shape}, data});
  const std::uint64_t record = columns_[0].record.bytes();
  const std::uint64_t shared = shared_elements(cut) * device::width_of(dtype);
  records_ = data.size < record ? 0 : (data.size - shared) / (record - shared);
  const std::uint64_t rest = data.size - (records_ > 0 ? records_ * (record - shared) + shared : 0);
  if (rest == 0 || (cut.drop_partial && rest % device::width_of(dtype) == 0)) return;
  fail(ErrorKind::format,
       "{}: its {} bytes are no whole number of records of {} {}: {} are left over; check the "
       "dtype, record_shape and header{}",
       name_, data.size, to_string(dtype), format_shape(cut.shape), rest,
       cut.drop_partial ? "" : ", or pass drop_partial");
}

std::uint64_t shared_elements(const std::optional<RecordCut>& cut) {
  if (!cut || cut->overlap == 0) return 0;
  return checked_product(std::span(cut->shape).subspan(1), cut->overlap).value_or(0);
}

void check_cut(const RecordCut& cut) {
  constexpr std::uint64_t max_element_bytes = 8;
  if (checked_product(cut.shape, max_element_bytes).value_or(0) == 0) {
    fail(ErrorKind::argument, "record_shape {} is empty or too large", format_shape(cut.shape));
  }
  if (cut.overlap >= (cut.shape.empty() ? 1 : cut.shape[0])) {
    fail(ErrorKind::argument, "the overlap, {}, must be less than the first dimension of {}",
         cut.overlap, format_shape(cut.shape));
  }
}

}  // namespace headrace::dataset
