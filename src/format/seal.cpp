#include "seal.hpp"

#include <cerrno>

#include "crc32c.hpp"
#include "fail.hpp"

namespace headrace {
namespace {

constexpr std::size_t digits = 8;
constexpr std::string_view key = blank_seal.substr(0, blank_seal.size() - digits - 1);

std::string digest_of(std::string_view blank_text) {
  return fmt::format("{:08x}", crc32c(std::as_bytes(std::span(blank_text))));
}

}  // namespace

std::string seal(std::string& text) {
  std::string digest = digest_of(text);
  text.replace(text.find(key) + key.size(), digits, digest);
  return digest;
}

std::optional<std::string> intact_seal(std::string_view text) {
  const std::size_t at = text.find(key);
  if (at == std::string_view::npos) return std::nullopt;
  std::string digest = digest_of(std::string(text).replace(at + key.size(), digits, digits, '0'));
  if (text.substr(at + key.size(), digits) != digest) return std::nullopt;
  return digest;
}

void check_version(std::uint64_t version, std::string_view file) {
  if (version == 0) fail(ErrorKind::format, "{}: has no valid format version", file);
  if (version <= format_version) return;
  throw Error(ErrorKind::format,
              fmt::format("{}: has format version {}, and this Headrace reads up to {}; upgrade it",
                          file, version, format_version),
              ENOTSUP);
}

}  // namespace headrace
