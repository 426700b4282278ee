#include "format/digest.hpp"

#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::format {
namespace {

constexpr std::size_t digest_digits = 8;
constexpr std::string_view digest_member_start =
    blank_digest.substr(0, blank_digest.size() - digest_digits - 1);

std::string digest_of(std::string_view blank_text) {
  return fmt::format("{:08x}", crc32c(std::as_bytes(std::span(blank_text))));
}

}  // namespace

std::string write_digest(std::string& text) {
  std::string digest = digest_of(text);
  text.replace(text.find(digest_member_start) + digest_member_start.size(), digest_digits, digest);
  return digest;
}

std::optional<std::string> verified_digest(std::string_view text) {
  const std::size_t at = text.find(digest_member_start);
  if (at == std::string_view::npos) return std::nullopt;
  std::string digest = digest_of(std::string(text).replace(at + digest_member_start.size(),
                                                           digest_digits, digest_digits, '0'));
  if (text.substr(at + digest_member_start.size(), digest_digits) != digest) return std::nullopt;
  return digest;
}

void check_version(std::uint64_t version, std::string_view file, std::uint64_t newest) {
  if (version == 0) fail(ErrorKind::format, "{}: has no valid format version", file);
  if (version <= newest) return;
  throw Error(ErrorKind::format,
              fmt::format("{}: has format version {}, and this Headrace reads up to {}; upgrade it",
                          file, version, newest),
              ErrorCause::unsupported);
}

}  // namespace headrace::format
