// Refusing a mount that lacks what Headrace's writes need, as most mounted buckets do.
#pragma once

#include <filesystem>

namespace headrace::inline util {

/// Throws ErrorCause::unsupported if the mount cannot rename (ENOSYS), or writes only in sequence
/// (ESPIPE). The mount is that of the nearest folder at or above `path`, which must be absolute.
///
/// Only mounts that a program serves, by FUSE or 9P, are tried, with a hidden folder that is
/// removed again. Any other failure, such as a lack of rights or room, is left to the real write.
void check_mount_writable(const std::filesystem::path& path);

}  // namespace headrace::inline util
