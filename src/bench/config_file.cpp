#include "fail.hpp"
#include "headrace/detail/bench.hpp"
#include "headrace/detail/files.hpp"
#include "json_text.hpp"
#include "settings.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace::detail {
namespace {

nlohmann::json read_config(const std::filesystem::path& path) {
  const auto text = read_small_file(path);
  if (!text && errno != ENOENT) throw system_failure(path.string(), "read", errno);
  if (!text || trim(*text).empty()) return nlohmann::json::object();
  return parse_json_object(*text, path.string(), ErrorKind::argument);
}

}  // namespace

void check_config(const std::filesystem::path& path) {
  check_replaceable(path);
  const nlohmann::json config = read_config(path);
  // So that some other JSON file is not taken for one.
  Options options;
  set_options(options, config, path.string());
}

void update_config(const std::filesystem::path& path,
                   const std::map<std::string, std::uint64_t>& options) {
  nlohmann::json config = read_config(path);
  config.update(options);
  replace_file(path, config.dump(2) + '\n');
}

}  // namespace headrace::detail
