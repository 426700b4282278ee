#include "link.hpp"

#include <cstring>

#include "backoff.hpp"
#include "counters.hpp"
#include "fail.hpp"
#include "failures.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

constexpr unsigned most_redirects = 10;
// Shortcuts that are refused this often are signed for the range that they were first used with.
constexpr unsigned most_refused_shortcuts = 2;
constexpr std::uint64_t most_complaint_bytes = 16 * KiB;
// A server that drops every connection after a few bytes is failing.
constexpr std::uint64_t least_progress = 16 * KiB;
constexpr std::chrono::milliseconds watch_interval{50};
constexpr std::chrono::milliseconds credentials_interval{2};

bool is_redirect(const Reply& reply) { return reply.status / 100 == 3; }

// The hub may sign a request's Range into the URL that it redirects to, which then serves no other
// range. So these URLs, also when given as https://, are first requested with no Range.
bool is_hub_resolve(std::string_view url) {
  return Url(url).path.find("/resolve/") != std::string_view::npos;
}

// The life of one errand. It passes from thread to thread, and one has it at a time.
class Exchange final : public Call, public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(Network& network, std::shared_ptr<Target> target, Errand errand, bool is_urgent,
           IsAbandoned is_abandoned, Outcome done)
      : client_(network.client()),
        deadline_(static_cast<double>(network.settings().retry_seconds)),
        target_(std::move(target)),
        errand_(std::move(errand)),
        is_urgent_(is_urgent),
        is_abandoned_(std::move(is_abandoned)),
        done_(std::move(done)) {}

  void begin() {
    guarded([&] { send_afresh(); });
  }

  const Request& request() const override { return request_; }
  bool is_abandoned() const override { return is_abandoned_(); }

  bool take(Reply& reply, std::span<const std::byte> bytes) override {
    if (is_unwanted_whole(reply)) return false;
    try {
      check_once(reply);
      return keep(reply, bytes);
    } catch (...) {
      failure_ = std::current_exception();
      return false;
    }
  }

  void end(Reply reply) override {
    guarded([&] {
      if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
      if (reply.fault == Fault::abandoned) throw cancellation();
      judge(std::move(reply));
    });
  }

 private:
  void guarded(auto step) {
    std::exception_ptr error;
    try {
      return step();
    } catch (...) {
      error = std::current_exception();
    }
    done_(std::move(error), {});
  }

  void send_afresh() {
    if (is_abandoned()) throw cancellation();
    auto addressed = target_->address(errand_.query);
    if (!addressed) return wait_for_credentials();
    unaddressed_since_.reset();
    first_ = std::move(*addressed);
    redirects_ = 0;
    const bool may_take_shortcut = errand_.range && refused_shortcuts_ < most_refused_shortcuts;
    const std::string shortcut = may_take_shortcut ? target_->shortcut() : "";
    took_shortcut_ = !shortcut.empty();
    took_shortcut_ ? send(shortcut) : visit(first_.url);
  }

  void wait_for_credentials() {
    if (!unaddressed_since_) unaddressed_since_ = Clock::now();
    if (in_seconds(Clock::now() - *unaddressed_since_) > deadline_) {
      throw Error(ErrorKind::storage,
                  fmt::format("{}: no credentials came within {} s", target_->name(), deadline_),
                  ETIMEDOUT);
    }
    send_at(Clock::now() + credentials_interval);
  }

  void send_at(Clock::time_point time) {
    const auto delay = std::min<Clock::duration>(time - Clock::now(), watch_interval);
    client_.after(delay, [self = shared_from_this(), time] {
      self->guarded([&] {
        Clock::now() < time && !self->is_abandoned() ? self->send_at(time) : self->send_afresh();
      });
    });
  }

  // For a URL that may redirect.
  void visit(const std::string& url) { send(url, errand_.range && is_hub_resolve(url)); }

  void send(const std::string& url, bool omits_range = false) {
    request_ = {errand_.method, url, errand_.headers, errand_.range, errand_.body};
    if (origin_of(request_.url) == origin_of(first_.url)) request_.authority = first_.authority;
    request_.trust = first_.trust;
    request_.trust.searches_folder = target_->needs_certificate_folder;
    request_.stall_seconds =
        backoff_.stall_seconds(errand_.body.size() > least_progress, errand_.answers_late);
    if (kept_ > 0) request_.range = {errand_.range->offset + kept_, errand_.range->size - kept_};
    if (omits_range) request_.range.reset();
    kept_before_ = kept_;
    received_ = 0;
    is_checked_ = false;
    client_.start(target_->server(), shared_from_this(), is_urgent_);
  }

  // Whether a request with its Range omitted was answered with the object, and with no redirect.
  // A small object may be all that the range covers.
  bool is_unwanted_whole(const Reply& reply) const {
    if (!errand_.range || request_.range || !reply.is_success()) return false;
    const auto length = parse_number<std::uint64_t>(reply.header("content-length"));
    return !errand_.sink.empty() || errand_.receive || !length || *length > errand_.range->size;
  }

  void check_once(const Reply& reply) {
    if (!std::exchange(is_checked_, true) && errand_.check) errand_.check(request_, reply);
  }

  bool keep(Reply& reply, std::span<const std::byte> bytes) {
    if (reply.is_success() && !errand_.sink.empty()) {
      if (bytes.size() > errand_.sink.size() - kept_)
        refuse("the server sent more than was asked for");
      std::memcpy(&errand_.sink[kept_], bytes.data(), bytes.size());
      kept_ += bytes.size();
      return true;
    }
    if (reply.is_success() && errand_.receive) {
      errand_.receive(std::exchange(received_, received_ + bytes.size()), bytes);
      return true;
    }
    reply.text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return reply.text.size() <= (reply.is_success() ? errand_.most_text : most_complaint_bytes);
  }

  void judge(Reply reply) {
    if (is_unwanted_whole(reply)) {
      target_->set_shortcut(request_.url);
      return send(request_.url);
    }
    if (reply.status != 0) check_once(reply);
    if (received_ >= most_received_ + least_progress) backoff_.note_progress();
    most_received_ = std::max(most_received_, received_);
    if (kept_ - kept_before_ >= least_progress) {
      backoff_.note_progress();
      refused_shortcuts_ = 0;
    }
    if (reply.fault == Fault::declined && reply.is_success())
      refuse("the server's reply is too long");
    if (reply.status == errand_.also_fine && reply.status != 0) return succeed(std::move(reply));
    // With all of a range at hand, it does not matter how the reply ended.
    if (kept_ > kept_before_ && kept_ == errand_.sink.size()) reply.fault = Fault::none;
    if (reply.is_success() && reply.fault == Fault::none && !hides_failure(reply)) {
      if (kept_ == errand_.sink.size()) return succeed(std::move(reply));
      // A server may give less of a range than was asked.
      if (kept_ - kept_before_ >= least_progress) return send(request_.url);
      reply.fault = Fault::broken;
      reply.cause = "the body was cut short";
    }
    recover(reply);
  }

  bool hides_failure(Reply& reply) const {
    if (!errand_.answers_late) return false;
    const std::string code = complaint_of(reply).code;
    if (!code.empty()) reply.status = is_passing(code) ? 500 : 400;
    return !code.empty();
  }

  void succeed(Reply reply) {
    if (redirects_ > 0 && errand_.range && reply.is_success()) target_->set_shortcut(request_.url);
    reply.headers.merge(passed_headers_);
    done_(nullptr, std::move(reply));
  }

  void recover(const Reply& reply) {
    const Trust& trust = request_.trust;
    if (reply.fault == Fault::untrusted && !trust.searches_folder && trust.has_folder()) {
      target_->needs_certificate_folder = true;
      return send_afresh();
    }
    const Complaint complaint = complaint_of(reply);
    if (const auto cause = passing_cause(reply, complaint)) {
      const bool has_answered = client_.pace_of(target_->server()).has_answered();
      if (const auto pause = backoff_.after(request_, reply, has_answered)) {
        Counters::shared().count_retry(*cause);
        if (backoff_.failures() > 1) leave_shortcut();
        return send_at(Clock::now() + *pause);
      }
      throw failure_of(*target_, errand_.action, first_, reply, &backoff_);
    }
    if (may_start_over(reply, complaint)) return send_afresh();
    // A signature for the wrong region would fail there too.
    const bool is_misplaced = !complaint.region.empty() && !first_.authority.region.empty();
    if (is_redirect(reply) && !is_misplaced && !reply.redirect.empty()) return follow(reply);
    throw failure_of(*target_, errand_.action, first_, reply, nullptr);
  }

  void leave_shortcut() {
    if (target_->shortcut() == request_.url) target_->set_shortcut("");
  }

  bool may_start_over(const Reply& reply, const Complaint& complaint) {
    // The place that a redirect named may have expired.
    if (took_shortcut_ && !is_redirect(reply)) {
      leave_shortcut();
      ++refused_shortcuts_;
      Counters::shared().count_retry("redirect_expired");
      return true;
    }
    if (!has_relocated_ && target_->relocate(first_, complaint)) return has_relocated_ = true;
    if (has_renewed_ || !target_->renew(first_, reply.status)) return false;
    Counters::shared().count_retry("credentials_refused");
    return has_renewed_ = true;
  }

  void follow(const Reply& reply) {
    const Url next(reply.redirect);
    if (++redirects_ > most_redirects) refuse("the server redirects in a loop");
    if (!next.is_http() || (next.scheme == "http" && Url(request_.url).scheme == "https")) {
      refuse(
          fmt::format("the server redirects to {}, which is less safe", origin_of(reply.redirect)));
    }
    if (const auto commit = reply.headers.find("x-repo-commit"); commit != reply.headers.end()) {
      passed_headers_.insert(*commit);
    }
    visit(reply.redirect);
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw protocol_failure(target_->name(), errand_.action, cause);
  }

  HttpClient& client_;
  const double deadline_;
  const std::shared_ptr<Target> target_;
  const Errand errand_;
  const bool is_urgent_;
  const IsAbandoned is_abandoned_;
  const Outcome done_;

  Backoff backoff_{deadline_};
  Request first_;  // before any redirect
  Request request_;
  decltype(Reply::headers) passed_headers_;
  std::exception_ptr failure_;
  std::optional<Clock::time_point> unaddressed_since_;
  std::uint64_t kept_ = 0;
  std::uint64_t kept_before_ = 0;  // this request
  std::uint64_t received_ = 0;     // by errand_.receive, in this request
  std::uint64_t most_received_ = 0;
  unsigned redirects_ = 0;
  unsigned refused_shortcuts_ = 0;
  bool is_checked_ = false;
  bool took_shortcut_ = false;
  bool has_relocated_ = false;
  bool has_renewed_ = false;
};

}  // namespace

void Link::start(Errand errand, IsAbandoned is_abandoned, Outcome done) const {
  std::make_shared<Exchange>(*network_, target_, std::move(errand), false, std::move(is_abandoned),
                             std::move(done))
      ->begin();
}

Reply Link::perform(Errand errand) const {
  Reply result;
  await([&](IsAbandoned is_abandoned, const Ending& end) {
    const auto done = [&result, end](std::exception_ptr error, Reply reply) {
      result = std::move(reply);
      end(std::move(error));
    };
    std::make_shared<Exchange>(*network_, target_, std::move(errand), true, std::move(is_abandoned),
                               done)
        ->begin();
  });
  return result;
}

}  // namespace headrace
