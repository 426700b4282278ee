#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

namespace headrace::cli {

/// A new folder in TMPDIR, or else in `usual`. It is removed with all that it holds.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const char* usual) {
    const char* chosen = std::getenv("TMPDIR");
    const auto parent =
        std::filesystem::absolute(chosen != nullptr && *chosen != '\0' ? chosen : usual);
    std::string name = parent / "headrace-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot make a folder in " + parent.string() + " (set TMPDIR)");
    }
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace headrace::cli
