#include "http_object.hpp"

#include <cstring>

#include "fail.hpp"
#include "failures.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

// Enough for most headers and indexes, which then cost one round trip.
constexpr std::uint64_t first_bytes = 64 * KiB;
// An object of up to this size can be read even from a server that ignores ranges.
constexpr std::uint64_t most_kept = 16 * MiB;

struct ContentRange {
  Extent extent;
  std::uint64_t total = 0;
};

// Reads "bytes 0-99/1234".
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

// Some servers give a part with this status too.
bool is_whole(const Reply& reply) {
  return reply.status == 200 && reply.header("content-range").empty();
}

[[noreturn]] void fail_no_ranges(const std::string& name) {
  throw protocol_failure(name, "read",
                         "the server ignores the Range header, and answers with the whole object "
                         "(status 200); download the file, or use a server that has ranges");
}

// The bytes of a reply are those that were asked for, or their beginning.
void check_place(const std::string& name, Extent asked, const Reply& reply) {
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

}  // namespace

HttpObject::HttpObject(Link link) : link_(std::move(link)) {
  constexpr long empty = 416;
  Reply reply = link_.perform({.range = Extent{0, first_bytes},
                               .most_text = most_kept,
                               .check = [this](auto&, const Reply& head) { check_opening(head); },
                               .also_fine = empty});
  origin_ = origin_of(reply.url);
  tag_ = reply.header("etag");
  modified_ = reply.header("last-modified");
  if (reply.status == empty) return;
  beginning_ = std::move(reply.text);
  size_ = beginning_.size();
  if (is_whole(reply)) return;
  const ContentRange range = *content_range_of(reply);
  size_ = range.total;
  beginning_.resize(std::min(beginning_.size(), range.extent.size));
}

void HttpObject::check_opening(const Reply& reply) const {
  const std::string range = reply.header("content-range");
  if (reply.status == 416 && !range.empty() && !range.ends_with("/0")) {
    throw protocol_failure(link_.name(), "read",
                           "the server refuses a range that passes the object's end (status 416)");
  }
  if (!reply.is_success()) return;
  if (Url(reply.url).path.ends_with('/') && reply.header("content-type").starts_with("text/html")) {
    throw Error(ErrorKind::not_found,
                link_.name() + ": leads to the page of a folder, and to no file", ENOENT);
  }
  check_place(link_.name(), {0, first_bytes}, reply);
  if (parse_number<std::uint64_t>(reply.header("content-length")) > most_kept)
    fail_no_ranges(link_.name());
}

std::string HttpObject::version() const {
  if (link_.target().is_immutable()) return "immutable";
  return tag_.empty() ? modified_ : tag_;
}

std::optional<Reason> HttpObject::caveat() const {
  if (!version().empty() || size_ <= first_bytes) return std::nullopt;
  return Reason{
      "unversioned",
      fmt::format("The server gives {} no ETag or date, so it is not cached, and a change "
                  "in mid-load would be noticed only by its size.",
                  link_.name()),
      "Have the server send an ETag."};
}

bool HttpObject::is_other_version(const Reply& reply) const {
  if (reply.status == 412 || reply.status == 416) return true;
  if (!reply.is_success()) return false;
  if (const auto range = content_range_of(reply); range && range->total != size_) return true;
  // Each of a hub's delivery networks has tags of its own.
  if (link_.target().is_immutable() && (tag_.empty() || origin_of(reply.url) != origin_))
    return false;
  return tag_.empty() ? reply.header("last-modified") != modified_ : reply.header("etag") != tag_;
}

void HttpObject::check(const Request& sent, const Reply& reply) const {
  if (is_other_version(reply)) {
    throw Error(ErrorKind::storage,
                fmt::format("{}: was changed while it was being read (status {}); load it again",
                            link_.name(), reply.status),
                ESTALE);
  }
  if (!reply.is_success()) return;
  if (is_whole(reply) && sent.range->size != size_) fail_no_ranges(link_.name());
  check_place(link_.name(), *sent.range, reply);
}

Errand HttpObject::errand_for(std::uint64_t offset, std::span<std::byte> out) const {
  Errand errand{.range = Extent{offset, out.size()},
                .sink = out,
                .check = std::bind_front(&HttpObject::check, this)};
  // A weak tag matches nothing.
  if (tag_.starts_with('"') && !link_.target().is_immutable())
    errand.headers = {"If-Match: " + tag_};
  return errand;
}

std::uint64_t HttpObject::copy_known(std::uint64_t offset, std::span<std::byte> out) const {
  const std::lock_guard lock(mutex_);
  if (offset >= beginning_.size()) return 0;
  return beginning_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
}

void HttpObject::start(std::uint64_t offset, std::span<std::byte> out, IsAbandoned is_abandoned,
                       Ending done) {
  const std::uint64_t known = copy_known(offset, out);
  if (known == out.size()) return done(nullptr);
  link_.start(
      errand_for(offset + known, out.subspan(known)), std::move(is_abandoned),
      [done = std::move(done)](std::exception_ptr error, const Reply&) { done(std::move(error)); });
}

void HttpObject::fetch(std::uint64_t offset, std::span<std::byte> out) {
  const std::uint64_t known = copy_known(offset, out);
  if (known == out.size()) return;
  const auto rest = out.subspan(known);
  link_.perform(errand_for(offset + known, rest));
  const std::lock_guard lock(mutex_);
  if (offset + known == beginning_.size() && offset + out.size() <= most_kept) {
    beginning_.append(reinterpret_cast<const char*>(rest.data()), rest.size());
  }
}

std::string HttpObject::beginning() const {
  const std::lock_guard lock(mutex_);
  return beginning_;
}

}  // namespace headrace
