// What a result of a read or write means.
#pragma once

#include <cstdint>

#include "store.hpp"

namespace headrace {

/// A code of 0 stands for the end of the file.
Error io_failure(const StoreTraits& file, Direction direction, std::uint64_t offset, int code);

/// Takes a count or -errno off an access, and says whether any of it is left. Throws for an error.
/// What is left stays aligned; where that would mean no progress, `any_offset` gives that up.
bool take_result(Access& access, std::int64_t result, const StoreTraits& file, bool any_offset);

}  // namespace headrace
