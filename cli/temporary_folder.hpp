// Folders that remove themselves.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

namespace headrace::cli {

/// A new folder, which the destructor removes with its contents.
class TemporaryFolder {
 public:
  /// Creates the folder in TMPDIR, or else in `fallback`.
  explicit TemporaryFolder(const char* fallback);
  /// Creates the folder in `parent`. `advice` is appended to the error message.
  TemporaryFolder(const std::filesystem::path& parent, const std::string& prefix,
                  const char* advice);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// A hidden TemporaryFolder for large files. A small child process removes it if this process is
/// killed or crashes.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return folder_.path(); }

 private:
  TemporaryFolder folder_;
  int cleaner_pipe_ = -1;
  pid_t cleaner_ = -1;
};

}  // namespace headrace::cli
