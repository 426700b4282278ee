// ByteCursor: reading a header whose length is known only once it has been parsed.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "format/sniff.hpp"

namespace headrace::format {

/// Reads a file from its start, in windows of growing size. It throws a format error at the end of
/// the file, and past `max_index_size` bytes. The probe must outlive it.
class ByteCursor {
 public:
  explicit ByteCursor(const FileProbe& file) : file_(file), rest_(file.start) {}
  ByteCursor(const ByteCursor&) = delete;
  ByteCursor& operator=(const ByteCursor&) = delete;

  std::string_view file() const { return file_.name; }
  std::uint64_t position() const { return position_; }
  /// Reads again the bytes from an earlier position to the present one.
  std::string since(std::uint64_t begin) const { return file_.read({begin, position_ - begin}); }

  /// The next bytes. The view is valid until the next call.
  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) refill(size);
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    position_ += size;
    return bytes;
  }

  /// The next little-endian number.
  template <class Number>
  Number number() {
    return integer_at<Number>(take(sizeof(Number)), 0);
  }

 private:
  void refill(std::uint64_t size);

  const FileProbe& file_;
  std::string window_;
  std::string_view rest_;  // the bytes from position_ on that have been read
  std::uint64_t position_ = 0;
};

}  // namespace headrace::format
