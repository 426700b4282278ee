#include "model/shard.hpp"

#include <algorithm>

#include "format/packed/packed.hpp"
#include "format/shard_index.hpp"
#include "node/memory.hpp"
#include "util/error.hpp"

namespace headrace::model {

Shard::Shard(std::unique_ptr<storage::Store> opened, Verify verify) : store(std::move(opened)) {
  format::TensorIndex index = read_tensor_index(*store, read_start(*store), verify);
  if (!index.other_files.empty())
    fail(ErrorKind::format, "{}: keeps tensors in other files, so it cannot be a shard", name());
  adopt(std::move(index), verify);
}

Shard::Shard(std::unique_ptr<storage::Store> opened, format::TensorIndex index, Verify verify)
    : store(std::move(opened)) {
  adopt(std::move(index), verify);
}

void Shard::adopt(format::TensorIndex index, Verify verify) {
  frames = std::move(index.frames);
  data_start = index.data_start;
  metadata = std::move(index.metadata);
  late_metadata = std::move(index.late_metadata);
  checksums = std::move(index.checksums);
  digest = std::move(index.digest);
  is_stale = index.has_stale_checksums;
  if (verify == Verify::always && is_stale) {
    fail(ErrorKind::checksum,
         "{}: cannot be verified: another program rewrote it, and the header does not match its "
         "digest",
         name());
  }
  if (verify == Verify::always && !is_checked())
    fail(ErrorKind::format, "{}: has no checksums, so it cannot be verified", name());

  if (!std::ranges::is_sorted(index.entries, {}, &format::IndexEntry::offset))
    std::ranges::stable_sort(index.entries, {}, &format::IndexEntry::offset);
  const std::uint64_t size = frames ? frames->framing().data().end() : store->traits().size;
  std::size_t sums = 0;
  entries.reserve(index.entries.size());
  for (format::IndexEntry& entry : index.entries) {
    const Extent extent = format::check_entry(entry, size, name());
    if (!entry.fault.empty()) faults[entry.info.name] = std::move(entry.fault);
    entries.push_back({std::move(entry.info), extent, sums, std::move(entry.strides)});
    if (checksums) sums += checksums->blocks_in(extent.size);
  }
}

Reason Shard::stale_reason() const {
  return {"stale_checksums",
          fmt::format("The header of {} does not match its digest, so the file is not verified. "
                      "Its layout shows that another program rewrote it.",
                      name()),
          "Save it again with Headrace to give it new checksums."};
}

codec::Framing Shard::framing(Codec codec) const {
  if (!data_start)
    fail(ErrorKind::format, "{}: is not safetensors, so it cannot be packed", name());
  codec::Framing framing(codec, *data_start);
  for (const Entry& entry : entries) framing.add(entry.info);
  return framing;
}

void fail_unreadable(std::string_view file, std::string_view tensor, std::string_view fault) {
  fail(ErrorKind::format, "{}: tensor {} {}; the other tensors can be selected by name", file,
       quote(tensor), fault);
}

std::string read_text(storage::Store& store, std::uint64_t offset, std::uint64_t size) {
  node::check_host_memory(store.traits().name, size);
  std::string text = node::name_file_if_out_of_memory(store.traits().name,
                                                      [&] { return std::string(size, '\0'); });
  store.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_start(storage::Store& store) {
  return read_text(store, 0, std::min<std::uint64_t>(store.traits().size, format::sniff_size));
}

std::string read_listing(storage::Store& store) {
  const storage::StoreTraits& file = store.traits();
  if (file.size > format::max_index_size) {
    fail(ErrorKind::format, "{}: is {} bytes of JSON, and an index may be at most {}", file.name,
         file.size, format::max_index_size);
  }
  return read_text(store, 0, file.size);
}

std::string read_listing(const storage::Location& file, storage::Backend& storage) {
  return read_listing(*storage.open(file, storage::Opening::immutable));
}

format::safetensors::FileHeader read_file_header(storage::Store& store) {
  return node::name_file_if_out_of_memory(store.traits().name, [&] {
    return format::packed::parse_file_header(probe_of(store, read_start(store)));
  });
}

format::FileProbe probe_of(storage::Store& store, std::string_view start) {
  return {store.traits().name, store.traits().size, start,
          [&store](Extent extent) { return read_text(store, extent.offset, extent.size); }};
}

format::TensorIndex read_tensor_index(storage::Store& store, std::string_view start,
                                      Verify verify) {
  return node::name_file_if_out_of_memory(store.traits().name, [&] {
    return format::parse_model_file(probe_of(store, start), verify != Verify::never);
  });
}

}  // namespace headrace::model
