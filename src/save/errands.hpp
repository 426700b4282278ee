// Which files `pack` and `unpack` write, and from what.
#pragma once

#include <filesystem>
#include <vector>

#include "writer.hpp"

namespace headrace {

enum class Form : std::uint8_t { plain, packed };

struct FileErrand {
  std::filesystem::path from;  ///< Of a shard that an index lists, it is as listed.
  std::filesystem::path to;
  bool is_shard = false;
};

/// Throws where two errands write one file, or one replaces what another reads.
void check_apart(const std::vector<FileErrand>& errands);

/// In order: an index or a manifest comes after its shards. It writes nothing, and throws where a
/// loader would not take what the errands write, or one would undo another. The context's tally is
/// told of packed files that are left out.
std::vector<FileErrand> errands_for(const std::filesystem::path& source,
                                    const std::filesystem::path& destination, Form form,
                                    const WriteContext& context);

}  // namespace headrace
