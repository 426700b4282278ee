#include "raw_file.hpp"

#include <algorithm>

#include "fail.hpp"
#include "objects.hpp"
#include "record_file.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Such as "3", "3.0", "c.3.0", or a part of "c/3/0".
bool is_chunk_key(std::string_view name) {
  if (name.starts_with("c.")) name.remove_prefix(2);
  return name == "c" || (!name.empty() && !name.starts_with('.') &&
                         name.find_first_not_of("0123456789.") == std::string_view::npos);
}

// An uncompressed chunk has no header, but the last is padded, and names do not sort in order.
bool belongs_to_zarr_array(fs::path location, const Runtime& runtime) {
  if (file_name_of(location) == "zarr.json") return true;
  if (!is_url(location)) location = fs::absolute(location).lexically_normal();
  while (is_chunk_key(file_name_of(location))) {
    location = parent_of(location);
    for (const char* metadata : {".zarray", "zarr.json"}) {
      const auto store = open_if_any(inside(location, metadata), runtime);
      if (store && trim(read_start(*store)).starts_with('{')) return true;
    }
  }
  return false;
}

std::optional<DType> megatron_dtype(const FileProbe& file, const fs::path& location,
                                    const Runtime& runtime) {
  fs::path name = file_name_of(location);
  if (name.extension() != ".bin") return std::nullopt;
  const auto index =
      open_if_any(inside(parent_of(location), name.replace_extension(".idx").native()), runtime);
  if (!index) {
    std::error_code error;  // the index may lie beside a link's target
    const fs::path target = fs::is_symlink(location, error) ? fs::canonical(location, error) : "";
    return target.empty() ? std::nullopt : megatron_dtype(file, target, runtime);
  }
  const std::string start = read_start(*index);
  return parse_megatron_index(probe_of(*index, start), file);
}

// `source` has said what the file holds. No vocabulary reaches 2^31, so I32 and U32 agree.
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

FileProbe probe_of(Store& store, std::string_view start) {
  return {store.traits().name, store.traits().size, start,
          [&store](Extent extent) { return read_text(store, extent.offset, extent.size); }};
}

RawLayout find_raw_layout(const FileProbe& file, const fs::path& location,
                          const DatasetOptions& options, const Runtime& runtime) {
  const std::uint64_t header = options.cut->header;
  if (const auto llmc = parse_llmc_header(file)) {
    if (header > 0 && header < llmc->header) {
      fail(ErrorKind::format, "{}: has llm.c's header of {} bytes, not one of {}; give no header",
           file.name, llmc->header, header);
    }
    return {agreed_dtype(llmc->dtype, "its llm.c header", file, options),
            std::max(header, llmc->header)};
  }
  if (belongs_to_zarr_array(location, runtime))
    refuse_if("a part of a Zarr array; save the array as .npy", file);
  refuse_if(container_format(file, header > 0), file);
  const auto indexed = megatron_dtype(file, location, runtime);
  const DType dtype = indexed ? agreed_dtype(*indexed, "its Megatron index", file, options)
                              : given_dtype(file, options);
  // An empty shard may be only a header of text.
  if (file.size != header) refuse_if(unwanted_text(file, std::max(1U, bit_width(dtype) / 8)), file);
  return {dtype, header};
}

}  // namespace headrace
