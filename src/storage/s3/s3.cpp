#include "storage/s3/s3.hpp"

#include <unistd.h>

#include <algorithm>

#include "storage/http/http_store.hpp"
#include "storage/http/web_url.hpp"
#include "storage/s3/aws_credentials.hpp"
#include "storage/s3/bucket_headers.hpp"
#include "storage/s3/signature.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

constexpr std::string_view default_region = "us-east-1";

// Whether the text is valid as one label of a host name.
bool is_label(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

struct Bucket {
  Bucket(std::string_view bucket_name, const node::Settings& settings, const AwsProfile& profile)
      : name(bucket_name),
        endpoint(
            trim(settings.s3_endpoint.empty() ? profile.endpoint("S3") : settings.s3_endpoint)),
        region(trim(settings.s3_region.empty()
                        ? profile.setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region")
                        : settings.s3_region)),
        ca_bundle(profile.setting({"AWS_CA_BUNDLE"}, "ca_bundle")),
        headers(settings) {
    if (!endpoint.empty()) endpoint = http::checked_endpoint(endpoint, "the S3 endpoint");
    if (!headers.customer_key.empty() && http::WebUrl(endpoint).scheme == "http")
      fail(ErrorKind::argument, "option s3_customer_key needs an endpoint with https://");
    if (percent_encoded(region) != region)
      fail(ErrorKind::argument, "{} is no region", quote(region));
    const std::string style = profile["s3.addressing_style"];
    const bool by_default = style == "path" || (style != "virtual" && !endpoint.empty());
    has_path_style = !is_label(name) || settings.s3_path_style.value_or(by_default);
  }

  std::string url_in(std::string_view aws_region) const {
    const std::string base = !endpoint.empty()
                                 ? endpoint
                                 : fmt::format("https://s3.{}.amazonaws.com{}", aws_region,
                                               aws_region.starts_with("cn-") ? ".cn" : "");
    if (has_path_style) return base + '/' + percent_encoded(name);
    const http::WebUrl url(base);
    return fmt::format("{}://{}.{}{}", url.scheme, name, url.host, url.path);
  }

  std::string id() const { return fmt::format("{} {}", Location::redact(endpoint), name); }

  std::string name;
  std::string endpoint;  // empty for AWS's own
  std::string region;    // empty where it is to be found out
  std::string ca_bundle;
  BucketHeaders headers;
  bool has_path_style = false;
};

class S3Target final : public http::Target {
 public:
  S3Target(const Location& location, Bucket bucket, std::string_view path,
           std::shared_ptr<http::CredentialSource> credentials,
           std::shared_ptr<PerProcess<S3Backend::SharedState>> shared)
      : http::Target(location, bucket.url_in(default_region)),
        bucket_(std::move(bucket)),
        path_(percent_encoded(path, "/")),
        credentials_(std::move(credentials)),
        shared_(std::move(shared)) {
    if (!bucket_.ca_bundle.empty()) trust_.file = bucket_.ca_bundle;
  }

  std::string identity() const override { return bucket_.id() + path_; }

  std::optional<http::Request> make_request(std::string_view method,
                                            std::string_view query) override {
    const auto credentials = current_credentials();
    if (!credentials) return std::nullopt;
    const std::string now = region();
    http::Request request{
        .url = fmt::format("{}{}{}{}", bucket_.url_in(now), path_, query.empty() ? "" : "?", query),
        .trust = trust_};
    if (!credentials->access_key_id.empty()) {
      request.auth = {http::Authentication::Kind::aws_signature, credentials->session_token, now,
                      credentials->access_key_id};
    }
    request.auth.secrets = {credentials->secret_access_key, bucket_.headers.secret};
    request.auth.headers_for = [extra = option_headers(method, query), keys = *credentials,
                                now](const http::Request& sent) {
      return keys.access_key_id.empty() ? extra : signed_headers(sent, extra, keys, now);
    };
    return request;
  }

  bool relocate(const http::Request& sent, const http::ServerError& error) override {
    // S3 refuses a customer's key for an object that was stored without one.
    if (error.code == "InvalidRequest" && !bucket_.headers.customer_key.empty())
      return !reads_without_key_.exchange(true);
    if (!bucket_.region.empty() || !is_in_other_region(sent, error)) return false;
    S3Backend::SharedState& shared = shared_->get();
    const std::lock_guard lock(shared.mutex);
    shared.regions[bucket_.id()] = error.region;
    return true;
  }

  bool renew(const http::Request& sent, long status) override {
    return (status == 400 || status == 401 || status == 403) && credentials_->discard(sent.auth);
  }

  std::string fix_for(const http::Request& sent, long status,
                      const http::ServerError& error) const override {
    const std::string& code = error.code;
    if (is_in_other_region(sent, error)) {
      return fmt::format("the bucket is in the region {0}: set AWS_REGION={0}, or name no region",
                         error.region);
    }
    if (code.find("Token") != std::string::npos)
      return "the session token has expired or is wrong: get new credentials";
    if (code == "InvalidAccessKeyId")
      return "check the access key, the endpoint, and that its session has not expired";
    if (code == "SignatureDoesNotMatch") return "check the secret access key";
    if (code == "RequestTimeTooSkewed") return "set this machine's clock";
    if (code == "NoSuchBucket") return "check the bucket's name and the endpoint";
    if (code == "InvalidRequest") {
      return "an object under a customer-provided key (SSE-C) needs the option s3_customer_key; a "
             "bucket that demands checksum headers is not supported";
    }
    if (code.starts_with("KMS.") || code.starts_with("kms:"))
      return "check s3_kms_key_id, and that key's policy";
    if (status == 404) return "check the bucket and the key";
    if (status != 401 && status != 403) return "";
    if (sent.auth.kind != http::Authentication::Kind::none) {
      return "check that these credentials may do that, and that the key exists; a requester-pays "
             "bucket needs the option s3_requester_pays, a policy that demands encryption needs "
             "s3_encryption, and s3_customer_key must be the object's own key";
    }
    return has_metadata_service()
               ? "no credentials were found: the instance has no role, or its metadata service "
                 "failed or is beyond a container's hop limit"
               : "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                 "AWS_PROFILE, or give the instance or the pod a role";
  }

 private:
  static bool is_in_other_region(const http::Request& sent, const http::ServerError& error) {
    const bool is_about_region =
        error.code.empty() || error.code.find("Redirect") != std::string::npos ||
        error.code.starts_with("Authorization") || error.code.find("Region") != std::string::npos ||
        error.code == "IllegalLocationConstraintException";
    return is_about_region && is_label(error.region) && error.region != sent.auth.region;
  }

  std::vector<std::string> option_headers(std::string_view method, std::string_view query) const {
    std::vector<std::string> lines = bucket_.headers.always;
    const auto add = [&](const auto& more) { lines.insert(lines.end(), more.begin(), more.end()); };
    if (method == "PUT" ? query.empty() : query == "uploads=") add(bucket_.headers.on_new_object);
    if (method == "GET" ? query.empty() && !reads_without_key_ : method != "DELETE")
      add(bucket_.headers.customer_key);
    return lines;
  }

  std::optional<Credentials> current_credentials() const {
    try {
      return credentials_->current();
    } catch (const Error& error) {
      throw with_message(error, fmt::format("{}: {}", name(), error.what()));
    }
  }

  std::string region() const {
    if (!bucket_.region.empty()) return bucket_.region;
    S3Backend::SharedState& shared = shared_->get();
    const std::lock_guard lock(shared.mutex);
    return shared.regions.try_emplace(bucket_.id(), default_region).first->second;
  }

  const Bucket bucket_;
  const std::string path_;
  const std::shared_ptr<http::CredentialSource> credentials_;
  const std::shared_ptr<PerProcess<S3Backend::SharedState>> shared_;
  std::atomic<bool> reads_without_key_ = false;
};

std::string aws_environment() {
  std::string all = node::environment_variable({"HOME"});
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("AWS_")) all.append("\n").append(*entry);
  }
  return all;
}

// An object appears only whole, so committing is one upload to the final key.
class S3Transaction final : public Transaction {
 public:
  explicit S3Transaction(S3Backend& backend) : backend_(backend) {}

  void commit(const Location& target, std::string_view text, IfExists if_exists) override {
    const auto store = open_upload_store(backend_.client_for(target), if_exists);
    store->reserve({0, text.size()});
    store->write(0, std::as_bytes(std::span(text)));
    store->sync();
  }

 private:
  S3Backend& backend_;
};

std::shared_ptr<Backend> make_s3_backend(const BackendContext& context) {
  return std::make_shared<S3Backend>(context.network);
}

}  // namespace

const Scheme s3_scheme{"s3",
                       UrlSyntax::key,
                       {.is_remote = true, .is_writable = true, .lists_folders = true},
                       "the AWS variables",
                       make_s3_backend};

std::shared_ptr<http::CredentialSource> S3Backend::credentials(const AwsProfile& profile) {
  std::string environment = aws_environment();
  SharedState& shared = shared_->get();
  const std::lock_guard lock(shared.mutex);
  if (!shared.credentials || shared.environment != environment) {
    shared.credentials = find_aws_credentials(network_->settings(), profile);
    shared.environment = std::move(environment);
  }
  return shared.credentials;
}

http::RetryingClient S3Backend::client_for(const Location& location, std::string_view path) {
  const std::string& bucket = location.url().host;
  if (bucket.ends_with("--x-s3") || bucket.ends_with("--xa-s3")) {
    fail(ErrorKind::argument,
         "{}: is in an S3 Express directory bucket, which is not supported; use a general purpose "
         "bucket, or read the object by a presigned URL",
         location.redacted());
  }
  const AwsProfile profile = AwsProfile::read();
  return {network_,
          std::make_shared<S3Target>(location, Bucket(bucket, network_->settings(), profile), path,
                                     credentials(profile), shared_)};
}

http::RetryingClient S3Backend::client_for(const Location& object) {
  check_names_object(object);
  return client_for(object, object.url().path);
}

std::unique_ptr<Store> S3Backend::open(const Location& file, Opening opening) {
  if (opening == Opening::write_once)
    return open_upload_store(client_for(file), Transaction::IfExists::replace);
  return std::make_unique<http::HttpStore>(client_for(file));
}

void S3Backend::remove(const Location& file) {
  client_for(file).perform({.action = "remove", .method = "DELETE", .accepted_status = 404});
}

std::unique_ptr<Transaction> S3Backend::begin_commit(const Location& /*folder*/,
                                                     TransactionOptions /*options*/) {
  return std::make_unique<S3Transaction>(*this);
}

}  // namespace headrace::storage::s3
