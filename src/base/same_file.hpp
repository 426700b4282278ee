#pragma once

#include <sys/stat.h>

#include <filesystem>

namespace headrace {

inline bool is_same_file(const struct stat& facts, int fd) {
  struct stat opened{};
  return ::fstat(fd, &opened) == 0 && facts.st_dev == opened.st_dev &&
         facts.st_ino == opened.st_ino;
}

inline bool is_same_file(int one, int other) {
  struct stat facts{};
  return ::fstat(one, &facts) == 0 && is_same_file(facts, other);
}

/// Whether the path now leads to the file that is open.
inline bool still_names(const std::filesystem::path& path, int fd) {
  struct stat facts{};
  return ::stat(path.c_str(), &facts) == 0 && is_same_file(facts, fd);
}

}  // namespace headrace
