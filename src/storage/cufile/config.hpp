#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace headrace::storage::cufile {

/// The settings in cufile.json, as overridden by the CUFILE_* variables. Keys have dots, as in
/// "properties.allow_compat_mode". A value of the wrong type is an error.
class Config {
 public:
  /// Reads the first that exists of CUFILE_ENV_PATH_JSON, and etc/cufile.json under `root`.
  /// Throws if it cannot be read or parsed.
  explicit Config(const std::filesystem::path& root = "/");

  std::optional<std::string> text(const std::string& key) const;
  std::optional<bool> flag(const std::string& key) const;
  std::optional<std::uint64_t> number(const std::string& key) const;
  /// The strings in an array.
  std::vector<std::string> list(const std::string& key) const;

 private:
  std::string path_;
  std::map<std::string, std::string> values_;
};

}  // namespace headrace::storage::cufile
