#include "storage/cufile/config.hpp"

#include <array>
#include <cstdlib>

#include "node/json_text.hpp"
#include "node/system.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::cufile {
namespace {

constexpr std::array<std::pair<const char*, const char*>, 5> variables{{
    {"CUFILE_ALLOW_COMPAT_MODE", "properties.allow_compat_mode"},
    {"CUFILE_FORCE_COMPAT_MODE", "properties.force_compat_mode"},
    {"CUFILE_USE_PCIP2PDMA", "properties.use_pci_p2pdma"},
    {"CUFILE_LOGFILE_PATH", "logging.file"},
    {"CUFILE_LOGGING_LEVEL", "logging.level"},
}};

void flatten(const nlohmann::json& object, const std::string& prefix,
             std::map<std::string, std::string>& values) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object()) {
      flatten(value, prefix + key + '.', values);
    } else if (!value.is_null()) {
      values[prefix + key] = value.is_string() ? value.get<std::string>() : value.dump();
    }
  }
}

}  // namespace

Config::Config(const std::filesystem::path& root) {
  const std::string named = node::environment_variable({"CUFILE_ENV_PATH_JSON"});
  // NVIDIA's library ignores a name that does not exist, and DeepSpeed always gives one.
  std::error_code error;
  const bool is_named = std::filesystem::exists(named, error) || error;
  path_ = is_named ? named : (root / "etc/cufile.json").string();
  if (const auto json = read_small_file(path_)) {
    flatten(node::parse_json_object(*json, path_, ErrorKind::argument, node::Comments::allowed), "",
            values_);
  } else if (errno != ENOENT) {
    throw system_failure(path_, "read", errno);
  }
  for (const auto& [name, key] : variables) {
    if (const std::string value = node::environment_variable({name}); !value.empty())
      values_[key] = value;
  }
}

std::optional<std::string> Config::text(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<bool> Config::flag(const std::string& key) const {
  const auto value = text(key);
  if (!value) return std::nullopt;
  if (const auto parsed = parse_flag(*value)) return parsed;
  fail(ErrorKind::argument, "{}, or the CUFILE_* variable over it: {} is {}, not true or false",
       path_, key, quote(*value));
}

std::optional<std::uint64_t> Config::number(const std::string& key) const {
  const auto value = text(key);
  if (!value) return std::nullopt;
  if (const auto parsed = parse_number<std::uint64_t>(*value)) return parsed;
  fail(ErrorKind::argument, "{}: {} is {}, not a whole number", path_, key, quote(*value));
}

std::vector<std::string> Config::list(const std::string& key) const {
  const std::string value = text(key).value_or("[]");
  try {
    return nlohmann::json::parse(value).get<std::vector<std::string>>();
  } catch (const nlohmann::json::exception&) {
    fail(ErrorKind::argument, "{}: {} is {}, not a list of strings", path_, key, quote(value));
  }
}

}  // namespace headrace::storage::cufile
