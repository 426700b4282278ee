#pragma once

#include <memory>

#include "storage/backend.hpp"
#include "storage/http/retrying_client.hpp"

namespace headrace::storage::s3 {

/// The store for Opening::write_once in S3. With IfExists::fail the upload is conditional: `sync`
/// fails with ErrorCause::already_exists, and changes nothing, if the object exists by then.
///
/// Writes are gathered into parts, and a part is uploaded once it is full. The write that fills a
/// part ends only after that upload, which bounds memory as long as writes come roughly in order.
std::unique_ptr<Store> open_upload_store(http::RetryingClient client,
                                         Transaction::IfExists if_exists);

}  // namespace headrace::storage::s3
