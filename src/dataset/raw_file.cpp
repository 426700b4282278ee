#include "dataset/raw_file.hpp"

#include <algorithm>

#include "dataset/record_file.hpp"
#include "format/raw_content.hpp"
#include "format/raw_text.hpp"
#include "model/shard.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

using format::FileProbe;
using storage::Location;

// Whether `name` is a Zarr chunk key such as "3", "3.0" or "c.3.0", or a segment of "c/3/0".
bool is_chunk_key(std::string_view name) {
  if (name.starts_with("c.")) name.remove_prefix(2);
  return name == "c" || (!name.empty() && !name.starts_with('.') &&
                         name.find_first_not_of("0123456789.") == std::string_view::npos);
}

// Zarr chunks must not be read as raw records. An uncompressed chunk has no header, but the last
// one is padded, and their names do not sort in order.
bool belongs_to_zarr_array(Location location, storage::Backend& storage) {
  if (location.name() == "zarr.json") return true;
  // A relative path may not show the folders above the chunk.
  if (location.is_local())
    location = Location::local(location.absolute().path().lexically_normal());
  while (is_chunk_key(location.name())) {
    location = location.parent();
    for (const char* metadata : {".zarray", "zarr.json"}) {
      const auto store = storage.open_if_exists(location / metadata);
      if (store && trim(model::read_start(*store)).starts_with('{')) return true;
    }
  }
  return false;
}

std::optional<format::RawLayout> megatron_layout(const FileProbe& file, const Location& location,
                                                 storage::Backend& storage) {
  std::filesystem::path name = location.name();
  if (name.extension() != ".bin") return std::nullopt;
  const Location beside = location.parent() / name.replace_extension(".idx").native();
  const auto index = storage.open_if_exists(beside);
  if (!index) {
    // The index may lie beside a link's target.
    std::error_code error;
    if (!location.is_local() || !std::filesystem::is_symlink(location.path(), error))
      return std::nullopt;
    const Location target = Location::local(std::filesystem::canonical(location.path(), error));
    return error ? std::nullopt : megatron_layout(file, target, storage);
  }
  const std::string start = model::read_start(*index);
  const auto dtype = format::parse_megatron_index(model::probe_of(*index, start), file);
  if (!dtype) return std::nullopt;
  return format::RawLayout{.dtype = *dtype, .megatron_index = beside.absolute().text()};
}

// Checks the user's dtype against `held`, which `source` states. I32 and U32 count as equal,
// because no vocabulary reaches 2^31.
DType agreed_dtype(DType held, std::string_view source, const FileProbe& file,
                   const DatasetOptions& options) {
  const auto is_32_bit = [](auto dtype) { return dtype == DType::i32 || dtype == DType::u32; };
  const auto given = options.cut->dtype;
  if (const auto asked = given ? given : options.conversion.dtype;
      asked && is_32_bit(held) && is_32_bit(*asked)) {
    return *asked;
  }
  if (!given || given == held) return held;
  fail(ErrorKind::format, "{}: {} says that it holds {}, not {}; correct stored_dtype", file.name,
       source, to_string(held), to_string(*given));
}

// Checks that `cut` keeps each record of an IDX file whole. It may reshape the record.
void check_record_shape(const std::vector<std::uint64_t>& held, const FileProbe& file,
                        const RecordCut& cut) {
  if (checked_product(held, 1) == checked_product(cut.shape, 1) && cut.overlap == 0) return;
  fail(ErrorKind::format,
       "{}: its IDX header says that it holds records of shape {}, not of shape {}{}; correct "
       "record_shape, or name the right files with a glob such as '*images*'",
       file.name, format_shape(held), format_shape(cut.shape),
       cut.overlap > 0 ? " that overlap" : "");
}

DType given_dtype(const FileProbe& file, const DatasetOptions& options) {
  if (options.cut->dtype) return *options.cut->dtype;
  if (normalizes(options.conversion)) {
    fail(ErrorKind::argument, "{}: is a raw file, so with mean or std give its stored_dtype",
         file.name);
  }
  if (options.conversion.dtype) return *options.conversion.dtype;
  fail(ErrorKind::argument, "{}: is a raw file, so give its dtype", file.name);
}

void refuse_if(std::optional<std::string_view> content, const FileProbe& file) {
  if (content) fail(ErrorKind::format, "{}: holds no raw records, but is {}", file.name, *content);
}

}  // namespace

format::RawLayout find_raw_layout(const FileProbe& file, const Location& location,
                                  const DatasetOptions& options, storage::Backend& storage) {
  const std::uint64_t header = options.cut->header;
  const auto llmc = format::parse_llmc_header(file);
  if (const auto own = llmc ? llmc : format::parse_idx_header(file)) {
    const std::string_view source = llmc ? "its llm.c header" : "its IDX header";
    if (header > 0 && header < own->header) {
      fail(ErrorKind::format, "{}: has {} of {} bytes, not one of {}; give no header", file.name,
           source, own->header, header);
    }
    const DType dtype = agreed_dtype(own->dtype, source, file, options);
    if (own->record_shape) check_record_shape(*own->record_shape, file, *options.cut);
    return {dtype, std::max(header, own->header), std::nullopt, own->start_token};
  }
  if (belongs_to_zarr_array(location, storage))
    refuse_if("a part of a Zarr array; save the array as .npy", file);
  refuse_if(format::container_format(file, header > 0), file);
  const auto indexed = megatron_layout(file, location, storage);
  const DType dtype = indexed ? agreed_dtype(indexed->dtype, "its Megatron index", file, options)
                              : given_dtype(file, options);
  // Skip the check for text if the shard is only a header, which may be text.
  if (file.size != header)
    refuse_if(format::unwanted_text(file, dtype, indexed || options.cut->dtype), file);
  return {
      .dtype = dtype, .header = header, .megatron_index = indexed ? indexed->megatron_index : ""};
}

}  // namespace headrace::dataset
