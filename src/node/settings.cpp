#include "node/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "node/json_text.hpp"
#include "node/system.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::node {
namespace {

struct Number {
  std::string_view key;
  std::optional<std::uint64_t> Options::* option;
  std::uint64_t Settings::* setting;
  std::uint64_t min;
  std::uint64_t max;
};

struct Switch {
  std::string_view key;
  std::optional<bool> Options::* option;
  bool Settings::* setting;  // null for one that may stay unset
};

struct Text {
  std::string_view key;
  std::optional<std::string> Options::* option;
  std::string Settings::* setting;
};

constexpr std::array numbers{
    Number{"threads", &Options::threads, &Settings::threads, 1, 1024},
    Number{"pinned_budget", &Options::pinned_budget, &Settings::pinned_budget, MiB, MiB * MiB},
    Number{"scratch_budget", &Options::scratch_budget, &Settings::scratch_budget, MiB, MiB * MiB},
    Number{"decode_gpu_budget", &Options::decode_gpu_budget, &Settings::decode_gpu_budget, 0,
           MiB * MiB},
    Number{"chunk_size", &Options::chunk_size, &Settings::chunk_size, 128 * KiB, 256 * MiB},
    Number{"queue_depth", &Options::queue_depth, &Settings::queue_depth, 1, 1024},
    Number{"snapshot_gpu_budget", &Options::snapshot_gpu_budget, &Settings::snapshot_gpu_budget, 0,
           MiB * MiB},
    Number{"snapshot_host_budget", &Options::snapshot_host_budget, &Settings::snapshot_host_budget,
           0, KiB * MiB * MiB},
    Number{"connections", &Options::connections, &Settings::connections, 1, 1024},
    Number{"retry_seconds", &Options::retry_seconds, &Settings::retry_seconds, 1, 86400},
    Number{"cache_size", &Options::cache_size, &Settings::cache_size, 0, KiB * MiB * MiB},
};

constexpr std::array switches{
    Switch{"io_uring", &Options::io_uring, &Settings::io_uring},
    Switch{"mapped", &Options::mapped, &Settings::mapped},
    Switch{"direct", &Options::direct, &Settings::direct},
    Switch{"force_cufile", &Options::force_cufile, &Settings::force_cufile},
    Switch{"counters", &Options::counters, &Settings::counters},
    Switch{"trust_file_dates", &Options::trust_file_dates, &Settings::trust_file_dates},
    Switch{"trust_server_dates", &Options::trust_server_dates, &Settings::trust_server_dates},
    Switch{"s3_path_style", &Options::s3_path_style, nullptr},
    Switch{"s3_requester_pays", &Options::s3_requester_pays, &Settings::s3_requester_pays},
};

constexpr std::array texts{
    Text{"cufile_library", &Options::cufile_library, &Settings::cufile_library},
    Text{"trace", &Options::trace, &Settings::trace},
    Text{"cache_dir", &Options::cache_dir, &Settings::cache_dir},
    Text{"s3_endpoint", &Options::s3_endpoint, &Settings::s3_endpoint},
    Text{"s3_region", &Options::s3_region, &Settings::s3_region},
    Text{"s3_encryption", &Options::s3_encryption, &Settings::s3_encryption},
    Text{"s3_kms_key_id", &Options::s3_kms_key_id, &Settings::s3_kms_key_id},
    Text{"s3_customer_key", &Options::s3_customer_key, &Settings::s3_customer_key},
};

constexpr std::string_view page_cache_key = "page_cache";
// In the order of the enumeration.
constexpr std::array<std::string_view, 3> page_cache_modes{"auto", "fill", "bypass"};

std::string_view nearest_key(std::string_view key) {
  std::vector<std::string_view> keys{page_cache_key};
  keys.reserve(1 + texts.size() + numbers.size() + switches.size());
  for (const Text& text : texts) keys.push_back(text.key);
  for (const Number& number : numbers) keys.push_back(number.key);
  for (const Switch& flag : switches) keys.push_back(flag.key);
  return nearest_word(key, keys);
}

std::uint64_t in_range(const Number& number, std::uint64_t value) {
  if (value < number.min || value > number.max) {
    fail(ErrorKind::argument, "option {} is {}, but must be from {} to {}", number.key, value,
         number.min, number.max);
  }
  return value;
}

std::uint64_t parse_size(const Number& number, std::string_view text) {
  if (const auto value = parse_bytes(text)) return in_range(number, *value);
  fail(ErrorKind::argument, "option {} is {}, but must be a whole number{}", number.key,
       quote(text), number.max > MiB ? " of bytes, or a size such as 16MiB" : "");
}

bool parse_switch(std::string_view key, std::string_view text) {
  if (const auto value = parse_flag(text)) return *value;
  fail(ErrorKind::argument, "option {} is {}, but must be true or false", key, quote(text));
}

void set_from(std::string_view origin, Options& options, std::string_view key,
              std::string_view value) {
  try {
    options.set(key, value);
  } catch (const Error& error) {
    fail(ErrorKind::argument, "{}: {}", origin, error.what());
  }
}

void read_config_file(Options& options) {
  const char* path = std::getenv("HEADRACE_CONFIG");
  if (path == nullptr || *path == '\0') return;
  const std::string origin = fmt::format("{} (HEADRACE_CONFIG)", path);
  const auto text = read_small_file(expand_home(std::filesystem::path(path)));
  if (!text) throw system_failure(origin, "read", errno);
  set_options(options, parse_json_object(*text, origin, ErrorKind::argument), origin);
}

void read_variables(Options& options) {
  constexpr std::string_view prefix = "HEADRACE_";
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const std::size_t equals = variable.find('=');
    if (!variable.starts_with(prefix) || equals >= variable.size() - 1) continue;
    const std::string_view name = variable.substr(0, equals);
    const std::string key = lower_case(name.substr(prefix.size()));
    // Others share the prefix (Kubernetes sets HEADRACE_PORT for a service of that name), so only
    // a near miss counts as a misspelt option.
    if (edit_distance(key, nearest_key(key)) > 2) continue;
    set_from(name, options, key, variable.substr(equals + 1));
  }
}

}  // namespace

}  // namespace headrace::node

namespace headrace {

void Options::set(std::string_view key, std::string_view value) {
  if (const auto* number = std::ranges::find(node::numbers, key, &node::Number::key);
      number != node::numbers.end()) {
    this->*number->option = node::parse_size(*number, trim(value));
  } else if (const auto* flag = std::ranges::find(node::switches, key, &node::Switch::key);
             flag != node::switches.end()) {
    this->*flag->option = node::parse_switch(key, trim(value));
  } else if (const auto* text = std::ranges::find(node::texts, key, &node::Text::key);
             text != node::texts.end()) {
    this->*text->option = value;
  } else if (key == node::page_cache_key) {
    page_cache = static_cast<PageCacheMode>(
        parse_name(trim(value), node::page_cache_modes, "page_cache mode", "auto, fill or bypass"));
  } else {
    fail(ErrorKind::argument, "unknown option {}; did you mean '{}'?", quote(key),
         node::nearest_key(key));
  }
}

}  // namespace headrace

namespace headrace::node {

void set_options(Options& options, const nlohmann::json& json, std::string_view origin) {
  for (const auto& [key, value] : json.items()) {
    if (value.is_null()) continue;
    set_from(origin, options, key, value.is_string() ? value.get<std::string>() : value.dump());
  }
}

Settings resolve_settings(const Options& arguments) {
  Options ambient;
  read_config_file(ambient);
  read_variables(ambient);
  Settings settings;
  for (const Options& layer : {ambient, arguments}) {
    for (const Number& number : numbers) {
      if (const auto value = layer.*number.option)
        settings.*number.setting = in_range(number, *value);
    }
    for (const Switch& flag : switches) {
      const auto value = layer.*flag.option;
      if (value && flag.setting != nullptr) settings.*flag.setting = *value;
    }
    for (const Text& text : texts) {
      if (const auto& value = layer.*text.option) settings.*text.setting = *value;
    }
    if (layer.page_cache) settings.page_cache = *layer.page_cache;
    if (layer.s3_path_style) settings.s3_path_style = layer.s3_path_style;
  }
  for (std::string* path : {&settings.cufile_library, &settings.trace, &settings.cache_dir})
    *path = expand_home(std::filesystem::path(*path)).string();
  settings.credentials = arguments.credentials;
  return settings;
}

}  // namespace headrace::node
