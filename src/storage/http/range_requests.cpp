#include "storage/http/range_requests.hpp"

#include "storage/http/failures.hpp"
#include "storage/http/web_url.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {

std::optional<ContentRange> content_range_of(const Reply& reply) {
  const std::string text = lower_case(reply.header("content-range"));
  if (!text.starts_with("bytes ")) return std::nullopt;
  const auto halves = split(std::string_view(text).substr(6), '/');
  const auto ends = split(halves[0], '-');
  if (halves.size() != 2 || ends.size() != 2) return std::nullopt;
  const auto first = parse_number<std::uint64_t>(ends[0]);
  const auto last = parse_number<std::uint64_t>(ends[1]);
  const auto total = parse_number<std::uint64_t>(halves[1]);
  if (!first || !last || !total || *first > *last || *last >= *total || *total > INT64_MAX / 2) {
    return std::nullopt;
  }
  return ContentRange{{*first, *last - *first + 1}, *total};
}

bool is_whole(const Reply& reply) {
  return reply.status == 200 && reply.header("content-range").empty();
}

void fail_no_ranges(const std::string& name) {
  throw protocol_failure(name, "read",
                         "the server ignores the Range header, and answers with the whole object "
                         "(status 200); download the file, or use a server that has ranges");
}

void check_range(const std::string& name, Extent asked, const Reply& reply) {
  const std::string coding = lower_case(reply.header("content-encoding"));
  for (const std::string_view compression : {"gzip", "deflate", "br", "zstd", "compress"}) {
    if (coding.find(compression) == std::string::npos) continue;
    throw protocol_failure(
        name, "read",
        fmt::format("the server compresses it with {}; serve it as it is", compression));
  }
  if (is_whole(reply)) return;
  const auto range = content_range_of(reply);
  const auto length = parse_number<std::uint64_t>(reply.header("content-length"));
  if (range && range->extent.offset == asked.offset && range->extent.size <= asked.size &&
      length.value_or(0) <= range->extent.size) {
    return;
  }
  throw protocol_failure(
      name, "read",
      fmt::format("the server answers a request for bytes {}-{} with status {} and the range {}",
                  asked.offset, asked.end() - 1, reply.status,
                  quote(reply.header("content-range"))));
}

bool ObjectVersion::is_other_version(const Reply& reply) const {
  if (reply.status == 412 || reply.status == 416) return true;
  if (!reply.is_success()) return false;
  if (const auto range = content_range_of(reply); range && range->total != size_) return true;
  // Each of a hub's delivery networks has tags of its own.
  if (client_.target().is_immutable()) {
    return !validator_.tag.empty() && WebUrl(reply.url).origin() == origin_ &&
           reply.header("etag") != validator_.tag;
  }
  return !validator_.matches(reply);
}

void ObjectVersion::check_reply(const Request& sent, const Reply& reply) const {
  if (is_other_version(reply))
    throw changed_error(client_.name(), fmt::format("status {}", reply.status));
  if (!reply.is_success()) return;
  if (is_whole(reply) && sent.range->size != size_) fail_no_ranges(client_.name());
  check_range(client_.name(), *sent.range, reply);
}

RequestSpec ObjectVersion::request_for(Extent range) const {
  RequestSpec spec{.range = range, .check = std::bind_front(&ObjectVersion::check_reply, this)};
  // If-Match with a weak tag would never match.
  if (validator_.tag.starts_with('"') && !client_.target().is_immutable())
    spec.headers = {"If-Match: " + validator_.tag};
  return spec;
}

void ObjectVersion::start(Extent range, Receive receive, CancelToken cancel,
                          DoneCallback done) const {
  RequestSpec spec = request_for(range);
  spec.receive = std::move(receive);
  spec.resumes = true;
  client_.start(
      std::move(spec), cancel,
      [done = std::move(done)](std::exception_ptr error, const Reply&) { done(std::move(error)); });
}

}  // namespace headrace::storage::http
