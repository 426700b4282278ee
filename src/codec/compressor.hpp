// The codecs, behind one interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "headrace/codec.hpp"

namespace headrace::codec {

inline constexpr unsigned codec_count = 4;

/// What a block holds. Repeats among floats' exponents are mostly chance; in other data they are
/// worth a search.
enum class Content : std::uint8_t { floats, other };

/// One thread's state of one codec, for blocks of at most 64 KiB.
class Compressor {
 public:
  virtual ~Compressor() = default;

  /// Returns the compressed size, or 0 if the result does not fit in `out`.
  virtual std::size_t compress(std::span<const std::byte> block, Content content,
                               std::span<std::byte> out) = 0;
  /// Whether the block is valid, and fills `out` exactly.
  virtual bool decompress(std::span<const std::byte> block, std::span<std::byte> out) = 0;
};

/// Throws unless files can be written with the codec. The message begins with `subject`.
void check_writable(Codec codec, std::string_view subject);
/// The codec must have passed `check_writable` or Frames::require_decoder.
std::unique_ptr<Compressor> make_compressor(Codec codec);

}  // namespace headrace::codec
