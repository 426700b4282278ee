// How stored elements become a tensor's: a cast, a gather, both or neither.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "device/convert.hpp"

namespace headrace::device {

struct Axis {
  std::uint64_t size = 1;
  std::uint64_t source_stride = 0;  ///< Both strides are in bytes.
  std::int64_t target_stride = 0;
};

struct Position {
  std::uint64_t source = 0;
  std::int64_t target = 0;
};

/// Where the elements of a box lie, in the file and in the target. Elements are numbered in
/// row-major order, which is also their order in the file. Kernels take it by value.
struct Layout {
  static constexpr int max_rank = 6;
  int rank = 0;
  Axis axes[max_rank];  // NOLINT(*-avoid-c-arrays): std::array does not work in device code

  HEADRACE_PORTABLE Position locate(std::uint64_t element) const {
    Position at;
    for (int d = rank - 1; d >= 0; --d) {
      const std::uint64_t index = d == 0 ? element : element % axes[d].size;
      if (d > 0) element /= axes[d].size;
      at.source += index * axes[d].source_stride;
      at.target += static_cast<std::int64_t>(index) * axes[d].target_stride;
    }
    return at;
  }
};

/// An element's size in bytes. Plain copies, the usual kind, have the dtype u8 and skip the lookup.
inline std::uint64_t width_of(DType dtype) { return dtype == DType::u8 ? 1 : bit_width(dtype) / 8; }

/// The conversion of one element, in the form that kernels take.
struct Element {
  DType from = DType::u8;
  DType to = DType::u8;
  std::uint8_t from_width = 1;
  std::uint8_t to_width = 1;
};

/// A word in host memory, zero at first. A conversion that overflows stores there the address of an
/// element of the tensor that it was writing.
using OverflowFlag = std::uintptr_t;

struct Transform {
  DType from = DType::u8;  ///< Neither dtype may be sub-byte.
  DType to = DType::u8;
  std::shared_ptr<const Layout> layout;  ///< Null where both sides are dense.
  OverflowFlag* overflow = nullptr;      ///< Null if overflow is allowed.

  /// Whether the transform only copies bytes.
  bool is_plain() const { return from == to && !layout; }
  std::uint64_t source_width() const { return width_of(from); }
  std::uint64_t target_width() const { return width_of(to); }
  Element element() const {
    return {from, to, static_cast<std::uint8_t>(source_width()),
            static_cast<std::uint8_t>(target_width())};
  }

  Position locate(std::uint64_t element) const {
    if (layout) return layout->locate(element);
    return {element * source_width(), static_cast<std::int64_t>(element * target_width())};
  }
};

}  // namespace headrace::device
