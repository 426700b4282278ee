// What `headrace cp` does. It uses the shared engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "headrace/report.hpp"
#include "storage/location.hpp"

namespace headrace::tools::copy {

/// Called about 20 times a second with the bytes of the current file. It may throw to cancel.
using CopyProgress = std::function<void(std::uint64_t done, std::uint64_t total)>;

struct CopyResult {
  Report report;
  std::size_t files = 0;
};

/// Copies a file, or everything in a folder. An interrupted copy leaves a model all old, all new,
/// or refused by loaders.
CopyResult copy_files(const storage::Location& source, const storage::Location& destination,
                      const CopyProgress& progress);

}  // namespace headrace::tools::copy
