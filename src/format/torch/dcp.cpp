#include "format/torch/dcp.hpp"

#include <algorithm>

#include "format/shard_index.hpp"
#include "format/torch/opcodes.hpp"
#include "format/torch/torch_file.hpp"
#include "format/torch/unpickler.hpp"
#include "util/cancel.hpp"
#include "util/crc32c.hpp"

namespace headrace::format::torch {
namespace {

struct StoredTile {
  Manifest::Tile tile;
  Extent archive;
};

// A place in the answer is [file, offset, length].
DcpMetadata::Value place_from(const nlohmann::json& place, std::string_view file) {
  return {confined_name(place.at(0), file), {count_from(place.at(1)), count_from(place.at(2))}};
}

// A tensor's row in the answer is [name, dtype, shape, tiles], and a tile is [corner, shape,
// place].
DcpMetadata metadata_from(const nlohmann::json& answer, const std::string& digest,
                          std::string_view file) {
  DcpMetadata metadata{.planner_data = answer.at("planner_data").dump()};
  Manifest& manifest = metadata.manifest;
  std::map<std::string, std::vector<StoredTile>> by_file;
  for (const nlohmann::json& row : answer.at("tensors")) {
    const std::string name = row.at(0);
    const std::string dtype_name = row.at(1);
    const std::optional<DType> known = dtype_from_torch(dtype_name);
    if (!known) metadata.faults[name] = dtype_fault(dtype_name);
    const DType dtype = known.value_or(DType::u8);
    const auto sizes = [&](const auto& json) { return stored_sizes(shape_from(json), dtype); };
    for (const nlohmann::json& tile : row.at(3)) {
      const DcpMetadata::Value place = place_from(tile.at(2), file);
      by_file[place.file].push_back(
          {{manifest.tensors.size(), {sizes(tile.at(0)), sizes(tile.at(1))}}, place.archive});
    }
    manifest.tensors.push_back({name, dtype, sizes(row.at(2))});
  }
  for (const nlohmann::json& row : answer.at("values")) {
    const DcpMetadata::Value& value = metadata.values[row.at(0)] = place_from(row.at(1), file);
    by_file.try_emplace(value.file);
  }
  for (auto& [name, stored] : by_file) {
    std::ranges::sort(stored, {}, [](const StoredTile& each) { return each.archive.offset; });
    Manifest::File& listed = manifest.files.emplace_back(Manifest::File{name, digest});
    std::vector<Extent>& archives = metadata.archives.emplace_back();
    for (auto& [tile, archive] : stored) {
      if (!archives.empty() && archive.offset - archives.back().offset < archives.back().size)
        fail(ErrorKind::format, "{}: places two tensors at one offset of {}", file, quote(name));
      listed.tiles.push_back(std::move(tile));
      archives.push_back(archive);
    }
  }
  return metadata;
}

}  // namespace

bool looks_like_dcp_metadata(std::string_view start) {
  // The pickle's first opcodes name its class. A safetensors file has JSON from its ninth byte.
  constexpr std::size_t class_name_end = 80;
  return start.starts_with('\x80') && start.find('{') != 8 &&
         start.substr(0, class_name_end).find("checkpoint.metadata") != std::string_view::npos;
}

DcpMetadata parse_dcp_metadata(const FileProbe& file) {
  ByteCursor in(file);
  skip_pickle(in);
  const std::string pickle = in.since(0);
  const std::string digest = fmt::format("{:08x}", crc32c(std::as_bytes(std::span(pickle))));
  DcpMetadata metadata = reading_answer(file.name, [&] {
    return metadata_from(unpickle(PickleKind::dcp, pickle, file.name), digest, file.name);
  });
  check_coverage(metadata.manifest, file.name);
  return metadata;
}

// Only an archive's own pickle has the strides of its tile. Tiles of one shape and dtype have equal
// pickles, so few pickles need Python.
TensorIndex parse_dcp_file(const FileProbe& file, const DcpMetadata& metadata, std::size_t number) {
  const std::vector<Manifest::Tile>& tiles = metadata.manifest.files[number].tiles;
  TensorIndex index;
  index.entries.resize(tiles.size());
  const auto parse_tile = [&](std::size_t i) {
    const TensorInfo& whole = metadata.manifest.tensors[tiles[i].tensor];
    std::vector<IndexEntry> found;
    try {
      found = parse_archive(file, metadata.archives[number][i], *metadata.pickles);
    } catch (const Error& error) {
      throw with_message(error, fmt::format("{} (reading {})", error.what(), quote(whole.name)));
    }
    if (found.size() != 1 ||
        (found[0].fault.empty() &&
         (found[0].info.dtype != whole.dtype || found[0].info.shape != tiles[i].box.shape))) {
      fail(ErrorKind::format,
           "{}: does not hold tensor {} as .metadata lists it; the two may be from different saves",
           file.name, quote(whole.name));
    }
    index.entries[i] = std::move(found[0]);
    index.entries[i].info.name = whole.name;
    // A shard sorts its entries by offset, and the tiles must keep their order.
    if (!index.entries[i].fault.empty())
      index.entries[i].offset = metadata.archives[number][i].offset;
  };
  // Each tile takes two small reads, which on a server or a cold drive mostly wait.
  constexpr std::size_t tiles_per_task = 16;
  parallel_for((tiles.size() + tiles_per_task - 1) / tiles_per_task, [&](std::size_t task) {
    for (std::size_t i = task * tiles_per_task;
         i < std::min(tiles.size(), (task + 1) * tiles_per_task); ++i)
      parse_tile(i);
  });
  return index;
}

}  // namespace headrace::format::torch
