// Decoding a chunk of a packed file on the CPU, within the one slot that it was read into.
#pragma once

#include <optional>

#include "device/device.hpp"
#include "engine/chunk.hpp"

namespace headrace::engine {

/// The size of a slot that holds the frames both before and after decoding, if reads begin and end
/// on multiples of `alignment`. A single frame needs only room for its read.
std::uint64_t room_to_decode(const codec::FrameRun& run, std::uint64_t alignment);

/// Decodes the chunk's frames, and returns a view of the unpacked bytes in the slot. With `is_host`
/// it may decode straight into the targets, and then returns nothing. Throws for a damaged frame.
std::optional<device::BufferView> decode_chunk(const Chunk& chunk, std::span<std::byte> slot,
                                               bool is_host);

}  // namespace headrace::engine
