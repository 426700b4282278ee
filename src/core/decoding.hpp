// Decoding a chunk of a packed file on the CPU, within the one slot that it was read into.
#pragma once

#include <optional>

#include "chunk.hpp"
#include "device.hpp"

namespace headrace {

/// The size of slot in which frames fit both before and after they are decoded. Reads begin and end
/// on multiples of `alignment`. A single frame needs only room for its read.
std::uint64_t room_to_decode(const FrameRun& run, std::uint64_t alignment);

/// Throws for a damaged frame. Gives the original's bytes; or nothing, if it has put them straight
/// into their targets, as it may where those are in host memory.
std::optional<Landing> decode_chunk(const Chunk& chunk, std::span<std::byte> slot, bool is_host);

}  // namespace headrace
