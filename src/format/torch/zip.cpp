// The offsets within records are those of PKWARE's APPNOTE.TXT, section 4.3.
#include "format/torch/zip.hpp"

#include <algorithm>
#include <numeric>

#include "format/shard_index.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::format::torch {
namespace {

constexpr std::uint64_t zip_edge_size = 2 * KiB;
constexpr std::size_t local_header_size = 30;
constexpr std::size_t directory_entry_size = 46;
constexpr std::size_t end_record_size = 22;
constexpr std::size_t zip64_locator_size = 20;
constexpr std::size_t zip64_end_record_size = 56;
// One read takes several local headers if they lie this close, up to a span of 1 MiB.
constexpr std::uint64_t max_header_gap = 16 * KiB;

std::size_t length_at(std::string_view bytes, std::size_t offset) {
  return integer_at<std::uint16_t>(bytes, offset);
}

// Replaces each field that is 0xFFFFFFFF by the next number of the zip64 extra field.
void widen(std::string_view extra, std::initializer_list<std::uint64_t*> fields) {
  while (extra.size() >= 4 && length_at(extra, 0) != 1)
    extra.remove_prefix(std::min(extra.size(), 4 + length_at(extra, 2)));
  std::size_t at = 4;
  for (std::uint64_t* field : fields) {
    if (*field != UINT32_MAX || at + sizeof *field > extra.size()) continue;
    *field = integer_at<std::uint64_t>(extra, at);
    at += sizeof *field;
  }
}

}  // namespace

ZipArchive::ZipArchive(const FileProbe& file, Extent within) : file_(file), within_(within) {
  if (within.size > file.size || within.offset > file.size - within.size)
    fail_truncated(file.name, file.size, within.end() - file.size, false);
  head_ = bytes_at({0, std::min(within.size, zip_edge_size)});
  if (!head_.starts_with(zip_magic)) {
    fail(ErrorKind::format, "{}: holds no archive of torch.save at offset {}", file.name,
         within.offset);
  }
  const Extent directory = find_directory();
  if (directory.size > max_index_size) {
    fail(ErrorKind::format, "{}: its zip directory is {} bytes, and may be at most {}", file.name,
         directory.size, max_index_size);
  }
  add_members(bytes_at(directory));
}

void ZipArchive::expect(bool holds, std::string_view cause) const {
  if (!holds) fail(ErrorKind::format, "{}: is a damaged zip archive: {}", file_.name, cause);
}

std::string ZipArchive::bytes_at(Extent extent) const {
  expect(extent.size <= within_.size && extent.offset <= within_.size - extent.size,
         "a record lies outside it");
  if (extent.end() <= head_.size()) return head_.substr(extent.offset, extent.size);
  const std::uint64_t tail_start = within_.size - tail_.size();
  if (extent.offset >= tail_start) return tail_.substr(extent.offset - tail_start, extent.size);
  return file_.read({within_.offset + extent.offset, extent.size});
}

Extent ZipArchive::find_directory() {
  std::size_t at = std::string::npos;
  // A comment of up to 64 KiB may follow the end record.
  for (const std::uint64_t wanted : {zip_edge_size, 65 * KiB}) {
    const std::uint64_t size = std::min(wanted, within_.size);
    tail_ = bytes_at({within_.size - size, size});
    if (size >= end_record_size) at = tail_.rfind("PK\x05\x06", size - end_record_size);
    if (at != std::string::npos && at >= zip64_locator_size) break;
  }
  if (at == std::string::npos) {
    fail(ErrorKind::format,
         "{}: is truncated, like a half-finished download or save: it is a zip archive with no "
         "directory at its end",
         file_.name);
  }
  if (at < zip64_locator_size || tail_.compare(at - zip64_locator_size, 4, "PK\x06\x07") != 0)
    return {integer_at<std::uint32_t>(tail_, at + 16), integer_at<std::uint32_t>(tail_, at + 12)};
  const std::string record = bytes_at(
      {integer_at<std::uint64_t>(tail_, at - zip64_locator_size + 8), zip64_end_record_size});
  expect(record.starts_with("PK\x06\x06"), "its zip64 end record is missing");
  return {integer_at<std::uint64_t>(record, 48), integer_at<std::uint64_t>(record, 40)};
}

void ZipArchive::add_members(std::string_view directory) {
  std::optional<std::string_view> folder;
  while (!directory.empty()) {
    const std::size_t name_size = length_at(directory, 28);
    const std::size_t extra_size = length_at(directory, 30);
    const std::size_t size =
        directory_entry_size + name_size + extra_size + length_at(directory, 32);
    expect(directory.starts_with("PK\x01\x02") && size <= directory.size(),
           "its directory is malformed");
    const bool is_encrypted = (length_at(directory, 8) & 1U) != 0;
    Member member{integer_at<std::uint32_t>(directory, 42),
                  integer_at<std::uint32_t>(directory, 24),
                  length_at(directory, 10) == 0 && !is_encrypted};
    std::uint64_t stored_size = integer_at<std::uint32_t>(directory, 20);
    widen(directory.substr(directory_entry_size + name_size, extra_size),
          {&member.size, &stored_size, &member.header});
    expect(member.header < within_.size && (!member.is_plain || member.size == stored_size),
           "a member has an impossible place or size");

    const std::string_view name = directory.substr(directory_entry_size, name_size);
    if (!folder) folder = name.substr(0, name.find('/') + 1);
    if (name.starts_with(*folder))
      expect(members_.emplace(name.substr(folder->size()), member).second, "a member is repeated");
    directory.remove_prefix(size);
  }
}

const ZipArchive::Member& ZipArchive::plain_member(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end())
    fail(ErrorKind::format, "{}: is a zip archive that lacks its member {}", file_.name,
         quote(name));
  if (!found->second.is_plain) {
    fail(ErrorKind::format,
         "{}: its member {} is compressed or encrypted, so another program has zipped it again; "
         "read it with torch.load, and write it with torch.save",
         file_.name, quote(name));
  }
  return found->second;
}

// Only a member's local header says where its bytes start, since PyTorch pads that header.
std::vector<Extent> ZipArchive::locate(std::span<const std::string> names) const {
  std::vector<Extent> extents;  // the offsets are those of the headers at first
  for (const std::string& name : names) {
    const Member& member = plain_member(name);
    extents.push_back({member.header, member.size});
  }
  std::vector<Extent*> sorted(extents.size());
  std::iota(sorted.begin(), sorted.end(), extents.data());
  std::ranges::sort(sorted, {}, &Extent::offset);
  std::vector<std::vector<Extent*>> reads;
  for (Extent* each : sorted) {
    if (reads.empty() || each->offset - reads.back().back()->offset > max_header_gap ||
        each->offset - reads.back().front()->offset > MiB)
      reads.emplace_back();
    reads.back().push_back(each);
  }
  parallel_for(reads.size(), [&](std::size_t i) {
    const std::uint64_t first = reads[i].front()->offset;
    const std::string bytes =
        bytes_at({first, reads[i].back()->offset + local_header_size - first});
    for (Extent* each : reads[i]) {
      const auto header = std::string_view(bytes).substr(each->offset - first);
      each->offset += local_header_size + length_at(header, 26) + length_at(header, 28);
      expect(header.starts_with(zip_magic) && each->offset <= within_.size &&
                 each->size <= within_.size - each->offset,
             "a member is not where the directory says");
      each->offset += within_.offset;
    }
  });
  return extents;
}

std::string ZipArchive::read(const std::string& name) const {
  const Extent extent = locate({&name, 1})[0];
  if (extent.size > max_index_size) {
    fail(ErrorKind::format, "{}: its member {} is {} bytes, and may be at most {}", file_.name,
         quote(name), extent.size, max_index_size);
  }
  return bytes_at({extent.offset - within_.offset, extent.size});
}

}  // namespace headrace::format::torch
