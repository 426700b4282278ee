#include "codec/compressor.hpp"

#include <lz4.h>
#define ZSTD_STATIC_LINKING_ONLY  // for the name of one parameter
#include <zstd.h>

#include <array>
#include <new>
#include <utility>

#include "codec/ans_compressor.hpp"
#include "codec/gdeflate.hpp"
#include "util/error.hpp"

namespace headrace::codec {
namespace {

// In the order of the enumeration, which files record.
constexpr std::array<std::string_view, codec_count> codec_names{"zstd", "lz4", "gdeflate", "ans"};

class Zstandard final : public Compressor {
 public:
  Zstandard() {
    if (!encoder_ || !decoder_) throw std::bad_alloc();
    // Matches among exponents are chance, and cost more than they save. These settings leave nearly
    // all the work to the Huffman code, and still find runs.
    ZSTD_CCtx_setParameter(encoder_.get(), ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(encoder_.get(), ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(encoder_.get(), ZSTD_c_hashLog, 6);
    // Looking for matches only at intervals saves a third of the time. That would switch the
    // Huffman code off, unless the library accepts this experimental parameter.
    constexpr int always = 1;
    if (ZSTD_isError(
            ZSTD_CCtx_setParameter(encoder_.get(), ZSTD_c_literalCompressionMode, always)) == 0)
      stride_in_floats_ = 32;
  }

  std::size_t compress(std::span<const std::byte> block, Content content,
                       std::span<std::byte> out) override {
    // A block that did not fit leaves its frame open, in which parameters may be refused.
    ZSTD_CCtx_reset(encoder_.get(), ZSTD_reset_session_only);
    ZSTD_CCtx_setParameter(encoder_.get(), ZSTD_c_targetLength,
                           content == Content::floats ? stride_in_floats_ : 0);
    const std::size_t size =
        ZSTD_compress2(encoder_.get(), out.data(), out.size(), block.data(), block.size());
    return ZSTD_isError(size) != 0 ? 0 : size;
  }

  bool decompress(std::span<const std::byte> block, std::span<std::byte> out) override {
    return ZSTD_decompressDCtx(decoder_.get(), out.data(), out.size(), block.data(),
                               block.size()) == out.size();
  }

 private:
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> encoder_{ZSTD_createCCtx(),
                                                                      ZSTD_freeCCtx};
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decoder_{ZSTD_createDCtx(),
                                                                      ZSTD_freeDCtx};
  int stride_in_floats_ = 0;  // 0 is the compression level's default
};

class Lz4 final : public Compressor {
 public:
  std::size_t compress(std::span<const std::byte> block, Content /*content*/,
                       std::span<std::byte> out) override {
    return static_cast<std::size_t>(call(LZ4_compress_default, block, out));
  }

  bool decompress(std::span<const std::byte> block, std::span<std::byte> out) override {
    return std::cmp_equal(call(LZ4_decompress_safe, block, out), out.size());
  }

 private:
  static int call(auto* function, std::span<const std::byte> in, std::span<std::byte> out) {
    return function(reinterpret_cast<const char*>(in.data()), reinterpret_cast<char*>(out.data()),
                    static_cast<int>(in.size()), static_cast<int>(out.size()));
  }
};

}  // namespace

}  // namespace headrace::codec

namespace headrace {

std::string_view to_string(Codec codec) {
  return codec::codec_names.at(static_cast<std::size_t>(codec));
}

Codec parse_codec(std::string_view name) {
  return static_cast<Codec>(parse_name(name, codec::codec_names, "codec", "ans, zstd or lz4"));
}

}  // namespace headrace

namespace headrace::codec {

void check_writable(Codec codec, std::string_view subject) {
  if (codec != Codec::gdeflate) return;
  fail(ErrorKind::argument, "{}: the codec gdeflate cannot be written; use ans, which is smaller",
       subject);
}

std::unique_ptr<Compressor> make_compressor(Codec codec) {
  if (codec == Codec::ans) return make_ans();
  if (codec == Codec::gdeflate) return make_gdeflate();
  if (codec == Codec::lz4) return std::make_unique<Lz4>();
  return std::make_unique<Zstandard>();
}

}  // namespace headrace::codec
