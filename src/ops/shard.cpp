#include "shard.hpp"

#include <algorithm>

#include "fail.hpp"
#include "headrace/detail/memory.hpp"
#include "index.hpp"
#include "seal.hpp"
#include "sniff.hpp"

namespace headrace {

Shard::Shard(std::unique_ptr<Store> opened, Verify verify, const Poll& poll)
    : store(std::move(opened)) {
  const StoreTraits& file = store->traits();
  auto [text, header, its_frames] = read_front(*store, poll);
  data_start = text.size();
  frames = std::move(its_frames);
  metadata = std::move(header.metadata);
  Metadata own = metadata ? take_own_entries(*metadata) : Metadata();
  if (!own.empty() && metadata->empty()) metadata.reset();

  if (!own.empty() && verify != Verify::never) {
    digest = intact_seal(text).value_or("");
    is_stale = digest.empty();
    if (!is_stale) checksums = parse_checksums(std::move(own), header.tensors, file.name);
  }
  // Other programs order the keys differently, or do not pad the header to a page.
  if (is_stale && data_start % data_alignment == 0 && has_own_key_layout(text)) {
    fail(ErrorKind::checksum,
         "{}: the header is damaged: it does not match its digest; restore the file from a copy",
         file.name);
  }
  if (verify == Verify::always && is_stale) {
    fail(ErrorKind::checksum,
         "{}: cannot be verified: another program rewrote it, and the header does not match its "
         "digest",
         file.name);
  }
  if (verify == Verify::always && !is_checked()) {
    fail(ErrorKind::format, "{}: has no checksums, so it cannot be verified", file.name);
  }

  std::size_t sums = 0;
  entries.reserve(header.tensors.size());
  for (auto& [info, begin, end] : header.tensors) {
    entries.push_back({std::move(info), {data_start + begin, end - begin}, sums});
    if (checksums) sums += checksums->blocks_in(end - begin);
  }
}

Reason Shard::staleness() const {
  return {"stale_checksums",
          fmt::format("The header of {} does not match its digest, so the file is not verified. "
                      "Its layout shows that another program rewrote it.",
                      name()),
          "Save it again with Headrace to give it new checksums."};
}

Framing Shard::framing() const {
  Framing framing(data_start);
  for (const Entry& entry : entries) framing.add(entry.info);
  return framing;
}

std::string read_text(Store& store, std::uint64_t offset, std::uint64_t size) {
  detail::check_host_memory(store.traits().name, size);
  std::string text = detail::name_file_if_out_of_memory(store.traits().name,
                                                        [&] { return std::string(size, '\0'); });
  const auto bytes = std::as_writable_bytes(std::span(text));
  store.remote() != nullptr ? store.remote()->fetch(offset, bytes) : store.read(offset, bytes);
  return text;
}

std::string read_start(Store& store) {
  return read_text(store, 0, std::min<std::uint64_t>(store.traits().size, sniff_size));
}

Front read_front(Store& store, const Poll& poll) {
  return detail::name_file_if_out_of_memory(store.traits().name, [&] {
    return parse_front([&](Extent extent) { return read_text(store, extent.offset, extent.size); },
                       store.traits().size, store.traits().name, poll);
  });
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
