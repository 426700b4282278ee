#pragma once

#include <filesystem>
#include <mutex>
#include <optional>

#include "abi.hpp"
#include "config.hpp"
#include "witness.hpp"

namespace headrace::cufile {

/// NVIDIA's libcufile, loaded. Its state belongs to the process, so there is one for each file, and
/// it is never closed: doing that as the process ends is known to crash. Thread-safe.
class Library {
 public:
  /// The one at `path`, or if that is empty the best that can be found. Throws a Refusal.
  static Library& find(const std::filesystem::path& path);

  const Calls& calls() const { return calls_; }
  /// Opens the driver, the first time. Throws a Refusal.
  void open_driver(const Config& config);

  struct Moved {
    ssize_t result = 0;  ///< A count, or -errno, or a negated Code.
    Route route = Route::unconfirmed;
  };
  /// One synchronous call, with the evidence for its route. It needs a current CUDA context.
  Moved move(Direction direction, void* handle, void* base, std::size_t size, off_t offset,
             off_t skip);

 private:
  explicit Library(void* loaded);
  static Library* load(const std::filesystem::path& path, std::string& failures);

  const Calls calls_;
  Witness witness_{calls_};
  std::once_flag opened_;
  Status open_status_{};
};

/// Whether a negative Moved::result is cuFile's own error and not the file system's.
constexpr bool is_code(ssize_t result) { return result <= -driver_not_initialized; }

}  // namespace headrace::cufile
