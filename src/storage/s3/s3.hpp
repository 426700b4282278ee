// The Backend for s3://bucket/key, on AWS or on any server with S3's API.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "storage/backend.hpp"
#include "storage/http/credentials.hpp"
#include "storage/http/retrying_client.hpp"
#include "storage/s3/aws_profile.hpp"

namespace headrace::storage::s3 {

extern const Scheme s3_scheme;

/// Reads AWS's variables and files at each call.
class S3Backend final : public Backend {
 public:
  explicit S3Backend(std::shared_ptr<http::Network> network) : network_(std::move(network)) {}

  std::unique_ptr<Store> open(const Location& file, Opening opening) override;
  std::optional<std::vector<ListEntry>> try_list(const Location& folder, ListDepth depth) override;
  void remove(const Location& file) override;
  std::unique_ptr<Transaction> begin_commit(const Location& folder,
                                            TransactionOptions options) override;

  /// A client that addresses and signs the requests for an object.
  http::RetryingClient client_for(const Location& object);

  /// What the clients of one backend share.
  struct SharedState {
    std::mutex mutex;
    std::map<std::string, std::string> regions;  ///< By endpoint and bucket.
    std::string environment;                     ///< In which the credentials were found.
    std::shared_ptr<http::CredentialSource> credentials;
  };

 private:
  /// A client for `path` in the location's bucket.
  http::RetryingClient client_for(const Location& location, std::string_view path);
  std::shared_ptr<http::CredentialSource> credentials(const AwsProfile& profile);

  const std::shared_ptr<http::Network> network_;
  const std::shared_ptr<PerProcess<SharedState>> shared_ =
      std::make_shared<PerProcess<SharedState>>();
};

/// The store for Opening::write_once in S3. With IfExists::fail the upload is conditional: `sync`
/// fails with ErrorCause::already_exists, and changes nothing, if the object exists by then.
///
/// Writes are gathered into parts, and a part is uploaded once it is full. The write that fills a
/// part ends only after that upload, which bounds memory as long as writes come roughly in order.
std::unique_ptr<Store> open_upload_store(http::RetryingClient client,
                                         Transaction::IfExists if_exists);

}  // namespace headrace::storage::s3
