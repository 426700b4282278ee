// A frame of the codec `ans` with a valid checksum, made from any bytes. The fuzzer's target `ans`
// and the test that replays its inputs on a GPU share it.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "codec/frame.hpp"
#include "util/crc32c.hpp"

namespace headrace::test {

struct CraftedFrame {
  /// The input is 16-bit words: log2 of the planes, the plane's size less one, and each plane's
  /// compressed size. The stored bytes follow. Unset if a file's index would refuse the frame.
  static std::optional<CraftedFrame> parse(std::string_view input) {
    const auto take = [&input](void* out, std::size_t size) {
      input.remove_prefix(input.copy(static_cast<char*>(out), size));
    };
    std::array<std::uint16_t, 2> shape{};
    take(shape.data(), sizeof shape);
    CraftedFrame frame{{1U << shape[0] % 4U}};
    frame.plain_size =
        (shape[1] % (codec::frame_size / frame.entry.planes) + 1) * frame.entry.planes;
    take(frame.entry.sizes.data(), frame.entry.planes * sizeof(std::uint16_t));
    const std::uint64_t size = frame.entry.stored_size(frame.plain_size);
    if (size > codec::max_stored_size(frame.plain_size)) return std::nullopt;
    frame.stored.resize(size);
    take(frame.stored.data(), size);
    frame.entry.crc = crc32c(frame.stored);
    return frame;
  }

  codec::FrameEntry entry;
  std::size_t plain_size = 0;
  std::vector<std::byte> stored;
};

}  // namespace headrace::test
