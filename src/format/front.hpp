// All that comes before the tensors, in a safetensors file or in a packed one.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "frames.hpp"
#include "safetensors.hpp"

namespace headrace {

struct Front {
  std::string text;  ///< The safetensors file, up to its data.
  Header header;
  std::unique_ptr<const Frames> frames;  ///< Null unless it is packed.
};

/// Gives an extent of the file.
using ReadExtent = std::function<std::string(Extent)>;

/// Asks for nothing that the file's size does not bear out.
Front parse_front(const ReadExtent& read, std::uint64_t file_size, std::string_view file,
                  const Poll& poll);

}  // namespace headrace
