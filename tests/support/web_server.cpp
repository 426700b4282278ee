#include "web_server.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace headrace::test {
namespace {

void send_all(int socket, std::string_view text) {
  std::ignore = ::send(socket, text.data(), text.size(), MSG_NOSIGNAL);
}

std::uint64_t number_after(const std::string& text, const std::string& mark) {
  const std::size_t at = text.find(mark);
  return at == std::string::npos ? 0 : std::stoull(text.substr(at + mark.size()));
}

}  // namespace

struct WebServer::Request {
  // False at the end of the connection.
  bool receive(int socket) {
    for (char c = 0; !head.ends_with("\r\n\r\n"); head += c) {
      if (::recv(socket, &c, 1, 0) != 1) return false;
    }
    if (has("100-continue")) send_all(socket, "HTTP/1.1 100 Continue\r\n\r\n");
    const std::size_t start = head.find(' ') + 1;
    path = head.substr(start, head.find_first_of(" ?", start) - start);
    body.resize(number_after(head, "Content-Length: "));
    return body.empty() ||
           ::recv(socket, body.data(), body.size(), MSG_WAITALL) == std::ssize(body);
  }
  bool has(const char* text) const { return head.find(text) != std::string::npos; }

  std::string head;
  std::string path;
  Bytes body;
};

struct WebServer::Response {
  int status = 200;
  Bytes body;
  std::string headers;
};

WebServer::WebServer() : listener_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* const general = reinterpret_cast<sockaddr*>(&address);
  const int yes = 1;
  EXPECT_EQ(::setsockopt(listener_.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes), 0);
  EXPECT_EQ(::bind(listener_.get(), general, size), 0);
  EXPECT_EQ(::listen(listener_.get(), 256), 0);
  EXPECT_EQ(::getsockname(listener_.get(), general, &size), 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  acceptor_ = std::thread([this] {
    for (int socket = 0;
         (socket = ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      connections_.push_back({Descriptor(socket), std::thread([this, socket] {
                                while (serve_one(socket)) {
                                }
                                ::shutdown(socket, SHUT_RDWR);
                              })});
    }
  });
}

WebServer::~WebServer() {
  ::shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
  for (Connection& connection : connections_) {
    ::shutdown(connection.socket.get(), SHUT_RDWR);
    connection.thread.join();
  }
}

std::string WebServer::put(const std::string& path, Bytes content) {
  const std::lock_guard lock(mutex_);
  objects_[path] = {++versions_, std::move(content)};
  return url_ + path;
}

void WebServer::script(std::function<Fault(unsigned)> fault) {
  const std::lock_guard lock(mutex_);
  fault_ = std::move(fault);
  requests_ = 0;
}

std::size_t WebServer::open_uploads() {
  const std::lock_guard lock(mutex_);
  return uploads_.size();
}

bool WebServer::serve_one(int socket) {
  Request request;
  if (!request.receive(socket)) return false;
  std::unique_lock lock(mutex_);
  const Fault fault = fault_ ? fault_(requests_++) : Fault::none;
  if (fault == Fault::reset) return false;
  if (fault == Fault::stall) return true;
  Response response{fault == Fault::conflict ? 409 : 503};
  if (fault == Fault::none || fault == Fault::cut) {
    response = request.head.starts_with("GET") ? read_object(request) : write_object(request);
  }
  lock.unlock();
  send_all(socket, fmt::format("HTTP/1.1 {} X\r\n{}Content-Length: {}\r\n\r\n", response.status,
                               response.headers, response.body.size()));
  if (fault == Fault::cut) response.body.resize(response.body.size() / 2);
  sent_bytes_ += response.body.size();
  send_all(socket, response.body);
  return fault != Fault::cut;
}

WebServer::Response WebServer::read_object(const Request& request) {
  if (!objects_.contains(request.path)) return {404};
  const auto& [version, content] = objects_[request.path];
  const std::uint64_t first = number_after(request.head, "bytes=");
  const std::uint64_t last = number_after(request.head, fmt::format("bytes={}-", first));
  if (first >= content.size()) return {416};
  Bytes part = content.substr(first, last + 1 - first);
  std::string headers = fmt::format("ETag: \"{}\"\r\nContent-Range: bytes {}-{}/{}\r\n", version,
                                    first, first + part.size() - 1, content.size());
  return {206, std::move(part), std::move(headers)};
}

WebServer::Response WebServer::write_object(const Request& request) {
  if (request.has("?uploads=")) {
    uploads_[request.path].clear();
    return {
        200,
        "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"};
  }
  if (request.has("partNumber=")) {
    if (!uploads_.contains(request.path)) return {404};
    uploads_[request.path][static_cast<int>(number_after(request.head, "partNumber="))] =
        request.body;
    return {200, "", "ETag: \"part\"\r\n"};
  }
  Bytes content = request.head.starts_with("PUT") ? request.body : "";
  for (const auto& [number, part] : uploads_[request.path]) content += part;
  uploads_.erase(request.path);
  if (!request.head.starts_with("DELETE"))
    objects_[request.path] = {++versions_, std::move(content)};
  return {200, "<CompleteMultipartUploadResult/>"};
}

}  // namespace headrace::test
