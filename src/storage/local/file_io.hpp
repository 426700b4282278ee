// Handling short counts and errors of pread, pwrite and their asynchronous forms.
#pragma once

#include <cstdint>
#include <span>

#include "storage/store.hpp"
#include "util/handles.hpp"

namespace headrace::storage::local {

/// The error for a read or write that failed with the errno `code`. 0 means the end of the file.
Error io_failure(const StoreTraits& file, Direction direction, std::uint64_t offset, int code);

/// Advances `access` by a call's result, which is a count or -errno, and returns whether any of it
/// is left. Throws for an error. The rest stays aligned, unless that would mean no progress and
/// `allows_unaligned` is set.
bool advance_access(Access& access, std::int64_t result, const StoreTraits& file,
                    bool allows_unaligned);

/// Reads all of `out`. Returns 0, or the errno of the failure.
int pread_all(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out);
/// Writes all of `bytes`. Returns 0, or the errno of the failure.
int pwrite_all(const Descriptor& file, std::uint64_t offset, std::span<const std::byte> bytes);

/// Transfers all of an access through the page cache, on this thread.
void perform_whole(int descriptor, Access access, const StoreTraits& file);

}  // namespace headrace::storage::local
