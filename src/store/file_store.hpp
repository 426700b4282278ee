#pragma once

#include <filesystem>
#include <memory>

#include "read_queue.hpp"
#include "store.hpp"

namespace headrace {

/// A local file. It holds one descriptor, and a second once it has read past the page cache.
std::unique_ptr<Store> open_file_store(const std::filesystem::path& path,
                                       std::shared_ptr<SharedReadQueue> queue);

}  // namespace headrace
