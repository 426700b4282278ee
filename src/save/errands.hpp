// Which files `cp`, `pack` and `unpack` write, and from what.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "writer.hpp"

namespace headrace {

enum class Form : std::uint8_t { plain, packed };

struct FileErrand {
  std::filesystem::path from;  ///< Of a shard that an index lists, it is as listed.
  std::filesystem::path to;
  bool is_shard = false;
};

struct CopyPlan {
  std::vector<FileErrand> errands;
  /// The destination folder. Unset where the source is one file.
  std::optional<std::filesystem::path> root;
  /// Whether the errands come from a listing of the source folder, and not from an index.
  bool is_listed = false;
  /// The source of a lone errand, if planning has opened it. Opening a URL again takes a request.
  std::unique_ptr<Store> opened;
};

/// Plans `cp`. Writes nothing, and throws where one errand would undo another.
CopyPlan plan_copy(const std::filesystem::path& source, const std::filesystem::path& destination,
                   const Runtime& runtime);

/// Plans `pack` or `unpack` likewise. Also throws where a loader would not take what the errands
/// write. The context's tally is told of packed files that are left out.
CopyPlan plan_repack(const std::filesystem::path& source, const std::filesystem::path& destination,
                     Form form, const WriteContext& context);

}  // namespace headrace
