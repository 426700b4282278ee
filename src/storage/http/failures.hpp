// Classifying failed HTTP requests, and describing them without revealing a secret.
#pragma once

#include <optional>
#include <string_view>

#include "headrace/error.hpp"
#include "storage/http/backoff.hpp"
#include "storage/http/target.hpp"

namespace headrace::storage::http {

/// Reads the error from S3's XML or from the hub's headers. Its members may be empty.
ServerError server_error_of(const Reply& reply);
/// Whether S3 asks for a retry with this error code.
bool is_transient_code(std::string_view code);
/// If the failure is transient, the name under which its retry is counted.
std::optional<std::string> transient_cause(const Reply& reply, const ServerError& error);
/// For status 429 with a RateLimit header that shows a quota used up: the seconds until its reset.
std::optional<unsigned> rate_limit_reset(const Reply& reply);

/// The error for a failed request, with the location, the status, the cause and the fix. `tries` is
/// null unless the retries ran out.
Error request_failure(const Target& target, std::string_view action, const Request& sent,
                      const Reply& reply, const Backoff* tries);
/// The error for a server that breaks the rules of HTTP, S3 or the hub.
Error protocol_failure(std::string_view name, std::string_view action, std::string_view cause);

}  // namespace headrace::storage::http
