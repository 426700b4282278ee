// Operations on local names, for code that handles what only a drive has: links, permissions and
// renaming. Other code asks a Backend. Each function throws an Error that names the path.
#pragma once

#include <sys/types.h>

#include <filesystem>

namespace headrace::storage::local {

/// Makes the changes to the names in a folder durable.
void sync_folder(const std::filesystem::path& folder);
/// Makes the folder and any missing parents, durably. Returns whether the folder is new. `mode`
/// applies to the folder alone. The caller is about to write there, so `check_mount_writable`
/// applies.
bool make_folders(const std::filesystem::path& folder, mode_t mode = 0777);

/// Makes an empty file, which must not exist yet. The umask applies to `mode`.
void create_file(const std::filesystem::path& path, mode_t mode);
/// Renames a file. That is durable after `sync_folder`.
void move_file(const std::filesystem::path& from, const std::filesystem::path& to);
/// The file need not exist. The removal is durable after `sync_folder`.
void remove_file(const std::filesystem::path& path);

/// Whether anything has this name, even a broken link. Throws if that cannot be found out.
bool path_exists(const std::filesystem::path& path);

}  // namespace headrace::storage::local
