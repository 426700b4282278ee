#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace headrace::cli {

/// A new folder. It is removed with all that it holds.
class TemporaryFolder {
 public:
  /// In TMPDIR, or else in `usual`.
  explicit TemporaryFolder(const char* usual)
      : TemporaryFolder(temporary_files_or(usual), "headrace-", " (set TMPDIR)") {}

  TemporaryFolder(const std::filesystem::path& parent, const std::string& prefix,
                  const char* advice) {
    std::string name = std::filesystem::absolute(parent) / (prefix + "XXXXXX");
    if (::mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot make a folder in " + parent.string() + advice);
    }
    path_ = std::filesystem::canonical(name);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  static const char* temporary_files_or(const char* usual) {
    const char* chosen = std::getenv("TMPDIR");
    return chosen != nullptr && *chosen != '\0' ? chosen : usual;
  }

  std::filesystem::path path_;
};

}  // namespace headrace::cli
