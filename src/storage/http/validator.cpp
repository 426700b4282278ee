#include "storage/http/validator.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "storage/hasher.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// Reproducible builds give every file a fixed date: in 1970, 1980, 2000 or 2010.
constexpr std::time_t first_real_date = 1'293'840'000;  // the start of 2011
// The clock of a server's file system may be a little ahead of the server's own.
constexpr std::time_t max_clock_lead = 5;

bool contains_number(std::string_view tag, std::uint64_t number) {
  return std::ranges::any_of(std::array{10, 16, 36}, [&](int base) {
    std::array<char, 20> digits{};
    const char* const end = std::to_chars(digits.begin(), digits.end(), number, base).ptr;
    return tag.find(std::string_view(digits.data(), end)) != std::string_view::npos;
  });
}

// An object store gives each upload of other bytes another ETag, whatever the ETag looks like.
bool is_from_object_store(const Reply& reply) {
  return std::ranges::any_of(std::array{"x-amz-request-id", "x-goog-generation", "x-ms-blob-type"},
                             [&](const char* name) { return reply.headers.contains(name); });
}

// The ETags of lighttpd and Starlette are hashes of the file's date and size, and that of IIS is
// the date in units of its own. Starlette runs in one of the last four servers.
bool server_hides_date_in_tag(const Reply& reply) {
  const std::string server = lower_case(reply.header("server"));
  return std::ranges::any_of(
      std::array{"lighttpd", "microsoft-iis", "uvicorn", "hypercorn", "granian", "daphne"},
      [&](const char* name) { return server.starts_with(name); });
}

// Recognizes Starlette's ETag behind a proxy. That needs a date in whole seconds, which is what
// archives and build tools give files.
bool is_hash_of_date(std::string_view tag, std::time_t date, std::uint64_t size) {
  try {
    return tag.find(Hasher("MD5").add(fmt::format("{}.0-{}", date, size)).finish()) !=
           std::string_view::npos;
  } catch (const Error&) {
    return false;
  }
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
  // nginx, Apache, Caddy and Werkzeug make an ETag by printing the file's date and size.
  const bool is_printed = contains_number(tag, size) ||
                          (is_real_date && contains_number(tag, static_cast<std::uint64_t>(date)));
  // Under a fixed date, any ETag may be a hash that never changes.
  const auto may_be_hashed = [&] {
    return !modified.empty() &&
           (!is_real_date || server_hides_date_in_tag(reply) || is_hash_of_date(tag, date, size));
  };
  const bool follows_content =
      is_strong && (is_from_object_store(reply) || (!is_printed && !may_be_hashed()));
  if (!follows_content) digest = reply.header("repr-digest");
  if (follows_content || !digest.empty()) {
    strength = Strength::tag;
  } else if (!is_real_date) {
    if (is_strong && (modified.empty() || !is_printed)) strength = Strength::dated_tag;
  } else {
    strength = is_strong ? Strength::dated_tag : Strength::date;
    const std::time_t now = parse_http_date(reply.header("date")).value_or(std::time(nullptr));
    is_recent = date >= now && date - now <= max_clock_lead;
  }
}

// Replicas may give one ETag under different dates.
bool Validator::matches(const Reply& reply) const {
  return reply.header("etag") == tag && (digest.empty() || reply.header("repr-digest") == digest) &&
         (has_strong_tag() || reply.header("last-modified") == modified);
}

}  // namespace headrace::storage::http
