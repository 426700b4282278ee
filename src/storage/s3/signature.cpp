#include "storage/s3/signature.hpp"

// clang-format off
#include "storage/s3/aws_library.hpp"
#include <aws/auth/signable.h>
#include <aws/auth/signing.h>
#include <aws/auth/signing_result.h>
#include <aws/http/request_response.h>
// clang-format on

#include "storage/http/web_url.hpp"
#include "util/error.hpp"

namespace headrace::storage::s3 {
namespace {

void check_signing(int result) {
  if (result == AWS_OP_SUCCESS) return;
  fail(ErrorKind::storage, "a request cannot be signed: {}", aws_error_str(aws_last_error()));
}

void add_header_line(aws_http_message* message, std::string_view line) {
  const std::size_t colon = line.find(": ");
  check_signing(aws_http_message_add_header(message, {.name = as_cursor(line.substr(0, colon)),
                                                      .value = as_cursor(line.substr(colon + 2))}));
}

void add_signature(aws_http_message* message, const Credentials& credentials,
                   const std::string& region) {
  const auto keys =
      aws_owner(aws_credentials_new(aws_library(), as_cursor(credentials.access_key_id),
                                    as_cursor(credentials.secret_access_key),
                                    as_cursor(credentials.session_token), UINT64_MAX),
                aws_credentials_release);
  aws_signing_config_aws config{.config_type = AWS_SIGNING_CONFIG_AWS,
                                .algorithm = AWS_SIGNING_ALGORITHM_V4,
                                .signature_type = AWS_ST_HTTP_REQUEST_HEADERS,
                                .region = as_cursor(region),
                                .service = as_cursor("s3"),
                                .signed_body_value = g_aws_signed_body_value_unsigned_payload,
                                .signed_body_header = AWS_SBHT_X_AMZ_CONTENT_SHA256,
                                .credentials = keys.get()};
  aws_date_time_init_now(&config.date);
  const auto signable =
      aws_owner(aws_signable_new_http_request(aws_library(), message), aws_signable_destroy);
  struct Outcome {
    aws_http_message* message;
    int result = AWS_OP_ERR;
  } outcome{message};
  // With the credentials in the config, the library calls back before it returns.
  check_signing(aws_sign_request_aws(
      aws_library(), signable.get(), reinterpret_cast<aws_signing_config_base*>(&config),
      [](aws_signing_result* signature, int /*error*/, void* data) {
        if (signature == nullptr) return;
        auto* into = static_cast<Outcome*>(data);
        into->result =
            aws_apply_signing_result_to_http_request(into->message, aws_library(), signature);
      },
      &outcome));
  check_signing(outcome.result);
}

}  // namespace

std::vector<std::string> signed_headers(const http::Request& request,
                                        std::vector<std::string> extra,
                                        const Credentials& credentials, const std::string& region) {
  const http::WebUrl url(request.url);
  const auto message =
      aws_owner(aws_http_message_new_request(aws_library()), aws_http_message_release);
  check_signing(aws_http_message_set_request_method(message.get(), as_cursor(request.method)));
  check_signing(aws_http_message_set_request_path(
      message.get(), as_cursor((url.path.empty() ? "/" : url.path) + '?' + url.query)));
  // libcurl would leave a default port out of its own Host header, and the signature would differ.
  extra.push_back("Host: " + url.host);
  for (const std::string& line : extra) add_header_line(message.get(), line);
  for (const std::string& line : request.headers) add_header_line(message.get(), line);

  const std::size_t given = aws_http_message_get_header_count(message.get());
  add_signature(message.get(), credentials, region);
  for (std::size_t i = given; i < aws_http_message_get_header_count(message.get()); ++i) {
    aws_http_header header{};
    check_signing(aws_http_message_get_header(message.get(), &header, i));
    extra.push_back(as_string(header.name) + ": " + as_string(header.value));
  }
  return extra;
}

}  // namespace headrace::storage::s3
