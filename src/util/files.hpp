// Reading and replacing small local files whole, and other helpers for local paths.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/arithmetic.hpp"

namespace headrace::inline util {

/// The absolute path, with links resolved as far as it exists. It never fails.
std::filesystem::path resolve_links(const std::filesystem::path& path);

/// The entries of a folder, in no order. Unlike one pass of readdir, this has a name that another
/// process is replacing by a rename, which btrfs passes over.
std::vector<std::filesystem::directory_entry> entries_of(const std::filesystem::path& folder,
                                                         std::error_code& error);

/// Writes a file's dirty pages back, and drops its pages from the cache as far as the kernel will.
/// It never fails.
void drop_from_page_cache(const std::filesystem::path& path);

/// Replaces a regular file atomically, and keeps its permissions. A link is followed. A pipe or a
/// device is written in place.
void replace_file(const std::filesystem::path& path, std::string_view text);
/// Throws if `replace_file` would fail because the folder is missing or cannot be written.
void check_replaceable(const std::filesystem::path& path);
/// Guards against overwriting the wrong file: throws if the file is not empty and lacks `mark` in
/// its first 256 bytes. `kind` completes the message "exists and is not ...".
void check_file_type(const std::filesystem::path& path, std::string_view mark,
                     std::string_view kind);

}  // namespace headrace::inline util

namespace headrace::inline util {

/// Reads a whole file of up to `max_size` bytes. Unset, with errno set, if it cannot be read.
std::optional<std::string> read_small_file(const std::filesystem::path& path,
                                           std::uint64_t max_size = MiB);

/// Replaces a leading "~" or "~user" with that home folder, as a shell does. Any other path, and
/// one whose user does not exist, is returned unchanged.
std::filesystem::path expand_home(const std::filesystem::path& path);

}  // namespace headrace::inline util
