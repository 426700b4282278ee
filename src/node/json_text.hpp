// Parses JSON from files that a person may have written, within limits on depth and on host memory.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "headrace/error.hpp"

namespace headrace::node {

/// The deepest that arrays and objects may nest, in any JSON that Headrace reads.
inline constexpr int max_json_depth = 127;

/// A parser's message, without its exception id or the input that it quotes.
std::string json_error_text(const nlohmann::json::exception& error);

/// The text as a JSON string. Throws unless it is UTF-8.
std::string json_string(std::string_view text);

enum class Comments : std::uint8_t { refused, allowed };

/// Parses one JSON object, with or without a UTF-8 byte order mark. A failure is an error of the
/// given kind that names `file`.
nlohmann::json parse_json_object(std::string_view text, std::string_view file, ErrorKind kind,
                                 Comments comments = Comments::refused);

}  // namespace headrace::node
