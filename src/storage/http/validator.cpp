#include "storage/http/validator.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace headrace::storage::http {
namespace {

// Reproducible builds give every file a fixed date: in 1970, 1980, 2000 or 2010.
constexpr std::time_t first_real_date = 1'293'840'000;  // the start of 2011
// The clock of a server's file system may be a little ahead of the server's own.
constexpr std::time_t max_clock_lead = 5;

// nginx, Apache, Caddy and others make an ETag by printing the file's date and size.
bool contains_size(std::string_view tag, std::uint64_t size) {
  return std::ranges::any_of(std::array{10, 16, 36}, [&](int base) {
    std::array<char, 20> digits{};
    const char* const end = std::to_chars(digits.begin(), digits.end(), size, base).ptr;
    return tag.find(std::string_view(digits.data(), end)) != std::string_view::npos;
  });
}

}  // namespace

std::optional<std::time_t> parse_http_date(const std::string& text) {
  const std::time_t time = curl_getdate(text.c_str(), nullptr);
  return time == -1 ? std::nullopt : std::optional(time);
}

Validator::Validator(const Reply& reply, std::uint64_t size)
    : tag(reply.header("etag")), modified(reply.header("last-modified")) {
  const bool is_strong = !tag.empty() && !tag.starts_with("W/");
  const std::time_t date = parse_http_date(modified).value_or(0);
  const bool is_real_date = date >= first_real_date;
  if (is_strong && (modified.empty() || !contains_size(tag, size))) {
    // Under a fixed date, a tag that is a hash of date and size never changes either.
    strength = modified.empty() || is_real_date ? Strength::tag : Strength::dated_tag;
  } else if (is_real_date) {
    strength = is_strong ? Strength::dated_tag : Strength::date;
    const std::time_t now = parse_http_date(reply.header("date")).value_or(std::time(nullptr));
    is_recent = date >= now && date - now <= max_clock_lead;
  }
}

// Replicas may give one ETag under different dates.
bool Validator::matches(const Reply& reply) const {
  return reply.header("etag") == tag &&
         (has_strong_tag() || reply.header("last-modified") == modified);
}

}  // namespace headrace::storage::http
