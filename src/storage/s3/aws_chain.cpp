#include "storage/s3/aws_chain.hpp"

// clang-format off
#include "storage/s3/aws_library.hpp"
#include <aws/auth/private/credentials_utils.h>
#include <aws/common/thread.h>
#include <aws/common/uri.h>
#include <aws/http/proxy.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/socket.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/sdkutils/aws_profile.h>
// clang-format on

#include <future>
#include <mutex>
#include <pugixml.hpp>
#include <thread>

#include "storage/http/target.hpp"
#include "storage/http/web_url.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

constexpr std::uint64_t reply_milliseconds = 5000;
constexpr std::uint64_t shutdown_nanoseconds = 1'000'000'000;
constexpr int web_identity_tries = 5;

// The library reports only that a source has failed, so its calls for HTTP record why. Fetches take
// turns, and the library's one thread writes this while the fetching thread waits.
struct LastRequest {
  std::mutex turn;
  int connection_error = 0;
  int status = 0;
  std::string refusal;  // the body of a reply with an error's status
  aws_http_on_incoming_body_fn* take_body = nullptr;
};

LastRequest& last_request() { return one_per_process<LastRequest>(); }

void record_connection(aws_http_connection_manager* manager,
                       aws_http_connection_manager_on_connection_setup_fn* callback, void* data) {
  using Caller = std::pair<decltype(callback), void*>;
  const auto record = [](aws_http_connection* connection, int error, void* held) {
    const std::unique_ptr<Caller> caller(static_cast<Caller*>(held));
    last_request().connection_error = error;
    caller->first(connection, error, caller->second);
  };
  aws_http_connection_manager_acquire_connection(manager, record, new Caller(callback, data));
}

int record_status(const aws_http_stream* stream, int* status) {
  const int result = aws_http_stream_get_incoming_response_status(stream, status);
  if (result == AWS_OP_SUCCESS) last_request().status = *status;
  return result;
}

aws_http_stream* record_refusal(aws_http_connection* connection,
                                const aws_http_make_request_options* asked) {
  aws_http_make_request_options options = *asked;
  last_request().refusal.clear();
  last_request().take_body = options.on_response_body;
  options.on_response_body = [](aws_http_stream* stream, const aws_byte_cursor* bytes, void* data) {
    LastRequest& last = last_request();
    int status = 0;
    if (record_status(stream, &status) == AWS_OP_SUCCESS && status >= 300 &&
        last.refusal.size() < 64 * KiB)
      last.refusal += as_string(*bytes);
    return last.take_body(stream, bytes, data);
  };
  return aws_http_connection_make_request(connection, &options);
}

SourceFailure library_failure(int code) {
  const LastRequest& last = last_request();
  std::string cause = aws_error_str(last.connection_error != 0 ? last.connection_error : code);
  if (last.connection_error == 0 && last.status >= 300) {
    cause = fmt::format("status {}", last.status);
    pugi::xml_document xml;
    xml.load_string(last.refusal.c_str());
    for (const char* path : {"//Error/Code", "//Error/Message"}) {
      // The later lines of a message may repeat the request, with its token.
      const std::string_view text = xml.select_node(path).node().child_value();
      if (!text.empty())
        cause += ": " + printable(text.substr(0, std::min(text.find('\n'), 400UL)));
    }
  }
  if (cause.ends_with('.')) cause.pop_back();
  std::string_view advice;
  if (last.connection_error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE) {
    advice = "if the service's certificate is of a private authority, name that in AWS_CA_BUNDLE";
  } else if (last.connection_error != 0 || last.status >= 500) {
    advice = "check the service's address, and that it is up";
  }
  return {cause, advice};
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
  // `service` is such as "STS", or empty for one whose address the library finds by itself.
  Endpoints(const AwsProfile& profile, const std::string& service) {
    if (const std::string given = service.empty() ? "" : profile.endpoint(service);
        !given.empty()) {
      const http::WebUrl url(http::checked_endpoint(given, "the endpoint for " + service));
      variables_["AWS_ENDPOINT_URL_" + service] = url.host;
      origin_ = url.origin();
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
    if (!current->origin_.empty()) {
      const aws_byte_cursor text = as_cursor(current->origin_);
      if (aws_uri_init_parse(&origin, allocator, &text) != AWS_OP_SUCCESS) return nullptr;
      const bool is_secure = current->origin_.starts_with("https:");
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
  std::string origin_;  // empty for AWS's own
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

// Waits for the library's threads, so that none is left for a fork or an exit to meet.
struct ThreadJoiner {
  ~ThreadJoiner() {
    aws_thread_set_managed_join_timeout_ns(shutdown_nanoseconds);
    aws_thread_join_all_managed();
  }
};

auto parsed_config(const AwsProfile& profile) {
  const std::string text = profile.config_text();
  const aws_byte_buf buffer = aws_byte_buf_from_array(text.data(), text.size());
  return created(aws_profile_collection_new_from_buffer(aws_library(), &buffer, AWS_PST_CONFIG),
                 aws_profile_collection_release);
}

// Completes the options, and asks the provider that `create` makes of them.
Credentials fetch_from(const AwsProfile& profile, const std::string& service, auto* create,
                       auto options, int tries = 1) {
  // A fetch takes the locks of the library and of OpenSSL.
  const ForkDelay delay;
  auto& functions = made_once([] {
    aws_auth_http_system_vtable usual = *g_aws_credentials_provider_http_function_table;
    usual.aws_http_connection_manager_new = Endpoints::connect_to;
    usual.aws_http_connection_manager_acquire_connection = record_connection;
    usual.aws_http_connection_make_request = record_refusal;
    usual.aws_http_stream_get_incoming_response_status = record_status;
    return usual;
  });
  LastRequest& last = last_request();
  const std::lock_guard turn(last.turn);
  last.status = last.connection_error = 0;
  const Endpoints endpoints(profile, service);
  aws_allocator* const allocator = aws_library();
  const ThreadJoiner joiner;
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
  options.bootstrap = bootstrap.get();
  options.function_table = &functions;
  if constexpr (requires { options.tls_ctx; }) options.tls_ctx = tls.get();
  const auto provider = created(create(allocator, &options), aws_credentials_provider_release);
  for (auto pause = std::chrono::milliseconds(200);; pause *= 2) {
    try {
      return ask(provider.get());
    } catch (const Error&) {
      const bool is_busy = last.status >= 500 || last.status == 429 ||
                           last.refusal.find("<Code>Throttling") != std::string::npos;
      if (--tries == 0 || !is_busy) throw;
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Credentials assume_role(const AwsProfile& profile, const AwsRole& role, const Credentials& source) {
  const aws_credentials_provider_static_options keys{
      .access_key_id = as_cursor(source.access_key_id),
      .secret_access_key = as_cursor(source.secret_access_key),
      .session_token = as_cursor(source.session_token)};
  const auto signer = created(aws_credentials_provider_new_static(aws_library(), &keys),
                              aws_credentials_provider_release);
  // Without a config, the library would read the files itself.
  const auto config = parsed_config(profile);
  return fetch_from(
      profile, "STS", aws_credentials_provider_new_sts,
      aws_credentials_provider_sts_options{.creds_provider = signer.get(),
                                           .role_arn = as_cursor(role.arn),
                                           .session_name = as_cursor(role.session_name),
                                           .external_id = as_cursor(role.external_id),
                                           .duration_seconds = role.seconds,
                                           .profile_collection_cached = config.get()});
}

Credentials exchange_web_identity(const AwsProfile& profile, const AwsRole& role,
                                  const std::string& token_file) {
  // The library retries the other sources itself.
  return fetch_from(profile, "STS", aws_credentials_provider_new_sts_web_identity,
                    aws_credentials_provider_sts_web_identity_options{
                        .role_arn = as_cursor(role.arn),
                        .role_session_name = as_cursor(role.session_name),
                        .token_file_path = as_cursor(token_file)},
                    web_identity_tries);
}

Credentials fetch_identity(const AwsProfile& profile, IdentityKind kind,
                           const std::string& source) {
  const auto config = parsed_config(profile);
  const std::string name = percent_encoded(source);
  switch (kind) {
    case IdentityKind::sso:
      return fetch_from(
          profile, "SSO", aws_credentials_provider_new_sso,
          aws_credentials_provider_sso_options{.profile_name_override = as_cursor(name),
                                               .config_file_cached = config.get()});
    case IdentityKind::login:
      return fetch_from(
          profile, "SIGNIN", aws_credentials_provider_new_login,
          aws_credentials_provider_login_options{.profile_name_override = as_cursor(name),
                                                 .config_file_cached = config.get()});
    case IdentityKind::container:
      return fetch_from(profile, "", aws_credentials_provider_new_ecs_from_environment,
                        aws_credentials_provider_ecs_environment_options{});
    case IdentityKind::instance:
      break;
  }
  return fetch_from(profile, "", aws_credentials_provider_new_imds,
                    aws_credentials_provider_imds_options{});
}

}  // namespace headrace::storage::s3

// The library calls this in place of getenv; see cmake/Aws.cmake.
extern "C" const char* headrace_aws_getenv(const char* name) {
  return headrace::storage::s3::Endpoints::variable(name);
}

// It calls this in place of X509_STORE_set_default_paths, which would parse the system's
// certificates for 20 ms before a process's first signature. Each TLS context loads them again by
// name anyway.
extern "C" int headrace_aws_default_paths(void* /*store*/) { return 1; }

extern "C" const char* headrace_s2n_connection_get_last_message_name(void* connection);
extern "C" std::uint64_t headrace_s2n_connection_get_delay(void* connection);

// It calls this in place of s2n_connection_get_delay. After an error, s2n waits for up to 30 s, so
// that the time reveals nothing about the data. A handshake that fails has carried no data.
extern "C" std::uint64_t headrace_aws_closing_delay(void* connection) {
  const char* const stage = headrace_s2n_connection_get_last_message_name(connection);
  const bool is_handshake = stage != nullptr && std::string_view(stage) != "APPLICATION_DATA";
  return is_handshake ? 0 : headrace_s2n_connection_get_delay(connection);
}
