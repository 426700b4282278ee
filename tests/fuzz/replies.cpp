// What servers answer, from the moment that libcurl hands it over.
#include <algorithm>
#include <cstdlib>
#include <set>

#include "fuzz.hpp"
#include "script.hpp"
#include "storage/http/http_store.hpp"
#include "storage/hub/hub.hpp"
#include "storage/s3/multipart.hpp"
#include "storage/s3/s3.hpp"
#include "util/text.hpp"

namespace headrace::fuzz {
namespace {

constexpr std::string_view secret = "0secret0";

std::shared_ptr<storage::http::Network> network() {
  ::setenv("HF_ENDPOINT", "http://127.0.0.1:9", 1);
  ::setenv("HF_TOKEN", std::string(secret).c_str(), 1);
  ::setenv("AWS_CONFIG_FILE", "/dev/null", 1);
  ::setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
  ::setenv("AWS_ACCESS_KEY_ID", "0key0id0", 1);
  ::setenv("AWS_SECRET_ACCESS_KEY", std::string(secret).c_str(), 1);
  return std::make_shared<storage::http::Network>(
      node::Settings{.s3_endpoint = "http://127.0.0.1:9"});
}

// Each byte tells its offset and its object's version.
std::string bytes_of(const std::string& version, Extent extent) {
  std::string period(251, '\0');
  for (std::size_t i = 0; i < period.size(); ++i) {
    period[i] = static_cast<char>((extent.offset % period.size() + i) % period.size() +
                                  std::hash<std::string>()(version));
  }
  std::string bytes;
  while (bytes.size() < extent.size) bytes.append(period, 0, extent.size - bytes.size());
  return bytes;
}

void upload(const storage::http::RetryingClient& client) {
  storage::s3::MultipartUpload parts(client, 1);
  await([&](CancelToken cancel, DoneCallback end) {
    parts.start(0, std::as_bytes(std::span(secret)), cancel, std::move(end));
  });
  parts.complete(true);
}

}  // namespace

// The server may say anything, but a body is of the range and the version that its head names. The
// script gives only its length.
void http(std::string_view input) {
  constexpr std::uint64_t longest = 200 * KiB;
  static const auto shared = network();
  bool is_open = false;
  bool has_tags = false;
  std::set<std::string> versions;
  const Script script(input, [&](const storage::http::Reply& head, std::string_view body) {
    if (!head.is_success()) return std::string(body);
    if (!is_open) has_tags = !head.header("etag").empty();
    const std::string range = head.header("content-range") + "       ";
    return bytes_of(*versions.insert(head.header(has_tags ? "etag" : "last-modified")).first,
                    {std::strtoull(&range[std::size("bytes")], nullptr, 10),
                     std::min(parse_number<std::uint64_t>(trim(body)).value_or(0), longest)});
  });
  const storage::Location url = storage::Location::parse("http://127.0.0.1:9/a?b=0secret0");
  storage::http::HttpStore object(
      {shared, std::make_shared<storage::http::Target>(url, url.text())});
  is_open = true;
  std::string bytes(std::min(object.traits().size, longest), '\0');
  object.read(0, std::as_writable_bytes(std::span(bytes)));
  const auto is_read = [&](auto& version) { return bytes == bytes_of(version, {0, bytes.size()}); };
  insist(bytes.empty() || std::ranges::any_of(versions, is_read),
         "all bytes are in place, and of one version");
}

// The first byte says what is asked: a listing, an upload, or the hub's revision and files.
void s3(std::string_view input) {
  static const auto shared = network();
  const Script script(input.substr(input.empty() ? 0 : 1));
  if (input.starts_with('u'))
    return upload(
        storage::s3::S3Backend(shared).client_for(storage::Location::parse("s3://bucket/key")));
  const auto depth = storage::ListDepth::children;
  const auto listed = input.starts_with('h')
                          ? storage::hub::HubBackend({shared}).try_list(
                                storage::Location::parse("hf://org/repo/folder"), depth)
                          : storage::s3::S3Backend(shared).try_list(
                                storage::Location::parse("s3://bucket/folder"), depth);
  for (const storage::ListEntry& each : listed.value_or(std::vector<storage::ListEntry>()))
    insist(!each.name.empty(), "what is listed has a name");
}

}  // namespace headrace::fuzz
