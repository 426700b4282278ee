// The manifest of a checkpoint. It is written last, and names every file by its digest.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "box.hpp"

namespace headrace {

inline constexpr std::string_view manifest_name = "headrace.json";

struct Manifest {
  struct Part {
    std::size_t tensor = 0;  ///< Its index in `tensors`.
    Box box;
  };
  struct File {
    std::string name;    ///< In the manifest's folder.
    std::string digest;  ///< Of its header.
    std::vector<Part> parts;
  };

  std::vector<TensorInfo> tensors;
  std::vector<File> files;
  std::map<std::string, std::string> metadata;
};

/// From a file's first bytes.
bool looks_like_manifest(std::string_view start);

/// Both throw unless the parts cover every tensor.
std::string manifest_text(const Manifest& manifest, std::string_view file);
Manifest parse_manifest(std::string_view text, std::string_view file);

}  // namespace headrace
