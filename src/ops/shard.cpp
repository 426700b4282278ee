#include "shard.hpp"

#include <algorithm>

#include "fail.hpp"
#include "index.hpp"
#include "seal.hpp"
#include "sniff.hpp"

namespace headrace {

Shard::Shard(std::unique_ptr<Store> opened, Verify verify, const Poll& poll)
    : store(std::move(opened)) {
  const StoreTraits& file = store->traits();
  const std::uint64_t data_start =
      length_prefix_size + header_size(read_start(*store), file.size, file.name);
  const std::string text = read_text(*store, 0, data_start);
  Header header = parse_header(std::string_view(text).substr(length_prefix_size),
                               file.size - data_start, file.name, poll);
  metadata = std::move(header.metadata);
  Metadata own = metadata ? take_own_entries(*metadata) : Metadata();
  if (!own.empty() && metadata->empty()) metadata.reset();

  if (!own.empty() && verify != Verify::never) {
    digest = intact_seal(text).value_or("");
    is_stale = digest.empty();
    if (!is_stale) checksums = parse_checksums(std::move(own), header.tensors, file.name);
  }
  if (verify == Verify::always && is_stale) {
    fail(ErrorKind::checksum,
         "{}: the header does not match its digest: it is damaged, or another program rewrote the "
         "file",
         file.name);
  }
  if (verify == Verify::always && !checksums) {
    fail(ErrorKind::format, "{}: has no checksums, so it cannot be verified", file.name);
  }

  std::size_t sums = 0;
  entries.reserve(header.tensors.size());
  for (auto& [info, begin, end] : header.tensors) {
    entries.push_back({std::move(info), {data_start + begin, end - begin}, sums});
    if (checksums) sums += checksums->blocks_in(end - begin);
  }
}

std::string read_text(Store& store, std::uint64_t offset, std::uint64_t size) {
  std::string text(size, '\0');
  const auto bytes = std::as_writable_bytes(std::span(text));
  store.remote() != nullptr ? store.remote()->fetch(offset, bytes) : store.read(offset, bytes);
  return text;
}

std::string read_start(Store& store) {
  return read_text(store, 0, std::min<std::uint64_t>(store.traits().size, sniff_size));
}

std::string read_listing(Store& store) {
  const StoreTraits& file = store.traits();
  if (file.size > max_index_size) {
    fail(ErrorKind::format, "{}: is {} bytes of JSON, and an index may be at most {}", file.name,
         file.size, max_index_size);
  }
  return read_text(store, 0, file.size);
}

}  // namespace headrace
