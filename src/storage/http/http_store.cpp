#include "storage/http/http_store.hpp"

#include <cstring>

#include "format/packed/packed.hpp"
#include "storage/backend.hpp"
#include "storage/http/failures.hpp"
#include "storage/http/web_url.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// The first request asks for this much: enough for most headers and indexes, in one round trip.
constexpr std::uint64_t first_read_size = 64 * KiB;
// An object of up to this size can be read even from a server that ignores ranges.
constexpr std::uint64_t max_prefix_size = 16 * MiB;

class HttpBackend final : public Backend {
 public:
  explicit HttpBackend(std::shared_ptr<Network> network) : network_(std::move(network)) {}

  std::unique_ptr<Store> open(const Location& file, Opening opening) override {
    // Spaces and accents after the host are escaped, as a browser would.
    const std::string& text = file.text();
    const std::size_t host_end =
        std::min(text.size(), text.find_first_of("/?", text.find("://") + 3));
    const std::string url =
        text.substr(0, host_end) + percent_encoded(text.substr(host_end), "/?#%:@!$&'()*+,;=[]");
    return std::make_unique<HttpStore>(
        RetryingClient(network_, std::make_shared<Target>(file, url)), opening);
  }

 private:
  const std::shared_ptr<Network> network_;
};

std::shared_ptr<Backend> make_http_backend(const BackendContext& context) {
  return std::make_shared<HttpBackend>(context.network);
}

}  // namespace

const Scheme http_scheme{"http", UrlSyntax::web, {.is_remote = true}, "", make_http_backend};
const Scheme https_scheme{"https", UrlSyntax::web, {.is_remote = true}, "", make_http_backend};

HttpStore::HttpStore(RetryingClient client, Opening opening) : UrlStore(std::move(client)) {
  read_prefix();
  const auto needs_validator = [&] { return !is_immutable() && prefix_.size() < traits_.size; };
  if (needs_validator() && validator_.is_recent) wait_for_date_to_pass();
  if (needs_validator() && validator_.strength == Strength::none) download_whole();
  traits_.version = make_version();
  const bool is_verified =
      opening == Opening::immutable && format::packed::begins_with_checksum(prefix_);
  is_cacheable_ =
      is_immutable() || relies_on(Strength::tag) ||
      (relies_on(Strength::dated_tag) && (prefix_.size() == traits_.size || is_verified));
  version_ = std::make_shared<ObjectVersion>(client_, traits_.size, validator_, first_origin_);
  if (relies_on_date() && !client_.network().settings().trust_server_dates) begin_second_read();
}

void HttpStore::begin_second_read() {
  std::span prefix = std::as_bytes(std::span(prefix_));
  if (prefix.size() < traits_.size) {
    is_read_twice_ = !format::packed::begins_with_checksum(prefix_);
    prefix = prefix.first(align_down(prefix.size(), SecondRead::block_size));
  }
  second_read_ = std::make_shared<SecondRead>(version_, prefix, is_read_twice_);
  if (!is_read_twice_) return;
  prefix_.resize(prefix.size());
  traits_.alignment = SecondRead::block_size;
}

HttpStore::HttpStore(RetryingClient client, std::uint64_t size) : UrlStore(std::move(client)) {
  traits_.size = size;
  traits_.version = make_version();
  version_ = std::make_shared<ObjectVersion>(client_, size, validator_, first_origin_);
}

void HttpStore::read_prefix() {
  constexpr long empty = 416;
  Reply reply =
      client_.perform({.range = Extent{0, first_read_size},
                       .max_text_size = max_prefix_size,
                       .check = [this](auto&, const Reply& head) { check_first_reply(head); },
                       .accepted_status = empty});
  first_origin_ = WebUrl(reply.url).origin();
  linked_tag_ = reply.header("x-linked-etag");
  prefix_ = reply.status == empty ? "" : std::move(reply.text);
  traits_.size = prefix_.size();
  if (reply.status != empty && !is_whole(reply)) {
    const ContentRange range = *content_range_of(reply);
    traits_.size = range.total;
    prefix_.resize(std::min(prefix_.size(), range.extent.size));
  }
  validator_ = Validator(reply, traits_.size);
}

// Dates count whole seconds. Once the date's second is over, any change gives another date.
void HttpStore::wait_for_date_to_pass() {
  await([&](CancelToken, const DoneCallback& end) {
    client_.network().client().after(std::chrono::seconds(1), [end] { end(nullptr); });
  });
  const std::string earlier_date = validator_.modified;
  read_prefix();
  // The object keeps changing, or the server gives the present time as every object's date.
  if (validator_.is_recent && validator_.modified != earlier_date)
    validator_.strength = Strength::none;
}

void HttpStore::download_whole() {
  Spool& spool = spool_.emplace(client_.name());
  const auto check_head = [&](const Request& sent, const Reply& reply) {
    if (!reply.is_success()) return;
    check_range(client_.name(), *sent.range, reply);
    const auto range = content_range_of(reply);
    if (range && range->total != traits_.size)
      throw changed_error(client_.name(), "its size differs");
    if (range && range->extent.size != traits_.size) {
      throw protocol_failure(client_.name(), "read",
                             "the server gives it only in parts, with no ETag or date to show that "
                             "they are of one version; have the server send an ETag");
    }
  };
  const auto receive = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
    if (offset + bytes.size() > traits_.size)
      throw changed_error(client_.name(), "its size differs");
    spool.write(offset, bytes);
  };
  client_.perform({.range = Extent{0, traits_.size}, .receive = receive, .check = check_head});
  if (spool.size() != traits_.size) throw changed_error(client_.name(), "its size differs");
  prefix_.clear();
}

std::string HttpStore::make_version() const {
  if (is_immutable()) return "immutable";
  if (validator_.has_strong_tag()) return validator_.tag + validator_.digest;
  if (spool_) return fmt::format("{:08x}", spool_->crc());
  const std::uint32_t crc = crc32c(std::as_bytes(std::span(prefix_)));
  if (prefix_.size() == traits_.size) return fmt::format("{:08x}", crc);
  return fmt::format("{:08x} {} {}", crc, validator_.modified, validator_.tag);
}

void HttpStore::check_first_reply(const Reply& reply) const {
  const std::string range = reply.header("content-range");
  if (reply.status == 416 && !range.empty() && !range.ends_with("/0")) {
    throw protocol_failure(client_.name(), "read",
                           "the server refuses a range that passes the object's end (status 416)");
  }
  if (!reply.is_success()) return;
  if (WebUrl(reply.url).path.ends_with('/') &&
      reply.header("content-type").starts_with("text/html")) {
    throw Error(ErrorKind::not_found,
                client_.name() + ": leads to the page of a folder, and to no file", ENOENT);
  }
  check_range(client_.name(), {0, first_read_size}, reply);
  if (parse_number<std::uint64_t>(reply.header("content-length")) > max_prefix_size)
    fail_no_ranges(client_.name());
}

RequestSpec HttpStore::request_for(std::uint64_t offset, std::span<std::byte> out) const {
  RequestSpec spec = version_->request_for({offset, out.size()});
  spec.sink = out;
  return spec;
}

// A file can be replaced by another with the same date, as by 'cp -p'.
void HttpStore::compare_prefix(CancelToken cancel, DoneCallback done) const {
  const auto now = std::make_shared<std::string>(std::min(first_read_size, traits_.size), '\0');
  client_.start(request_for(0, std::as_writable_bytes(std::span(*now))), cancel,
                [this, now, done = std::move(done)](std::exception_ptr error, const Reply&) {
                  if (!error) {
                    const std::lock_guard lock(mutex_);
                    if (!now->starts_with(std::string_view(prefix_).substr(0, now->size())))
                      error = std::make_exception_ptr(
                          changed_error(client_.name(), "its first bytes differ"));
                  }
                  done(std::move(error));
                });
}

std::uint64_t HttpStore::copy_known(std::uint64_t offset, std::span<std::byte> out) const {
  if (spool_) {
    spool_->read(offset, out);
    return out.size();
  }
  const std::lock_guard lock(mutex_);
  if (offset >= prefix_.size()) return 0;
  return prefix_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
}

void HttpStore::start(const Access& access, Completion done) {
  const auto out = access.bytes.first(
      is_read_twice_ ? std::min(access.bytes.size(), traits_.size - access.offset) : access.needed);
  const std::uint64_t known = copy_known(access.offset, out);
  if (known == out.size()) return done(nullptr, Route::remote);
  DoneCallback end = [done = std::move(done)](std::exception_ptr error) {
    done(std::move(error), Route::remote);
  };
  if (is_read_twice_)
    return start_recorded(access.offset, out, known, access.cancel, std::move(end));
  ++running_reads_;
  client_.start(
      request_for(access.offset + known, out.subspan(known)), access.cancel,
      [this, cancel = access.cancel, end = std::move(end)](std::exception_ptr error, const Reply&) {
        const bool is_last = --running_reads_ == 0;
        if (error || !(is_last ? relies_on_date() : relies_on(Strength::date)))
          return end(std::move(error));
        compare_prefix(cancel, end);
      });
}

// Reads whole blocks, of which the first `known` bytes are in place.
void HttpStore::start_recorded(std::uint64_t offset, std::span<std::byte> blocks,
                               std::uint64_t known, CancelToken cancel, DoneCallback done) try {
  const SecondRead::Generation began = second_read_->begin_read();
  client_.start(request_for(offset + known, blocks.subspan(known)), cancel,
                [=, this, done = std::move(done)](std::exception_ptr error, const Reply&) {
                  try {
                    if (!error) second_read_->add(object_number_, offset, blocks, began);
                  } catch (...) {
                    error = std::current_exception();
                  }
                  second_read_->end_read();
                  done(std::move(error));
                });
} catch (...) {
  second_read_->end_read();
  throw;
}

void HttpStore::read_and_record(std::uint64_t offset, std::span<std::byte> out) {
  if (!is_read_twice_) return static_cast<void>(client_.perform(request_for(offset, out)));
  const std::uint64_t begin = align_down(offset, SecondRead::block_size);
  const std::uint64_t end = align_up(offset + out.size(), SecondRead::block_size);
  std::vector<std::byte> blocks(std::min(end, traits_.size) - begin);
  await(std::bind_front(&HttpStore::start_recorded, this, begin, std::span(blocks), 0));
  std::ranges::copy(std::span(blocks).subspan(offset - begin, out.size()), out.begin());
}

void HttpStore::read(std::uint64_t offset, std::span<std::byte> out) {
  const std::uint64_t known = copy_known(offset, out);
  if (known == out.size()) return;
  const auto rest = out.subspan(known);
  read_and_record(offset + known, rest);
  // For a short range from further on, the comparison would cost far more than the read.
  if (known > 0 || !(is_read_twice_ || client_.network().settings().trust_server_dates))
    check_prefix();
  // No transfer follows the read of a whole text.
  if (is_read_twice_ && known > 0 && offset + out.size() == traits_.size) second_read_->confirm();
  const std::lock_guard lock(mutex_);
  if (offset + known == prefix_.size() && offset + out.size() <= max_prefix_size) {
    prefix_.append(reinterpret_cast<const char*>(rest.data()), rest.size());
  }
}

std::string HttpStore::known_prefix() const {
  const std::lock_guard lock(mutex_);
  return prefix_;
}

void HttpStore::join(const std::shared_ptr<SecondRead>& shared) {
  if (!second_read_) return;
  object_number_ = shared->absorb(*second_read_);
  second_read_ = shared;
}

void HttpStore::check_prefix() {
  if (relies_on_date()) await(std::bind_front(&HttpStore::compare_prefix, this));
}

std::optional<RemoteStore::CacheKey> HttpStore::cache_key() const {
  if (!is_cacheable_) return std::nullopt;
  return CacheKey{client_.target().identity(), relies_on(Strength::dated_tag)};
}

std::vector<Reason> HttpStore::fallbacks() {
  const bool misses_cache = !is_cacheable_ && !client_.network().settings().cache_dir.empty();
  if (!misses_cache && !spool_ && !is_read_twice_) return {};
  if (relies_on(Strength::dated_tag) || is_read_twice_) {
    return {{"unversioned",
             fmt::format("The server tells versions of {} apart only by date and size, which a "
                         "change can keep, so the file is {}not cached.",
                         traits_.name, is_read_twice_ ? "read twice, and " : ""),
             "Load a file that Headrace saved or packed, or have the server send a Repr-Digest "
             "header or a strong ETag that is a hash of the content. If a new file always has a "
             "new date, the option trust_server_dates reads it once."}};
  }
  return {{"unversioned",
           fmt::format("The server gives {} no ETag that shows whether its bytes have changed, so "
                       "it is {}.",
                       traits_.name,
                       spool_ ? "downloaded whole in one request, and not cached" : "not cached"),
           "Have the server send a strong ETag that is a hash of the content, or a Repr-Digest "
           "header."}};
}

}  // namespace headrace::storage::http
