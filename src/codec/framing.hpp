// How a file's tensors are divided into frames. That follows from the file's header alone.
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

  explicit Framing(std::uint64_t data_start) : data_{data_start, 0} {}

  /// Appends the file's next tensor. Memory grows with the tensors, and not with the frames.
  void add(const TensorInfo& tensor);

  /// Where the tensors lie in the unpacked file.
  Extent data() const { return data_; }
  std::size_t count() const;
  std::uint64_t index_size() const;

  FrameLayout layout(std::size_t frame) const;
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
  };

  const TensorGroup& group_of(std::size_t frame) const;

  Extent data_;
  std::vector<TensorGroup> groups_;
  bool last_is_shared_ = false;
};

}  // namespace headrace::codec
