#include "storage/http/curl_loop.hpp"

#include <openssl/crypto.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "storage/http/curl_transfer.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/threads.hpp"

namespace headrace::storage::http {
namespace {

constexpr std::chrono::milliseconds watch_interval{50};

CURLM* new_multi() {
  const ForkDelay delay;
  // OpenSSL must not clean up at exit, since a save may still be running then.
  const bool is_ready = made_once([] {
    return OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1 &&
           curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
  });
  if (CURLM* multi = is_ready ? curl_multi_init() : nullptr) return multi;
  fail(ErrorKind::out_of_memory, "libcurl cannot start");
}

}  // namespace

class CurlLoop::State {
 public:
  explicit State(unsigned kept_connections) {
    curl_multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS, static_cast<long>(kept_connections));
    thread_ = start_thread("headrace-http", {}, [this] { run(); });
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    curl_multi_wakeup(multi_.get());
    thread_.join();
  }

  void start(HttpCall& call, OnEnd on_end) {
    const std::lock_guard lock(mutex_);
    arrived_.emplace_back(call, std::move(on_end));
    curl_multi_wakeup(multi_.get());
  }

 private:
  struct Running {
    Running(HttpCall& call, OnEnd callback) : transfer(call), on_end(std::move(callback)) {}
    CurlTransfer transfer;
    OnEnd on_end;
  };
  using Position = std::list<Running>::iterator;

  void run() {
    constexpr int idle_milliseconds = 60'000;
    for (auto watched = Clock::now(); start_arrived();) {
      int unfinished = 0;
      curl_multi_perform(multi_.get(), &unfinished);
      collect();
      if (Clock::now() - watched >= watch_interval) {
        end_stalled_or_cancelled();
        watched = Clock::now();
      }
      curl_multi_poll(multi_.get(), nullptr, 0,
                      running_.empty() ? idle_milliseconds : int{watch_interval.count()}, nullptr);
    }
  }

  // Starts the calls that have arrived. Returns false once the loop is to stop.
  bool start_arrived() {
    std::unique_lock lock(mutex_);
    if (stopping_) return false;
    if (arrived_.empty()) return true;
    auto position = arrived_.begin();
    running_.splice(running_.end(), arrived_);
    lock.unlock();
    while (position != running_.end()) {
      const auto each = position++;
      if (!each->transfer.begin(multi_.get())) end(each, CURLE_FAILED_INIT);
    }
    return true;
  }

  void collect() {
    int queued = 0;
    while (const CURLMsg* message = curl_multi_info_read(multi_.get(), &queued)) {
      const auto handle_of = [](const Running& each) { return each.transfer.handle(); };
      end(std::ranges::find(running_, message->easy_handle, handle_of), message->data.result);
    }
  }

  void end_stalled_or_cancelled() {
    for (auto position = running_.begin(); position != running_.end();) {
      const auto each = position++;
      if (!each->transfer.should_go_on()) end(each, CURLE_ABORTED_BY_CALLBACK);
    }
  }

  void end(Position position, CURLcode result) {
    Reply reply = position->transfer.finish(multi_.get(), result);
    const OnEnd on_end = std::move(position->on_end);
    running_.erase(position);
    on_end(std::move(reply));
  }

  const std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{new_multi(),
                                                                     curl_multi_cleanup};
  std::list<Running> running_;  // the loop's thread alone touches it
  std::mutex mutex_;            // guards the next two
  std::list<Running> arrived_;
  bool stopping_ = false;
  std::thread thread_;
};

CurlLoop::CurlLoop(unsigned kept_connections) : state_(std::make_unique<State>(kept_connections)) {}
CurlLoop::~CurlLoop() = default;
void CurlLoop::start(HttpCall& call, OnEnd on_end) { state_->start(call, std::move(on_end)); }

}  // namespace headrace::storage::http
