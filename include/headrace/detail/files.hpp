// What the command does to whole files. It may change in any release.
#pragma once

#include <filesystem>
#include <string_view>

namespace headrace::detail {

/// Writes a file's pages back, and drops them as far as the kernel will. It does not fail.
void drop_from_page_cache(const std::filesystem::path& path);

/// A regular file is replaced whole or not at all, and keeps its mode. A link is followed.
void replace_file(const std::filesystem::path& path, std::string_view text);
/// Throws if that would fail for want of a folder or of leave to write.
void check_replaceable(const std::filesystem::path& path);
/// Throws if it is a file with something in it, and `mark` is not near its start.
void check_own_kind(const std::filesystem::path& path, std::string_view mark,
                    std::string_view kind);

}  // namespace headrace::detail
