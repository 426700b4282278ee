// S3's multipart uploads and conditional writes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "storage/http/retrying_client.hpp"

namespace headrace::storage::s3 {

/// A random value in an upload's metadata. It shows whether an object is this upload's own, when
/// the reply to the upload's last request was lost.
class UploadMarker {
 public:
  UploadMarker();

  std::string header() const;
  /// Whether the object on the server carries this value.
  bool is_on(const http::RetryingClient& object) const;

 private:
  std::string value_;
};

/// Makes `request` a conditional write, performs it, and returns the reply. Unset if an earlier try
/// of `request` made the object. Throws ErrorCause::already_exists if another upload made it.
std::optional<http::Reply> write_if_absent(const http::RetryingClient& object,
                                           http::RequestSpec request, const UploadMarker& marker);

/// One multipart upload to S3. The destructor aborts it unless it was completed.
class MultipartUpload {
 public:
  /// Waits for the server to create the upload.
  MultipartUpload(http::RetryingClient client, std::size_t parts);
  MultipartUpload(const MultipartUpload&) = delete;
  MultipartUpload& operator=(const MultipartUpload&) = delete;
  /// Every part that was started must have ended.
  ~MultipartUpload();

  /// Parts count from 0, and any thread may start one.
  void start(std::size_t part, std::span<const std::byte> bytes, CancelToken cancel,
             DoneCallback done);
  /// Lowers the number of parts. None may be in flight, and none beyond that number started.
  void shorten(std::size_t parts) { tags_.resize(parts); }
  /// Precondition: all parts have succeeded. With `if_absent`, the write is conditional.
  void complete(bool if_absent);

 private:
  const http::RetryingClient client_;
  const UploadMarker marker_;
  std::string query_;
  std::vector<std::string> tags_;
  bool is_complete_ = false;
};

}  // namespace headrace::storage::s3
