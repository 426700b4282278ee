// AWS's signature version 4. libcurl's own signer sorts headers such as those for encryption
// wrongly.
#pragma once

#include <string>
#include <vector>

#include "headrace/options.hpp"
#include "storage/http/message.hpp"

namespace headrace::storage::s3 {

/// Returns the headers to add to a request for S3: `extra`, and those that sign the request as of
/// now. The signature does not cover the body.
std::vector<std::string> signed_headers(const http::Request& request,
                                        std::vector<std::string> extra,
                                        const Credentials& credentials, const std::string& region);

}  // namespace headrace::storage::s3
