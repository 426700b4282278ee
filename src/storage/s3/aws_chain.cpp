#include "storage/s3/aws_chain.hpp"

// clang-format off
#include "storage/s3/aws_library.hpp"
#include <aws/auth/private/credentials_utils.h>
#include <aws/common/thread.h>
#include <aws/common/uri.h>
#include <aws/http/proxy.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/socket.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/sdkutils/aws_profile.h>
// clang-format on

#include <atomic>
#include <future>

#include "storage/http/target.hpp"
#include "storage/http/web_url.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

constexpr std::uint64_t reply_milliseconds = 5000;
constexpr std::uint64_t shutdown_nanoseconds = 1'000'000'000;

// The library reports only that a source has failed, so these record why: the last status from the
// service, and the last failure to connect. They are only for messages, so all fetches share them.
std::atomic<int> last_status = 0;
std::atomic<int> last_connection_error = 0;

int record_status(const aws_http_stream* stream, int* status) {
  const int result = aws_http_stream_get_incoming_response_status(stream, status);
  if (result == AWS_OP_SUCCESS) last_status = *status;
  return result;
}

void record_connection(aws_http_connection_manager* manager,
                       aws_http_connection_manager_on_connection_setup_fn* callback, void* data) {
  using Caller = std::pair<decltype(callback), void*>;
  const auto record = [](aws_http_connection* connection, int error, void* held) {
    const std::unique_ptr<Caller> caller(static_cast<Caller*>(held));
    last_connection_error = error;
    caller->first(connection, error, caller->second);
  };
  aws_http_connection_manager_acquire_connection(manager, record, new Caller(callback, data));
}

Error library_failure(int code) {
  const int connection_error = last_connection_error;
  const int status = last_status;
  std::string cause = aws_error_str(connection_error != 0 ? connection_error : code);
  if (connection_error == 0 && status >= 300) cause = fmt::format("status {}", status);
  if (cause.ends_with('.')) cause.pop_back();
  return {ErrorKind::storage, cause, ErrorCause::denied};
}

template <class Object>
auto created(Object* object, auto* release) {
  if (object == nullptr) throw library_failure(aws_last_error());
  return aws_owner(object, release);
}

// The library takes the value of AWS_ENDPOINT_URL_STS and the like for a host name, and connects to
// port 443. So it is shown only the URL's host and port, and `connect_to` applies the rest. The
// library reads these variables, and connects, on the thread that creates a provider.
class Endpoints {
 public:
  explicit Endpoints(const AwsProfile& profile) {
    for (const std::string service : {"STS", "SSO", "SIGNIN"}) {
      const std::string given = profile.endpoint(service);
      if (given.empty()) continue;
      const http::WebUrl url(http::checked_endpoint(given, "the endpoint for " + service));
      variables_["AWS_ENDPOINT_URL_" + service] = url.host;
      origins_[url.host] = url.origin();
    }
    // The library cannot exchange a token without a region.
    const std::string region = profile.setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region");
    variables_["AWS_REGION"] = region.empty() ? "us-east-1" : region;
    current = this;
  }
  Endpoints(const Endpoints&) = delete;
  Endpoints& operator=(const Endpoints&) = delete;
  ~Endpoints() { current = nullptr; }

  static const char* variable(const char* name) {
    if (current != nullptr && current->variables_.contains(name))
      return current->variables_.at(name).c_str();
    return std::string_view(name).starts_with("AWS_ENDPOINT_URL") ? nullptr : std::getenv(name);
  }

  static aws_http_connection_manager* connect_to(aws_allocator* allocator,
                                                 const aws_http_connection_manager_options* asked) {
    aws_http_connection_manager_options options = *asked;
    options.response_first_byte_timeout_ms = reply_milliseconds;
    aws_uri origin{};
    const auto parsed = aws_owner(&origin, aws_uri_clean_up);
    aws_tls_connection_options tls{};
    const auto copied = aws_owner(&tls, aws_tls_connection_options_clean_up);
    if (const auto found = current->origins_.find(as_string(options.host));
        found != current->origins_.end() && options.tls_connection_options != nullptr) {
      const aws_byte_cursor text = as_cursor(found->second);
      if (aws_uri_init_parse(&origin, allocator, &text) != AWS_OP_SUCCESS) return nullptr;
      const bool is_secure = found->second.starts_with("https:");
      options.host = origin.host_name;
      options.port = is_secure ? 443 : 80;
      if (origin.port != 0) options.port = origin.port;
      aws_tls_connection_options_init_from_ctx(&tls, options.tls_connection_options->ctx);
      aws_tls_connection_options_set_server_name(&tls, allocator, &options.host);
      options.tls_connection_options = is_secure ? &tls : nullptr;
    }
    // A container's or an instance's service is plain HTTP on this machine, where no proxy reaches.
    const proxy_env_var_settings proxies{.env_var_type = AWS_HPEV_ENABLE};
    if (options.tls_connection_options != nullptr) options.proxy_ev_settings = &proxies;
    return aws_http_connection_manager_new(allocator, &options);
  }

 private:
  static inline thread_local const Endpoints* current = nullptr;
  std::map<std::string, std::string> variables_;
  std::map<std::string, std::string> origins_;  // by host and port
};

aws_tls_ctx* new_tls_context(const AwsProfile& profile) {
  aws_tls_ctx_options options{};
  aws_tls_ctx_options_init_default_client(&options, aws_library());
  const auto owned = aws_owner(&options, aws_tls_ctx_options_clean_up);
  http::TrustStore trust = http::trusted_authorities();
  if (std::string own = profile.setting({"AWS_CA_BUNDLE"}, "ca_bundle"); !own.empty())
    trust.file = std::move(own);
  const auto or_null = [](const std::string& path) {
    return path.empty() ? nullptr : path.c_str();
  };
  if (!(trust.file + trust.folder).empty() &&
      aws_tls_ctx_options_override_default_trust_store_from_path(
          &options, or_null(trust.folder), or_null(trust.file)) != AWS_OP_SUCCESS) {
    fail(ErrorKind::argument, "the certificates in {} cannot be read", quote(trust.file));
  }
  return aws_tls_client_ctx_new(aws_library(), &options);
}

aws_credentials_provider* new_provider(IdentityKind kind, const AwsProfile& profile,
                                       aws_client_bootstrap* bootstrap, aws_tls_ctx* tls) {
  static aws_auth_http_system_vtable functions = [] {
    aws_auth_http_system_vtable usual = *g_aws_credentials_provider_http_function_table;
    usual.aws_http_connection_manager_new = Endpoints::connect_to;
    usual.aws_http_connection_manager_acquire_connection = record_connection;
    usual.aws_http_stream_get_incoming_response_status = record_status;
    return usual;
  }();
  const std::string name = percent_encoded(profile.name());
  const std::string text = profile.config_text();
  const aws_byte_buf buffer = aws_byte_buf_from_array(text.data(), text.size());
  const auto config =
      created(aws_profile_collection_new_from_buffer(aws_library(), &buffer, AWS_PST_CONFIG),
              aws_profile_collection_release);
  const auto create = [&](auto* function, auto options) {
    options.bootstrap = bootstrap;
    options.function_table = &functions;
    if constexpr (requires { options.tls_ctx; }) options.tls_ctx = tls;
    if constexpr (requires { options.profile_name_override; })
      options.profile_name_override = as_cursor(name);
    return function(aws_library(), &options);
  };
  switch (kind) {
    case IdentityKind::profile:
      return create(
          aws_credentials_provider_new_profile,
          aws_credentials_provider_profile_options{.profile_collection_cached = config.get()});
    case IdentityKind::web_identity:
      return create(aws_credentials_provider_new_sts_web_identity,
                    aws_credentials_provider_sts_web_identity_options{
                        .config_profile_collection_cached = config.get()});
    case IdentityKind::sso:
      return create(aws_credentials_provider_new_sso,
                    aws_credentials_provider_sso_options{.config_file_cached = config.get()});
    case IdentityKind::login:
      return create(aws_credentials_provider_new_login,
                    aws_credentials_provider_login_options{.config_file_cached = config.get()});
    case IdentityKind::container:
      return create(aws_credentials_provider_new_ecs_from_environment,
                    aws_credentials_provider_ecs_environment_options{});
    case IdentityKind::instance:
      return create(aws_credentials_provider_new_imds, aws_credentials_provider_imds_options{});
  }
  return nullptr;
}

Credentials converted(const aws_credentials* found) {
  Credentials credentials{as_string(aws_credentials_get_access_key_id(found)),
                          as_string(aws_credentials_get_secret_access_key(found)),
                          as_string(aws_credentials_get_session_token(found))};
  const std::uint64_t seconds = aws_credentials_get_expiration_timepoint_seconds(found);
  if (seconds <= UINT32_MAX) credentials.expiration.emplace(std::chrono::seconds(seconds));
  return credentials;
}

Credentials ask(aws_credentials_provider* provider) {
  using Answer = std::pair<std::optional<Credentials>, int>;
  // The library's thread may still be in set_value when this function returns.
  auto promise = std::make_unique<std::promise<Answer>>();
  auto future = promise->get_future();
  const auto receive = [](aws_credentials* found, int error, void* data) {
    const std::unique_ptr<std::promise<Answer>> owned(static_cast<std::promise<Answer>*>(data));
    owned->set_value({found != nullptr ? std::optional(converted(found)) : std::nullopt, error});
  };
  if (aws_credentials_provider_get_credentials(provider, receive, promise.release()) !=
      AWS_OP_SUCCESS)
    throw library_failure(aws_last_error());
  const auto [credentials, error] = future.get();
  if (!credentials) throw library_failure(error);
  return *credentials;
}

// Waits for the library's threads, so that none is left for a fork or an exit to meet. The wait is
// bounded, because it also counts the threads of another fetch.
struct ThreadJoiner {
  ~ThreadJoiner() {
    aws_thread_set_managed_join_timeout_ns(shutdown_nanoseconds);
    aws_thread_join_all_managed();
  }
};

}  // namespace

Credentials fetch_identity(IdentityKind kind, const AwsProfile& profile) {
  const Endpoints endpoints(profile);
  aws_allocator* const allocator = aws_library();
  const ThreadJoiner joiner;
  last_status = last_connection_error = 0;
  const auto loop = created(aws_event_loop_group_new_default(allocator, 1, nullptr),
                            aws_event_loop_group_release);
  const aws_host_resolver_default_options resolving{.max_entries = 4, .el_group = loop.get()};
  const auto resolver =
      created(aws_host_resolver_new_default(allocator, &resolving), aws_host_resolver_release);
  const aws_client_bootstrap_options connecting{.event_loop_group = loop.get(),
                                                .host_resolver = resolver.get()};
  const auto bootstrap =
      created(aws_client_bootstrap_new(allocator, &connecting), aws_client_bootstrap_release);
  const auto tls = created(new_tls_context(profile), aws_tls_ctx_release);
  const auto provider = created(new_provider(kind, profile, bootstrap.get(), tls.get()),
                                aws_credentials_provider_release);
  return ask(provider.get());
}

}  // namespace headrace::storage::s3

// The library calls this in place of getenv; see cmake/Aws.cmake.
extern "C" const char* headrace_aws_getenv(const char* name) {
  return headrace::storage::s3::Endpoints::variable(name);
}
