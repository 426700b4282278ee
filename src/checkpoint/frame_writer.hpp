// Appending encoded frames to a new packed file, from the host's memory or from a GPU's.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/writer.hpp"
#include "codec/framing.hpp"

namespace headrace::checkpoint {

/// A part of a frame has no uncompressed size, so a report counts a file's bytes by route best if
/// they all take one route. A file that bypasses the page cache is therefore written in whole
/// blocks throughout: each append leaves its last, partial block to the next. The first and last
/// blocks are padded; the header overwrites the one padding, and the other is cut off.
///
/// The report counts uncompressed bytes as `bytes`, and the frames' as `storage_bytes`.
class FrameWriter {
 public:
  FrameWriter(const codec::Framing& framing, storage::Store& store, const WriteContext& context);

  /// Any thread may set the entries of its own frames.
  void set_entry(const codec::Framing::FrameLayout& layout, const codec::FrameEntry& entry) {
    codec::Framing::write_entry(index_, layout, entry);
  }

  /// These start writing the next frames, which hold `plain_size` bytes. The fences must be waited
  /// for in order, and destroying one stops its writes. Until then the memory must not change.
  std::unique_ptr<device::Fence> append(std::span<const std::span<std::byte>> on_host,
                                        std::uint64_t plain_size);
  std::unique_ptr<device::Fence> append(engine::Pipeline& gpu, std::span<std::byte> on_gpu,
                                        std::uint64_t plain_size);

  /// Writes what is left once every append has ended, and returns the file's size. `header` is the
  /// original file up to its data.
  std::uint64_t finish(std::string_view header);

 private:
  class Append;

  std::uint64_t block_size() const;
  std::uint64_t advance(std::uint64_t bytes);
  void reserve_beyond(std::uint64_t offset);
  void copy_to_partial_block(engine::Pipeline& gpu, std::span<std::byte> on_gpu);
  void count(const Report& written, std::uint64_t plain_size, std::uint64_t stored_size);

  const codec::Framing& framing_;
  storage::Store& store_;
  const WriteContext& context_;
  engine::Pipeline& host_ = context_.runtime.pipeline(DeviceId());
  std::string index_;
  std::uint64_t end_;
  const std::uint64_t max_size_;
  const std::uint64_t block_size_;
  std::vector<std::byte> partial_block_;  // the bytes before `end_` that no write has taken
  std::uint64_t reserved_ = 0;
  std::uint64_t uncounted_plain_ = 0;
  std::uint64_t uncounted_stored_ = 0;
};

}  // namespace headrace::checkpoint
