#pragma once

#include <sys/types.h>

#include <filesystem>

#include "temporary_folder.hpp"

namespace headrace::cli {

/// A hidden folder for large files. A small process waits beside this one, and removes the folder
/// if this one is killed or crashes.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return folder_.path(); }

 private:
  TemporaryFolder folder_;
  int lifeline_ = -1;
  pid_t janitor_ = -1;
};

}  // namespace headrace::cli
