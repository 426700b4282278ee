#include "s3.hpp"

#include <unistd.h>

#include <algorithm>

#include "fail.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

constexpr std::string_view usual_region = "us-east-1";

// Whether it may be a part of a host's name.
bool is_label(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

std::string first_set(std::initializer_list<std::string> values) {
  const auto* found = std::ranges::find_if_not(values, &std::string::empty);
  return found == values.end() ? "" : std::string(trim(*found));
}

struct Bucket {
  Bucket(std::string_view its_name, const Settings& settings, const AwsProfile& profile)
      : name(its_name),
        endpoint(trim(settings.s3_endpoint.empty() ? profile.s3_endpoint() : settings.s3_endpoint)),
        region(first_set({settings.s3_region, variable({"AWS_REGION", "AWS_DEFAULT_REGION"}),
                          profile["region"]})),
        authorities(first_set({variable({"AWS_CA_BUNDLE"}), profile["ca_bundle"]})) {
    if (!endpoint.empty()) endpoint = checked_endpoint(endpoint, "the S3 endpoint");
    if (percent_encoded(region) != region)
      fail(ErrorKind::argument, "{} is no region", quote(region));
    const std::string style = profile["s3.addressing_style"];
    const bool by_default = style == "path" || (style != "virtual" && !endpoint.empty());
    has_path_style = !is_label(name) || settings.s3_path_style.value_or(by_default);
  }

  std::string url_in(std::string_view its_region) const {
    const std::string base = !endpoint.empty()
                                 ? endpoint
                                 : fmt::format("https://s3.{}.amazonaws.com{}", its_region,
                                               its_region.starts_with("cn-") ? ".cn" : "");
    if (has_path_style) return base + '/' + percent_encoded(name);
    const Url url(base);
    return fmt::format("{}://{}.{}{}", url.scheme, name, url.host, url.path);
  }

  std::string id() const { return fmt::format("{} {}", shown(endpoint), name); }

  std::string name;
  std::string endpoint;  // empty for AWS's own
  std::string region;    // empty where it is to be found out
  std::string authorities;
  bool has_path_style = false;
};

class S3Target final : public Target {
 public:
  S3Target(const std::string& name, Bucket bucket, std::string_view path,
           std::shared_ptr<CredentialSource> credentials,
           std::shared_ptr<PerProcess<S3::Memory>> memory)
      : Target(name, bucket.url_in(usual_region)),
        bucket_(std::move(bucket)),
        path_(percent_encoded(path, "/")),
        credentials_(std::move(credentials)),
        memory_(std::move(memory)) {
    if (!bucket_.authorities.empty()) trust_.file = bucket_.authorities;
  }

  std::string identity() const override { return bucket_.id() + path_; }

  std::optional<Request> address(std::string_view query) override {
    const auto credentials = current_credentials();
    if (!credentials) return std::nullopt;
    const std::string now = region();
    Request request{
        .url = fmt::format("{}{}{}{}", bucket_.url_in(now), path_, query.empty() ? "" : "?", query),
        .trust = trust_};
    if (!credentials->access_key_id.empty()) {
      request.authority = {credentials->session_token, now, credentials->access_key_id,
                           credentials->secret_access_key};
    }
    return request;
  }

  bool relocate(const Request& sent, const Complaint& complaint) override {
    if (!bucket_.region.empty() || !is_elsewhere(sent, complaint)) return false;
    S3::Memory& memory = memory_->get();
    const std::lock_guard lock(memory.mutex);
    memory.regions[bucket_.id()] = complaint.region;
    return true;
  }

  bool renew(const Request& sent, long status) override {
    return (status == 400 || status == 401 || status == 403) &&
           credentials_->discard(sent.authority);
  }

  std::string fix_for(const Request& sent, long status, const Complaint& complaint) const override {
    const std::string& code = complaint.code;
    if (is_elsewhere(sent, complaint)) {
      return fmt::format("the bucket is in the region {0}: set AWS_REGION={0}, or name no region",
                         complaint.region);
    }
    if (code.find("Token") != std::string::npos)
      return "the session token has expired or is wrong: get new credentials";
    if (code == "InvalidAccessKeyId")
      return "check the access key, the endpoint, and that its session has not expired";
    if (code == "SignatureDoesNotMatch") return "check the secret access key";
    if (code == "RequestTimeTooSkewed") return "set this machine's clock";
    if (code == "NoSuchBucket") return "check the bucket's name and the endpoint";
    if (code == "InvalidRequest") {
      return "an object under a customer-provided key (SSE-C), and a bucket that demands checksum "
             "headers, are not supported";
    }
    if (status == 404) return "check the bucket and the key";
    if (status != 401 && status != 403) return "";
    return sent.authority.key_id.empty()
               ? "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                 "AWS_PROFILE"
               : "check that these credentials may do that, and that the key exists; "
                 "requester-pays buckets, and policies that demand encryption headers, are not "
                 "supported";
  }

 private:
  static bool is_elsewhere(const Request& sent, const Complaint& complaint) {
    const bool is_about_region = complaint.code.empty() ||
                                 complaint.code.find("Redirect") != std::string::npos ||
                                 complaint.code.starts_with("Authorization") ||
                                 complaint.code.find("Region") != std::string::npos ||
                                 complaint.code == "IllegalLocationConstraintException";
    return is_about_region && is_label(complaint.region) &&
           complaint.region != sent.authority.region;
  }

  std::optional<Credentials> current_credentials() const {
    try {
      return credentials_->current();
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("{}: {}", name(), error.what()), error.system_error());
    }
  }

  std::string region() const {
    if (!bucket_.region.empty()) return bucket_.region;
    S3::Memory& memory = memory_->get();
    const std::lock_guard lock(memory.mutex);
    return memory.regions.try_emplace(bucket_.id(), usual_region).first->second;
  }

  const Bucket bucket_;
  const std::string path_;
  const std::shared_ptr<CredentialSource> credentials_;
  const std::shared_ptr<PerProcess<S3::Memory>> memory_;
};

std::string aws_environment() {
  std::string all = variable({"HOME"});
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("AWS_")) all.append("\n").append(*entry);
  }
  return all;
}

}  // namespace

std::shared_ptr<CredentialSource> S3::credentials(const AwsProfile& profile) {
  std::string environment = aws_environment();
  Memory& memory = memory_->get();
  const std::lock_guard lock(memory.mutex);
  if (!memory.credentials || memory.environment != environment) {
    memory.credentials = CredentialSource::find(network_->settings(), profile);
    memory.environment = std::move(environment);
  }
  return memory.credentials;
}

Link S3::link(const std::string& url, bool with_key) {
  const Url parts(url);
  if (parts.host.ends_with("--x-s3") || parts.host.ends_with("--xa-s3")) {
    fail(ErrorKind::argument,
         "{}: is in an S3 Express directory bucket, which is not supported; use a general purpose "
         "bucket, or read the object by a presigned URL",
         shown(url));
  }
  const AwsProfile profile = AwsProfile::read();
  return {network_,
          std::make_shared<S3Target>(shown(url), Bucket(parts.host, network_->settings(), profile),
                                     with_key ? parts.path : "/", credentials(profile), memory_)};
}

}  // namespace headrace
