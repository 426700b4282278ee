#include "format/torch/torch_file.hpp"

#include <algorithm>
#include <array>

#include "format/torch/opcodes.hpp"
#include "format/torch/unpickler.hpp"
#include "format/torch/zip.hpp"
#include "util/arithmetic.hpp"

namespace headrace::format::torch {
namespace {

// The first pickle of a legacy file: a number, in protocol 2.
constexpr std::string_view legacy_magic = "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";

// A tensor's row in the answer is [name, dtype, shape, strides, offset, storage], in elements.
// For a tensor that cannot be read, it is [name, fault].
std::vector<StorageView> views_in(const nlohmann::json& answer) {
  std::vector<StorageView> views;
  for (const nlohmann::json& row : answer.at("tensors")) {
    const std::string name = row.at(0);
    const std::string second = row.at(1);
    const std::optional<DType> known = row.size() > 2 ? dtype_from_torch(second) : std::nullopt;
    if (!known) {
      views.push_back({unreadable_entry(name, row.size() > 2 ? dtype_fault(second) : second)});
      continue;
    }
    const DType dtype = *known;
    const bool is_f4 = dtype == DType::f4;
    const std::uint64_t width = is_f4 ? 1 : bit_width(dtype) / 8;
    const auto in_bytes = [&](std::uint64_t elements) {
      return checked_multiply(elements, width).value_or(align_down(UINT64_MAX, width));
    };
    IndexEntry entry{{name, is_f4 ? DType::u8 : dtype, shape_from(row.at(2))},
                     in_bytes(count_from(row.at(4))),
                     shape_from(row.at(3))};
    std::ranges::transform(entry.strides, entry.strides.begin(), in_bytes);
    if (std::ranges::count(entry.info.shape, 0U) > 0) entry.offset = 0;
    views.push_back({std::move(entry), row.at(5), is_f4});
  }
  return views;
}

// The view's entry, given where its storage lies in the file.
IndexEntry entry_for(const StorageView& view, Extent storage, std::string_view file) {
  IndexEntry entry = view.entry;
  if (check_entry(entry, INT64_MAX, file).end() > storage.size)
    fail(ErrorKind::format, "{}: tensor {} lies outside its storage", file, quote(entry.info.name));
  entry.offset += storage.offset;
  if (view.is_f4) {
    if (entry.info.shape.empty() || !entry.strides.empty())
      return unreadable_entry(entry.info.name,
                              "is F4, and must be contiguous and have a dimension");
    entry.info = {entry.info.name, DType::f4, stored_sizes(entry.info.shape, DType::f4)};
  }
  return entry;
}

void check_is_checkpoint(const ZipArchive& archive, std::string_view file) {
  const ZipArchive::Members& members = archive.members();
  if (members.contains("constants.pkl")) {
    fail(ErrorKind::format,
         "{}: is a TorchScript archive, which holds code; save the state_dict() of its module with "
         "torch.save",
         file);
  }
  if (!members.contains("data.pkl")) {
    fail(
        ErrorKind::format,
        "{}: is a zip archive that torch.save did not write; if it holds a model's files, unzip it",
        file);
  }
  if (members.contains("byteorder") && archive.read("byteorder") != "little") {
    fail(ErrorKind::format,
         "{}: was saved on a big-endian machine; read it here with torch.load, and write it with "
         "torch.save",
         file);
  }
}

// Five pickles come first: the magic number, a version, facts about the machine, the object, and
// the storages' keys. Each storage then follows its number of elements, always little-endian.
std::vector<IndexEntry> parse_legacy(const FileProbe& file) {
  ByteCursor in(file);
  for (int i = 0; i < 3; ++i) skip_pickle(in);
  const std::uint64_t begin = in.position();
  for (int i = 0; i < 2; ++i) skip_pickle(in);
  std::uint64_t end = in.position();
  const auto answer = unpickle(PickleKind::legacy, in.since(begin), file.name);

  std::map<std::string, Extent> storages;
  for (const nlohmann::json& row : answer.at("storages")) {
    const Extent storage{end + sizeof(std::uint64_t),
                         std::min<std::uint64_t>(count_from(row.at(1)), INT64_MAX)};
    storages[row.at(0)] = storage;
    end = storage.end();
    if (end > file.size) fail_truncated(file.name, file.size, end - file.size, false);
  }
  if (end < file.size)
    fail(ErrorKind::format, "{}: has {} stray bytes after its last storage", file.name,
         file.size - end);
  std::vector<IndexEntry> entries;
  for (const StorageView& view : views_in(answer))
    entries.push_back(entry_for(view, storages[view.storage], file.name));
  return entries;
}

bool sniff_torch(std::string_view start) {
  return start.starts_with(zip_magic) || start.starts_with(legacy_magic);
}

TensorIndex parse_torch(const FileProbe& file, bool /*wants_checksums*/) {
  if (file.name.ends_with(".distcp")) {
    fail(ErrorKind::format,
         "{}: is one file of a DCP checkpoint; give the folder that holds it and its .metadata",
         file.name);
  }
  if (file.start.starts_with(legacy_magic))
    return {.entries = reading_answer(file.name, [&] { return parse_legacy(file); })};
  KnownPickles known;
  return {.entries = parse_archive(file, {0, file.size}, known)};
}

// ".bin" is left out, since raw tokens and much else have that extension too.
constexpr std::array<std::string_view, 3> torch_extensions{".pt", ".pth", ".ckpt"};

}  // namespace

const Format torch_format{torch_extensions, sniff_torch, parse_torch};

const std::vector<StorageView>& KnownPickles::views_of(std::string pickle, std::string_view file) {
  const std::lock_guard lock(mutex_);
  if (const auto found = views_.find(pickle); found != views_.end()) return found->second;
  auto views = reading_answer(file, [&] {
    return views_in(unpickle(PickleKind::archive, without_unused_memos(pickle), file));
  });
  return views_.emplace(std::move(pickle), std::move(views)).first->second;
}

std::vector<IndexEntry> parse_archive(const FileProbe& file, Extent within, KnownPickles& known) {
  const ZipArchive archive(file, within);
  check_is_checkpoint(archive, file.name);
  const std::vector<StorageView>& views = known.views_of(archive.read("data.pkl"), file.name);
  std::vector<std::string> members;
  members.reserve(views.size());
  for (const StorageView& view : views) {
    if (view.entry.fault.empty()) members.push_back("data/" + view.storage);
  }
  const std::vector<Extent> storages = archive.locate(members);
  std::vector<IndexEntry> entries;
  entries.reserve(views.size());
  auto storage = storages.begin();
  for (const StorageView& view : views)
    entries.push_back(entry_for(view, view.entry.fault.empty() ? *storage++ : Extent{}, file.name));
  return entries;
}

std::optional<DType> dtype_from_torch(std::string_view name) {
  using enum DType;
  static constexpr auto dtypes = std::to_array<std::pair<std::string_view, DType>>({
      {"bfloat16", bf16},
      {"float16", f16},
      {"float32", f32},
      {"float64", f64},
      {"bool", boolean},
      {"uint8", u8},
      {"int8", i8},
      {"uint16", u16},
      {"int16", i16},
      {"uint32", u32},
      {"int32", i32},
      {"uint64", u64},
      {"int64", i64},
      {"complex64", c64},
      {"float4_e2m1fn_x2", f4},
      {"float8_e4m3fn", f8_e4m3},
      {"float8_e5m2", f8_e5m2},
      {"float8_e4m3fnuz", f8_e4m3fnuz},
      {"float8_e5m2fnuz", f8_e5m2fnuz},
      {"float8_e8m0fnu", f8_e8m0},
  });
  for (const auto& [known, dtype] : dtypes) {
    if (name.substr(name.find('.') + 1) == known) return dtype;
  }
  return std::nullopt;
}

std::string dtype_fault(std::string_view name) {
  return fmt::format("has the dtype {}, which Headrace and safetensors lack", quote(name));
}

Shape stored_sizes(Shape sizes, DType dtype) {
  if (dtype == DType::f4 && !sizes.empty()) sizes.back() *= 2;
  return sizes;
}

}  // namespace headrace::format::torch
