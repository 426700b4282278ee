#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "link.hpp"

namespace headrace {

/// One multipart upload to S3. Unless it is completed, it is aborted when it goes.
class Multipart {
 public:
  /// Waits for the server to begin it.
  Multipart(Link link, std::size_t parts);
  Multipart(const Multipart&) = delete;
  Multipart& operator=(const Multipart&) = delete;
  /// Every part that was started must have ended.
  ~Multipart();

  /// Parts count from 0, and any thread may start one.
  void start(std::size_t part, std::span<const std::byte> bytes, IsAbandoned is_abandoned,
             Ending done);
  /// While no part is in flight. None beyond that count has been started.
  void shorten(std::size_t parts) { tags_.resize(parts); }
  /// After all parts have ended well.
  void complete();

 private:
  bool is_in_place() const;

  const Link link_;
  const std::string mark_;
  std::string query_;
  std::vector<std::string> tags_;
  bool is_complete_ = false;
};

}  // namespace headrace
