#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace headrace {

enum class ErrorKind : std::uint8_t {
  not_found,      ///< A file or shard does not exist.
  storage,        ///< A file could not be read or written, or changed while it was read.
  format,         ///< A file is malformed, or of an unsupported format.
  argument,       ///< A bad argument or option.
  mismatch,       ///< The targets of load_into do not fit the source.
  out_of_memory,  ///< The tensors do not fit on the device.
  route,          ///< A required route is not available.
  device,         ///< No such GPU, or CUDA failed.
  checksum,       ///< A file does not match its checksums.
};

/// A finer reason than ErrorKind, for Headrace's own use. Its values are not public.
enum class ErrorCause : std::uint8_t;

/// The exception for every failure. what() is one line that is safe to print on a terminal.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, std::string_view message, int system_error = 0);
  /// For Headrace's own use. With no `system_error`, the error gets the usual one for its cause.
  Error(ErrorKind kind, std::string_view message, ErrorCause cause, int system_error = 0);

  ErrorKind kind() const { return kind_; }
  /// The errno behind the failure, or 0.
  int system_error() const { return system_error_; }
  ErrorCause cause() const { return cause_; }

 private:
  ErrorKind kind_;
  ErrorCause cause_;
  int system_error_;
};

/// `text` with control codes, direction overrides and invalid UTF-8 spelled out as escapes.
/// Pass names from a file through it before you print them.
std::string printable(std::string_view text);

}  // namespace headrace
