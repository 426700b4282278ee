#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "test_model.hpp"
#include "util/handles.hpp"

namespace headrace::test {

/// Objects in memory, served on loopback with ranges. It takes S3's uploads too, unsigned or not.
/// It lets the sanitizers see the network's threads; the Python tests have the real servers.
class WebServer {
 public:
  enum class Fault : std::uint8_t { none, unavailable, conflict, cut, reset, stall };

  WebServer();
  WebServer(const WebServer&) = delete;
  WebServer& operator=(const WebServer&) = delete;
  ~WebServer();

  const std::string& url() const { return url_; }
  /// Stores an object, and returns its URL. The path starts with a slash.
  std::string put(const std::string& path, Bytes content);
  /// Sets the function that chooses each request's fault. The next request has the number 0.
  void script(std::function<Fault(unsigned)> fault);

  std::uint64_t sent_bytes() const { return sent_bytes_; }
  std::size_t open_uploads();

 private:
  struct Request;
  struct Response;
  struct Connection {
    Descriptor socket;
    std::thread thread;
  };

  bool serve_one(int socket);
  Response read_object(const Request& request);
  Response write_object(const Request& request);

  Descriptor listener_;
  std::string url_;
  std::atomic<std::uint64_t> sent_bytes_ = 0;
  std::mutex mutex_;                                           // guards the next five
  std::map<std::string, std::pair<unsigned, Bytes>> objects_;  // with their versions
  std::map<std::string, std::map<int, Bytes>> uploads_;
  std::function<Fault(unsigned)> fault_;
  unsigned requests_ = 0;
  unsigned versions_ = 0;
  std::list<Connection> connections_;
  std::thread acceptor_;
};

}  // namespace headrace::test
