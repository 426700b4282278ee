// Changes to folders, in the order that survives a loss of power.
#pragma once

#include <filesystem>

#include "runtime.hpp"

namespace headrace {

/// Makes the changes to its names durable.
void sync_folder(const std::filesystem::path& folder);
/// Makes the folder and any missing ones above it, durably, and says whether the folder is new.
/// `mode` applies to the folder alone. Neither function does anything for a URL.
bool make_folders(const std::filesystem::path& folder, mode_t mode = 0777);

/// Makes an empty file, which must not exist yet. The umask applies to `mode`.
void create_file(const std::filesystem::path& path, mode_t mode);

/// These two are durable only after `sync_folder`. A file to remove need not exist.
void move_file(const std::filesystem::path& from, const std::filesystem::path& to);
void remove_file(const std::filesystem::path& path);
/// The same for what may be an object.
void remove_file(const std::filesystem::path& location, const Runtime& runtime);

/// Whether anything has that name. Throws where that cannot be told.
bool is_taken(const std::filesystem::path& path);
bool is_taken(const std::filesystem::path& location, const Runtime& runtime);

/// The absolute path, with "~" expanded and no trailing slash, which outlasts a change of
/// directory. A URL only loses that slash.
std::filesystem::path anchored(const std::filesystem::path& path);
/// With no links or dots, as far as it exists.
std::filesystem::path real_path(const std::filesystem::path& path);

}  // namespace headrace
