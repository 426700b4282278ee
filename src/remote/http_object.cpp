#include "http_object.hpp"

#include <cstring>

#include "crc32c.hpp"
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

Error changed(const std::string& name, std::string_view evidence) {
  return {
      ErrorKind::storage,
      fmt::format("{}: was changed while it was being read ({}); load it again", name, evidence),
      ESTALE};
}

}  // namespace

HttpObject::HttpObject(Link link) : link_(std::move(link)) {
  read_beginning();
  const auto needs_validator = [&] { return !is_immutable() && beginning_.size() < size_; };
  if (needs_validator() && validator_.is_recent) wait_for_date_to_pass();
  if (needs_validator() && validator_.strength == Validator::Strength::none) download_whole();
  version_ = make_version();
}

HttpObject::HttpObject(Link link, std::uint64_t size)
    : link_(std::move(link)), size_(size), version_(make_version()) {}

void HttpObject::read_beginning() {
  constexpr long empty = 416;
  Reply reply = link_.perform({.range = Extent{0, first_bytes},
                               .most_text = most_kept,
                               .check = [this](auto&, const Reply& head) { check_opening(head); },
                               .also_fine = empty});
  origin_ = origin_of(reply.url);
  beginning_ = reply.status == empty ? "" : std::move(reply.text);
  size_ = beginning_.size();
  if (reply.status != empty && !is_whole(reply)) {
    const ContentRange range = *content_range_of(reply);
    size_ = range.total;
    beginning_.resize(std::min(beginning_.size(), range.extent.size));
  }
  validator_ = Validator(reply, size_);
}

// Dates count whole seconds. Once the date's second is over, any change gives another date.
void HttpObject::wait_for_date_to_pass() {
  await([&](const IsAbandoned&, const Ending& end) {
    link_.network().client().after(std::chrono::seconds(1), [end] { end(nullptr); });
  });
  const std::string earlier_date = validator_.modified;
  read_beginning();
  // The object keeps changing, or the server gives the present time as every object's date.
  if (validator_.is_recent && validator_.modified != earlier_date)
    validator_.strength = Validator::Strength::none;
}

void HttpObject::download_whole() {
  Spool& spool = spool_.emplace(link_.name());
  const auto check_head = [&](const Request& sent, const Reply& reply) {
    if (!reply.is_success()) return;
    check_place(link_.name(), *sent.range, reply);
    const auto range = content_range_of(reply);
    if (range && range->total != size_) throw changed(link_.name(), "its size differs");
    if (range && range->extent.size != size_) {
      throw protocol_failure(link_.name(), "read",
                             "the server gives it only in parts, with no ETag or date to show that "
                             "they are of one version; have the server send an ETag");
    }
  };
  const auto receive = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
    if (offset + bytes.size() > size_) throw changed(link_.name(), "its size differs");
    spool.write(offset, bytes);
  };
  link_.perform({.range = Extent{0, size_}, .receive = receive, .check = check_head});
  if (spool.size() != size_) throw changed(link_.name(), "its size differs");
  beginning_.clear();
}

std::string HttpObject::make_version() const {
  if (is_immutable()) return "immutable";
  if (validator_.has_strong_tag()) return validator_.tag;
  if (spool_) return fmt::format("{:08x}", spool_->crc());
  const std::uint32_t crc = crc32c(std::as_bytes(std::span(beginning_)));
  if (beginning_.size() == size_) return fmt::format("{:08x}", crc);
  return fmt::format("{:08x} {} {}", crc, validator_.modified, validator_.tag);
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

bool HttpObject::is_other_version(const Reply& reply) const {
  if (reply.status == 412 || reply.status == 416) return true;
  if (!reply.is_success()) return false;
  if (const auto range = content_range_of(reply); range && range->total != size_) return true;
  // Each of a hub's delivery networks has tags of its own.
  if (is_immutable()) {
    return !validator_.tag.empty() && origin_of(reply.url) == origin_ &&
           reply.header("etag") != validator_.tag;
  }
  return !validator_.matches(reply);
}

void HttpObject::check(const Request& sent, const Reply& reply) const {
  if (is_other_version(reply)) throw changed(link_.name(), fmt::format("status {}", reply.status));
  if (!reply.is_success()) return;
  if (is_whole(reply) && sent.range->size != size_) fail_no_ranges(link_.name());
  check_place(link_.name(), *sent.range, reply);
}

Errand HttpObject::errand_for(std::uint64_t offset, std::span<std::byte> out) const {
  Errand errand{.range = Extent{offset, out.size()},
                .sink = out,
                .check = std::bind_front(&HttpObject::check, this)};
  // A weak tag matches nothing.
  if (validator_.tag.starts_with('"') && !is_immutable())
    errand.headers = {"If-Match: " + validator_.tag};
  return errand;
}

// A file can be replaced by another with the same date, as by 'cp -p'.
void HttpObject::compare_beginning(IsAbandoned is_abandoned, Ending done) const {
  const auto now = std::make_shared<std::string>(std::min(first_bytes, size_), '\0');
  link_.start(errand_for(0, std::as_writable_bytes(std::span(*now))), std::move(is_abandoned),
              [this, now, done = std::move(done)](std::exception_ptr error, const Reply&) {
                if (!error) {
                  const std::lock_guard lock(mutex_);
                  if (!now->starts_with(std::string_view(beginning_).substr(0, now->size())))
                    error =
                        std::make_exception_ptr(changed(link_.name(), "its first bytes differ"));
                }
                done(std::move(error));
              });
}

std::uint64_t HttpObject::copy_known(std::uint64_t offset, std::span<std::byte> out) const {
  if (spool_) {
    spool_->read(offset, out);
    return out.size();
  }
  const std::lock_guard lock(mutex_);
  if (offset >= beginning_.size()) return 0;
  return beginning_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
}

void HttpObject::start(std::uint64_t offset, std::span<std::byte> out,
                       const IsAbandoned& is_abandoned, Ending done) {
  const std::uint64_t known = copy_known(offset, out);
  if (known == out.size()) return done(nullptr);
  ++running_reads_;
  link_.start(errand_for(offset + known, out.subspan(known)), is_abandoned,
              [this, is_abandoned, done = std::move(done)](std::exception_ptr error, const Reply&) {
                const bool is_last = --running_reads_ == 0;
                const bool compares = has_only_date() || (has_dated_tag() && is_last);
                if (error || !compares) return done(std::move(error));
                compare_beginning(is_abandoned, done);
              });
}

void HttpObject::fetch(std::uint64_t offset, std::span<std::byte> out) {
  const std::uint64_t known = copy_known(offset, out);
  if (known == out.size()) return;
  const auto rest = out.subspan(known);
  link_.perform(errand_for(offset + known, rest));
  if (has_only_date()) await(std::bind_front(&HttpObject::compare_beginning, this));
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
