#pragma once

#include <filesystem>
#include <mutex>
#include <optional>

#include "storage/cufile/abi.hpp"
#include "storage/cufile/config.hpp"
#include "storage/cufile/route_verifier.hpp"

namespace headrace::storage::cufile {

/// A loaded copy of NVIDIA's libcufile. Its state belongs to the process, so each library file has
/// one Library. It is never closed, since closing it at exit is known to crash. Thread-safe.
class Library {
 public:
  /// Loads `path`, or if that is empty the best library that is found. Throws RouteUnavailable.
  static Library& find(const std::filesystem::path& path);

  const Calls& calls() const { return calls_; }
  /// Opens the driver, the first time. Throws a RouteUnavailable.
  void open_driver(const Config& config);

  struct Moved {
    ssize_t result = 0;  ///< A count, or -errno, or a negated Code.
    Route route = Route::unconfirmed;
  };
  /// Calls cuFileRead or cuFileWrite, and verifies the route. It needs a current CUDA context.
  Moved move(Direction direction, void* handle, void* base, std::size_t size, off_t offset,
             off_t skip);

 private:
  explicit Library(void* loaded);
  static Library* load(const std::filesystem::path& path, std::string& failures);

  const Calls calls_;
  RouteVerifier verifier_{calls_};
  std::once_flag opened_;
  Status open_status_{};
};

/// Whether a negative Moved::result is cuFile's own error and not the file system's.
constexpr bool is_code(ssize_t result) { return result <= -driver_not_initialized; }

}  // namespace headrace::storage::cufile
