#include "node/json_text.hpp"

#include "node/memory.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::node {
namespace {

struct Outline {
  bool nests_too_deep = false;
  std::uint64_t tree_bytes = 0;  // about the most that the parsed tree takes at any time
};

// The heap memory that the JSON library takes for what a character starts.
std::uint64_t tree_bytes_for(char c) {
  constexpr std::uint64_t element = 3 * sizeof(nlohmann::json);  // while its array is regrown
  if (c == '{') return 64;
  if (c == '[') return 32 + element;
  if (c == ',') return element;
  return c == ':' || c == '"' ? 24 : 0;
}

// The library's own hook for limiting the depth takes time quadratic in an object's members.
Outline outline_of(std::string_view text) {
  Outline outline{.tree_bytes = 2 * text.size()};
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size() && depth <= max_json_depth; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted && c != '"') continue;
    if (text.substr(i, 2) == "//")
      i = std::min(text.find_first_of("\r\n", i), text.size());
    else if (text.substr(i, 2) == "/*")
      i = std::min(text.find("*/", i + 2), text.size()) + 1;
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
    outline.tree_bytes += tree_bytes_for(c);
  }
  outline.nests_too_deep = depth > max_json_depth;
  return outline;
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
  const Outline outline = outline_of(text);
  if (outline.nests_too_deep) fail(kind, "{}: nests deeper than {} levels", file, max_json_depth);
  // Destroying a tree allocates, so running out of memory while one exists can abort the process.
  check_host_memory(file, outline.tree_bytes);
  try {
    auto json = nlohmann::json::parse(text, nullptr, true, comments == Comments::allowed);
    if (!json.is_object()) fail(kind, "{}: must hold a JSON object", file);
    return json;
  } catch (const nlohmann::json::exception& error) {
    fail(kind, "{}: is not valid JSON: {}", file, json_error_text(error));
  }
}

}  // namespace headrace::node
