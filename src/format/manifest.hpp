// The manifest of a checkpoint, headrace.json. It is written last, and names every file by the
// digest of its header.
//
// Ranks may each store a different box of one tensor. Such a stored box is a tile, and the tiles of
// a tensor hold each of its elements exactly once.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/tensor.hpp"

namespace headrace::format {

inline constexpr std::string_view manifest_name = "headrace.json";

/// A rectangular range of a tensor's elements.
struct Box {
  Shape corner;  ///< The index of its first element.
  Shape shape;
};

struct Manifest {
  struct Tile {
    std::size_t tensor = 0;  ///< An index into `tensors`.
    Box box;
  };
  struct File {
    std::string name;    ///< Relative to the manifest's folder.
    std::string digest;  ///< The digest of the file's header.
    std::vector<Tile> tiles;
  };

  std::vector<TensorInfo> tensors;
  std::vector<File> files;
  std::map<std::string, std::string> metadata;
};

/// Whether a file with these first bytes is a manifest.
bool looks_like_manifest(std::string_view start);

/// Throws unless the tiles hold each element of every tensor exactly once.
void check_coverage(const Manifest& manifest, std::string_view file);

/// Both throw unless the tiles cover every tensor.
std::string manifest_text(const Manifest& manifest, std::string_view file);
Manifest parse_manifest(std::string_view text, std::string_view file);

}  // namespace headrace::format
