// How a file's tensors are divided into frames. That follows from the file's header and codec
// alone.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "codec/frame.hpp"
#include "headrace/tensor.hpp"
#include "util/extent.hpp"

namespace headrace::codec {

/// Each tensor starts a new frame, unless it is so small that an entry in the index would outweigh
/// the gain. Neighbouring small tensors share a frame.
class Framing {
 public:
  struct FrameLayout {
    Extent plain;  ///< In the unpacked file.
    unsigned planes = 1;
    std::uint64_t entry_offset = 0;  ///< In the index.
  };

  Framing(Codec codec, std::uint64_t data_start) : codec_(codec), data_{data_start, 0} {}

  /// A tensor of at least this size shares no frame, so its frames are the same in any file. With
  /// this threshold, the index and the padding make no file grow by more than 0.5%.
  static constexpr std::uint64_t min_bytes_for_own_frames = 8 * KiB;

  /// Appends the file's next tensor. Memory grows with the tensors, and not with the frames.
  void add(const TensorInfo& tensor);

  Codec codec() const { return codec_; }
  /// Where the tensors lie in the unpacked file.
  Extent data() const { return data_; }
  std::size_t count() const;
  std::uint64_t index_size() const;

  FrameLayout layout(std::size_t frame) const;
  /// Calls `visit` with each frame's layout, in order. It is faster than asking for each.
  void for_each_frame(const auto& visit) const {
    for (const TensorGroup& group : groups_) {
      for (std::uint64_t i = 0; i * frame_size < group.plain.size; ++i) visit(group.layout(i));
    }
  }
  /// The frame that holds this byte of the tensors.
  std::size_t frame_at(std::uint64_t offset) const;
  /// The frame's tensors for a message, such as "tensor 'a'" or "one of the tensors 'a', 'b'".
  std::string name_tensors(std::size_t frame) const;

  /// `index` must have index_size() bytes.
  static FrameEntry read_entry(std::span<const char> index, const FrameLayout& position);
  static void write_entry(std::span<char> index, const FrameLayout& position,
                          const FrameEntry& entry);

 private:
  // One tensor, or the small tensors that share one frame.
  struct TensorGroup {
    Extent plain;
    unsigned planes = 1;
    std::size_t first_frame = 0;
    std::uint64_t entry_offset = 0;
    std::vector<std::string> names;

    /// Of the frame that has `before` frames of the group before it.
    FrameLayout layout(std::uint64_t before) const;
  };

  const TensorGroup& group_of(std::size_t frame) const;

  Codec codec_;
  Extent data_;
  std::vector<TensorGroup> groups_;
  bool last_is_shared_ = false;
};

}  // namespace headrace::codec
