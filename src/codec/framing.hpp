// How the tensors of a file are cut into frames. It follows from their header alone.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "extent.hpp"
#include "frame.hpp"
#include "headrace/tensor.hpp"

namespace headrace {

/// A tensor has frames of its own, from its first byte on, unless it is so small that an entry in
/// the index would outweigh its gain. Neighbours of that kind share a frame.
class Framing {
 public:
  struct Cut {
    Extent plain;  ///< In the original file.
    unsigned planes = 1;
    std::uint64_t entry_offset = 0;  ///< In the index.
  };

  explicit Framing(std::uint64_t data_start) : data_{data_start, 0} {}

  /// Takes the next tensor of the file. It keeps nothing for each frame.
  void add(const TensorInfo& tensor);

  /// Where the tensors lie in the original file.
  Extent data() const { return data_; }
  std::size_t count() const;
  std::uint64_t index_size() const;

  Cut cut(std::size_t frame) const;
  /// The frame that holds this byte of the tensors.
  std::size_t frame_at(std::uint64_t offset) const;
  /// Such as "tensor 'a'", or "one of the tensors 'a', 'b'".
  std::string name_tensors(std::size_t frame) const;

  /// These two are for an index of index_size() bytes.
  static FrameEntry read_entry(std::span<const char> index, const Cut& cut);
  static void write_entry(std::span<char> index, const Cut& cut, const FrameEntry& entry);

 private:
  // One tensor, or the small ones of one frame.
  struct Stretch {
    Extent plain;
    unsigned planes = 1;
    std::size_t first_frame = 0;
    std::uint64_t entry_offset = 0;
    std::vector<std::string> names;
  };

  const Stretch& stretch_of(std::size_t frame) const;

  Extent data_;
  std::vector<Stretch> stretches_;
  bool last_is_shared_ = false;
};

}  // namespace headrace
