// The headers that the options for requester-pays buckets and server-side encryption add.
#pragma once

#include <string>
#include <vector>

#include "node/settings.hpp"

namespace headrace::storage::s3 {

struct BucketHeaders {
  /// Throws if the options contradict each other, or the customer's key is malformed.
  explicit BucketHeaders(const node::Settings& settings);

  std::vector<std::string> always;
  std::vector<std::string> on_new_object;  ///< For PutObject and CreateMultipartUpload.
  std::vector<std::string> customer_key;   ///< For each request that reads or writes an object.
  std::string secret;                      ///< The customer's key itself.
};

}  // namespace headrace::storage::s3
