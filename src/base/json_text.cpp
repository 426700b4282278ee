#include "json_text.hpp"

#include "fail.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// The library's own hook for this takes time quadratic in an object's members.
bool nests_too_deep(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size() && depth <= max_json_depth; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if (text.substr(i, 2) == "//")
      i = std::min(text.find_first_of("\r\n", i), text.size());
    else if (text.substr(i, 2) == "/*")
      i = std::min(text.find("*/", i + 2), text.size()) + 1;
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
  }
  return depth > max_json_depth;
}

}  // namespace

std::string json_error_text(const nlohmann::json::exception& error) {
  std::string_view text = error.what();
  text.remove_prefix(text.find(' ') + 1);
  return std::string(text.substr(0, std::min<std::size_t>(text.find("; last read"), 200)));
}

std::string json_string(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    fail(ErrorKind::argument, "{} cannot be saved: names and metadata must be UTF-8", quote(text));
  }
}

nlohmann::json parse_json_object(std::string_view text, std::string_view file, ErrorKind kind,
                                 Comments comments) {
  refuse_utf16(text, file, kind);
  if (nests_too_deep(text)) fail(kind, "{}: nests deeper than {} levels", file, max_json_depth);
  try {
    auto json = nlohmann::json::parse(text, nullptr, true, comments == Comments::allowed);
    if (!json.is_object()) fail(kind, "{}: must hold a JSON object", file);
    return json;
  } catch (const nlohmann::json::exception& error) {
    fail(kind, "{}: is not valid JSON: {}", file, json_error_text(error));
  }
}

}  // namespace headrace
