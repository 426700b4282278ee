#pragma once

#include <memory>

#include "link.hpp"
#include "store.hpp"

namespace headrace {

/// A draft in S3, as ObjectSpace describes one.
///
/// Writes are gathered into parts, and a part goes up once it is full. The write that fills it ends
/// only then, which bounds the parts in memory as long as writes come roughly in order.
std::unique_ptr<Store> open_upload_store(Link link);

}  // namespace headrace
