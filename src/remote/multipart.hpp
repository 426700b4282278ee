#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "link.hpp"

namespace headrace {

/// A random value in an upload's metadata. It shows whether an object is this upload's own, when
/// the reply to the upload's last request was lost.
class UploadMark {
 public:
  UploadMark();

  std::string header() const;
  bool is_on(const Link& object) const;

 private:
  std::string value_;
};

/// Makes `request` a conditional write, performs it, and returns the reply. Throws with EEXIST if
/// another upload has made the object. Unset if an earlier try of `request` has made it.
std::optional<Reply> write_if_absent(const Link& object, Errand request, const UploadMark& mark);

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
  /// Call it after all parts have ended well. With `if_absent`, the write is conditional.
  void complete(bool if_absent);

 private:
  const Link link_;
  const UploadMark mark_;
  std::string query_;
  std::vector<std::string> tags_;
  bool is_complete_ = false;
};

}  // namespace headrace
