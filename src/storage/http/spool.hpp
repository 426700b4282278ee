#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "util/handles.hpp"

namespace headrace::storage::http {

/// Holds the body of one reply in an unlinked temporary file. Once it is written, any thread may
/// read it.
class Spool {
 public:
  /// `object` is the redacted location, for messages.
  explicit Spool(std::string object);

  /// Appends bytes. An offset of 0 starts the body again.
  void write(std::uint64_t offset, std::span<const std::byte> bytes);
  void read(std::uint64_t offset, std::span<std::byte> out) const;

  std::uint64_t size() const { return size_; }
  std::uint32_t crc() const;

 private:
  [[noreturn]] void fail_with(int code) const;

  const std::string object_;
  const std::string folder_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::uint32_t remainder_ = 0;
};

}  // namespace headrace::storage::http
