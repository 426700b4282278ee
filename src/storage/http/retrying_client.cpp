#include "storage/http/retrying_client.hpp"

#include <cstring>

#include "storage/http/backoff.hpp"
#include "storage/http/failures.hpp"
#include "storage/http/web_url.hpp"
#include "telemetry/counters.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// One for the region, and one for the encryption.
constexpr unsigned max_relocations = 2;
constexpr unsigned max_redirects = 10;
// If cached redirects are refused this often, each is signed for the range that first led to it.
constexpr unsigned max_refused_redirects = 2;
constexpr std::uint64_t max_error_body = 16 * KiB;
// Fewer bytes are no progress: a server that drops every connection that early is failing.
constexpr std::uint64_t min_progress = 16 * KiB;
constexpr std::chrono::milliseconds retry_check_interval{50};
constexpr std::chrono::milliseconds credentials_interval{2};

bool is_redirect(const Reply& reply) { return reply.status / 100 == 3; }

// The hub may sign a request's Range into the URL that it redirects to, which then serves no other
// range. So these URLs, also when given as https://, are first requested with no Range.
bool is_hub_resolve(std::string_view url) {
  return WebUrl(url).path.find("/resolve/") != std::string_view::npos;
}

// The state of one RequestSpec across its redirects and retries. It passes from thread to thread,
// and only one uses it at a time.
class RetryingCall final : public HttpCall, public std::enable_shared_from_this<RetryingCall> {
 public:
  RetryingCall(Network& network, std::shared_ptr<Target> target, RequestSpec spec, bool is_urgent,
               CancelToken cancel, ReplyCallback done)
      : client_(network.client()),
        deadline_(static_cast<double>(network.settings().retry_seconds)),
        target_(std::move(target)),
        spec_(std::move(spec)),
        is_urgent_(is_urgent),
        cancel_(cancel),
        done_(std::move(done)) {}

  void begin() {
    end_if_thrown([&] { restart(); });
  }

  const Request& request() const override { return request_; }
  bool is_cancelled() const override { return cancel_.is_cancelled(); }

  bool on_body(Reply& reply, std::span<const std::byte> bytes) override {
    if (is_unwanted_whole(reply)) return false;
    try {
      check_once(reply);
      return keep(reply, bytes);
    } catch (...) {
      failure_ = std::current_exception();
      return false;
    }
  }

  void on_end(Reply reply) override {
    end_if_thrown([&] {
      if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
      if (reply.fault == Fault::cancelled) throw cancelled_error("the request");
      handle_reply(std::move(reply));
    });
  }

 private:
  void end_if_thrown(auto step) {
    std::exception_ptr error;
    try {
      return step();
    } catch (...) {
      error = std::current_exception();
    }
    done_(std::move(error), {});
  }

  void restart() {
    if (is_cancelled()) throw cancelled_error("the request");
    auto made = target_->make_request(spec_.method, spec_.query);
    if (!made) return wait_for_credentials();
    waiting_for_credentials_since_.reset();
    first_ = std::move(*made);
    redirects_ = 0;
    const bool may_skip_redirect = spec_.range && refused_redirects_ < max_refused_redirects;
    const std::string cached_redirect = may_skip_redirect ? target_->cached_redirect() : "";
    used_cached_redirect_ = !cached_redirect.empty();
    used_cached_redirect_ ? send(cached_redirect) : visit(first_.url);
  }

  void wait_for_credentials() {
    if (!waiting_for_credentials_since_) waiting_for_credentials_since_ = Clock::now();
    if (in_seconds(Clock::now() - *waiting_for_credentials_since_) > deadline_) {
      throw Error(ErrorKind::storage,
                  fmt::format("{}: no credentials came within {} s", target_->name(), deadline_),
                  ETIMEDOUT);
    }
    send_at(Clock::now() + credentials_interval);
  }

  void send_at(Clock::time_point time) {
    const auto delay = std::min<Clock::duration>(time - Clock::now(), retry_check_interval);
    client_.after(delay, [self = shared_from_this(), time] {
      self->end_if_thrown([&] {
        Clock::now() < time && !self->is_cancelled() ? self->send_at(time) : self->restart();
      });
    });
  }

  // Sends the request to a URL that may redirect.
  void visit(const std::string& url) { send(url, spec_.range && is_hub_resolve(url)); }

  void send(const std::string& url, bool omits_range = false) {
    request_ = {spec_.method, url, spec_.headers, spec_.range, spec_.body};
    if (url == first_.url || WebUrl(url).origin() == WebUrl(first_.url).origin())
      request_.auth = first_.auth;
    request_.trust = first_.trust;
    request_.trust.searches_folder = target_->needs_certificate_folder;
    request_.stall_seconds =
        backoff_.stall_seconds(spec_.body.size() > min_progress, spec_.answers_late);
    if (kept_ > 0) request_.range = {spec_.range->offset + kept_, spec_.range->size - kept_};
    if (omits_range) request_.range.reset();
    kept_before_ = kept_;
    received_ = 0;
    is_checked_ = false;
    client_.start(target_->server(), shared_from_this(), is_urgent_);
  }

  // Whether a request with its Range omitted was answered with the object, and with no redirect.
  // A small object may be all that the range covers.
  bool is_unwanted_whole(const Reply& reply) const {
    if (!spec_.range || request_.range || !reply.is_success()) return false;
    const auto length = parse_number<std::uint64_t>(reply.header("content-length"));
    return !spec_.sink.empty() || spec_.receive || !length || *length > spec_.range->size;
  }

  void check_once(const Reply& reply) {
    if (!std::exchange(is_checked_, true) && spec_.check) spec_.check(request_, reply);
  }

  std::uint64_t to_keep() const { return spec_.resumes ? spec_.range->size : spec_.sink.size(); }

  bool keep(Reply& reply, std::span<const std::byte> bytes) {
    if (reply.is_success() && to_keep() > 0) {
      if (bytes.size() > to_keep() - kept_)
        fail_protocol("the server sent more than was asked for");
      if (spec_.resumes) {
        spec_.receive(kept_, bytes);
      } else {
        std::memcpy(&spec_.sink[kept_], bytes.data(), bytes.size());
      }
      kept_ += bytes.size();
      return true;
    }
    if (reply.is_success() && spec_.receive) {
      spec_.receive(std::exchange(received_, received_ + bytes.size()), bytes);
      return true;
    }
    reply.text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return reply.text.size() <= (reply.is_success() ? spec_.max_text_size : max_error_body);
  }

  void handle_reply(Reply reply) {
    if (is_unwanted_whole(reply)) {
      target_->set_cached_redirect(request_.url);
      return send(request_.url);
    }
    if (reply.status != 0) check_once(reply);
    if (received_ >= max_received_ + min_progress) backoff_.note_progress();
    max_received_ = std::max(max_received_, received_);
    if (kept_ - kept_before_ >= min_progress) {
      backoff_.note_progress();
      refused_redirects_ = 0;
    }
    if (reply.fault == Fault::declined && reply.is_success())
      fail_protocol("the server's reply is too long");
    if (reply.status == spec_.accepted_status && reply.status != 0)
      return succeed(std::move(reply));
    // With all of a range at hand, it does not matter how the reply ended.
    if (kept_ > kept_before_ && kept_ == to_keep()) reply.fault = Fault::none;
    if (reply.is_success() && reply.fault == Fault::none && !hides_failure(reply)) {
      if (kept_ == to_keep()) return succeed(std::move(reply));
      // A server may give less of a range than was asked.
      if (kept_ - kept_before_ >= min_progress) return send(request_.url);
      reply.fault = Fault::broken;
      reply.cause = "the body was cut short";
    }
    recover(reply);
  }

  bool hides_failure(Reply& reply) const {
    if (!spec_.answers_late) return false;
    const std::string code = server_error_of(reply).code;
    if (!code.empty()) reply.status = is_transient_code(code) ? 500 : 400;
    return !code.empty();
  }

  void succeed(Reply reply) {
    if (redirects_ > 0 && spec_.range && reply.is_success())
      target_->set_cached_redirect(request_.url);
    reply.headers.merge(passed_headers_);
    done_(nullptr, std::move(reply));
  }

  void recover(const Reply& reply) {
    const TrustStore& trust = request_.trust;
    if (reply.fault == Fault::untrusted && !trust.searches_folder && trust.has_folder()) {
      target_->needs_certificate_folder = true;
      return restart();
    }
    const ServerError error = server_error_of(reply);
    if (const auto cause = transient_cause(reply, error)) {
      const bool has_answered = client_.concurrency_limit_of(target_->server()).has_answered();
      if (const auto pause = backoff_.after(request_, reply, has_answered)) {
        telemetry::Counters::shared().count_retry(*cause);
        if (backoff_.failures() > 1) drop_cached_redirect();
        return send_at(Clock::now() + *pause);
      }
      throw request_failure(*target_, spec_.action, first_, reply, &backoff_);
    }
    if (may_start_over(reply, error)) return restart();
    // A redirect to the bucket's region is not followed, since the signature would fail there too.
    const bool is_wrong_region =
        !error.region.empty() && first_.auth.kind == Authentication::Kind::aws_signature;
    if (is_redirect(reply) && !is_wrong_region && !reply.redirect.empty()) return follow(reply);
    throw request_failure(*target_, spec_.action, first_, reply, nullptr);
  }

  void drop_cached_redirect() {
    if (target_->cached_redirect() == request_.url) target_->set_cached_redirect("");
  }

  bool may_start_over(const Reply& reply, const ServerError& error) {
    // The URL of a cached redirect may have expired.
    if (used_cached_redirect_ && !is_redirect(reply)) {
      drop_cached_redirect();
      ++refused_redirects_;
      telemetry::Counters::shared().count_retry("redirect_expired");
      return true;
    }
    if (relocations_ < max_relocations && target_->relocate(first_, error)) {
      ++relocations_;
      return true;
    }
    if (has_renewed_ || !target_->renew(first_, reply.status)) return false;
    telemetry::Counters::shared().count_retry("credentials_refused");
    return has_renewed_ = true;
  }

  void follow(const Reply& reply) {
    const WebUrl next(reply.redirect);
    if (++redirects_ > max_redirects) fail_protocol("the server redirects in a loop");
    if (!next.is_http() || (next.scheme == "http" && WebUrl(request_.url).scheme == "https")) {
      const std::string scheme = reply.redirect.substr(0, reply.redirect.find(':'));
      fail_protocol(fmt::format("the server redirects to {}, which is less safe",
                                next.host.empty() ? scheme + "://" : next.origin()));
    }
    for (const char* name : {"x-repo-commit", "x-linked-etag"}) {
      if (const auto header = reply.headers.find(name); header != reply.headers.end())
        passed_headers_.insert(*header);
    }
    visit(reply.redirect);
  }

  [[noreturn]] void fail_protocol(std::string_view cause) const {
    throw protocol_failure(target_->name(), spec_.action, cause);
  }

  HttpClient& client_;
  const double deadline_;
  const std::shared_ptr<Target> target_;
  const RequestSpec spec_;
  const bool is_urgent_;
  const CancelToken cancel_;
  const ReplyCallback done_;

  Backoff backoff_{deadline_};
  Request first_;  // before any redirect
  Request request_;
  decltype(Reply::headers) passed_headers_;
  std::exception_ptr failure_;
  std::optional<Clock::time_point> waiting_for_credentials_since_;
  std::uint64_t kept_ = 0;         // bytes that a retry does not ask for
  std::uint64_t kept_before_ = 0;  // kept_ when this request was sent
  std::uint64_t received_ = 0;     // by spec_.receive, in this request
  std::uint64_t max_received_ = 0;
  unsigned redirects_ = 0;
  unsigned refused_redirects_ = 0;
  bool is_checked_ = false;
  bool used_cached_redirect_ = false;
  unsigned relocations_ = 0;
  bool has_renewed_ = false;
};

}  // namespace

void RetryingClient::start(RequestSpec spec, CancelToken cancel, ReplyCallback done) const {
  std::make_shared<RetryingCall>(*network_, target_, std::move(spec), false, cancel,
                                 std::move(done))
      ->begin();
}

Reply RetryingClient::perform(RequestSpec spec) const {
  Reply result;
  await([&](CancelToken cancel, const DoneCallback& end) {
    const auto done = [&result, end](std::exception_ptr error, Reply reply) {
      result = std::move(reply);
      end(std::move(error));
    };
    std::make_shared<RetryingCall>(*network_, target_, std::move(spec), true, cancel, done)
        ->begin();
  });
  return result;
}

}  // namespace headrace::storage::http
