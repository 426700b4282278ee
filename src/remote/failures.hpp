// What a failed request means, and how to say so without giving a secret away.
#pragma once

#include <optional>
#include <string_view>

#include "backoff.hpp"
#include "headrace/error.hpp"
#include "target.hpp"

namespace headrace {

/// From S3's XML or the hub's headers.
Complaint complaint_of(const Reply& reply);
/// Whether S3 asks for another try with this code.
bool is_passing(std::string_view code);
/// For a failure that may pass, the name under which its retry is counted.
std::optional<std::string> passing_cause(const Reply& reply, const Complaint& complaint);
/// For a reply of 429 whose RateLimit header shows a quota used up: the seconds until its reset.
std::optional<unsigned> rate_limit_reset(const Reply& reply);

/// Names the location, the status, the cause and the fix. `tries` is null unless they ran out.
Error failure_of(const Target& target, std::string_view action, const Request& sent,
                 const Reply& reply, const Backoff* tries);
/// For a server that does not keep to HTTP's rules or S3's.
Error protocol_failure(std::string_view name, std::string_view action, std::string_view cause);
Error cancellation();

}  // namespace headrace
