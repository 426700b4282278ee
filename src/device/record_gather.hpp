// Turns a dataset's records, which wait in a ring buffer, into a batch: a gather, a cast and a
// normalization in one pass. The host and the GPU run the same code, so that they agree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/permutation.hpp"
#include "device/transform.hpp"

namespace headrace::device {

struct Normalization {
  float mean;  // no initializers, so that it can lie in a kernel's shared memory
  float deviation;
};

/// One field of one batch, in the form that kernels take.
///
/// The record at position p has its place in the ring at p % capacity. Records that overlap in the
/// file are read in *runs*. A run is stored as in its file, aligned to the end of its positions'
/// places. So no record lies in the place of an earlier position, which may be reused sooner.
struct RecordGather {
  static constexpr unsigned max_channels = 256;

  const std::byte* ring = nullptr;
  std::uint64_t capacity = 0;
  WindowShuffle shuffle;
  std::uint64_t first = 0;  ///< The position of the batch's first record.
  std::uint64_t count = 0;
  std::byte* target = nullptr;

  Element element;
  std::uint32_t elements = 0;  ///< In a record.
  std::uint32_t step = 0;      ///< Elements from one record of a run to the next.
  std::uint32_t channels = 0;  ///< 0 normalizes nothing.
  std::uint32_t channel_step = 1;

  HEADRACE_PORTABLE bool is_copy() const { return element.from == element.to && channels == 0; }

  /// The address of the record at `position`. `lasts` holds the last position of each run, in
  /// order, and one of them must be `position` or later. It is empty if records do not overlap.
  HEADRACE_PORTABLE const std::byte* find(std::uint64_t position, const std::uint64_t* lasts,
                                          std::size_t runs) const {
    std::size_t low = 0;
    for (std::size_t high = runs; low < high;) {
      const std::size_t middle = (low + high) / 2;
      lasts[middle] < position ? low = middle + 1 : high = middle;
    }
    const std::uint64_t last = runs == 0 ? position : lasts[low];
    return ring + (last % capacity * elements - (last - position) * step) * element.from_width;
  }

  HEADRACE_PORTABLE std::byte* target_of(std::uint64_t record) const {
    return target + record * elements * element.to_width;
  }
};

struct Gather {
  RecordGather records;
  std::span<const Normalization> normalizations;  ///< One for each channel.
  std::span<const std::uint64_t> lasts;
};

/// If the dtype is an integer or boolean, calls `visit` with a value of its C++ type and returns
/// true.
template <class Visit>
HEADRACE_PORTABLE bool visit_integer(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::boolean:
    case DType::u8:
      return visit(std::uint8_t{}), true;
    case DType::i8:
      return visit(std::int8_t{}), true;
    case DType::u16:
      return visit(std::uint16_t{}), true;
    case DType::i16:
      return visit(std::int16_t{}), true;
    case DType::u32:
      return visit(std::uint32_t{}), true;
    case DType::i32:
      return visit(std::int32_t{}), true;
    case DType::u64:
      return visit(std::uint64_t{}), true;
    case DType::i64:
      return visit(std::int64_t{}), true;
    default:
      return false;
  }
}

HEADRACE_PORTABLE bool is_integer(DType dtype) {
  return visit_integer(dtype, [](auto /*value*/) {});
}

/// Up to `MaxElements` elements of one record, `step` apart, that are aligned in the source and the
/// target. Each dtype is looked up once for the whole tile.
template <unsigned MaxElements>
struct Tile {
  const std::byte* source = nullptr;  ///< The record's start, as is `target`.
  std::byte* target = nullptr;
  std::size_t first = 0;
  std::size_t step = 1;

  HEADRACE_PORTABLE void convert(const RecordGather& how,
                                 const Normalization* normalizations) const {
    const DType to = how.element.to;
    const bool is_exact = how.channels == 0 && (is_integer(to) || to == DType::f64);
    is_exact&& is_integer(how.element.from) ? widen(how) : through_float(how, normalizations);
  }

  /// Calls `body` with each element's index in the tile and in the record.
  template <class Body>
  HEADRACE_PORTABLE void each(const RecordGather& how, Body body) const {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (unsigned k = 0; k < MaxElements; ++k) {
      if (first + k * step < how.elements) body(k, first + k * step);
    }
#else
    const std::size_t left = (how.elements - first + step - 1) / step;
    for (std::size_t k = 0; k < (left < MaxElements ? left : MaxElements); ++k)
      body(k, first + k * step);
#endif
  }

  template <class T>
  HEADRACE_PORTABLE T in(std::size_t i) const {
    return reinterpret_cast<const T*>(source)[i];
  }
  template <class T>
  HEADRACE_PORTABLE void out(std::size_t i, T value) const {
    reinterpret_cast<T*>(target)[i] = value;
  }

  // NOLINTBEGIN(*-avoid-c-arrays, *-signed-char-misuse): std::array does not work in device code
  HEADRACE_PORTABLE void widen(const RecordGather& how) const {
    std::int64_t values[MaxElements]{};
    visit_integer(how.element.from, [&](auto type) {
      each(how,
           [&](auto k, auto i) { values[k] = static_cast<std::int64_t>(in<decltype(type)>(i)); });
    });
    const auto put = [&](auto type) {
      each(how, [&](auto k, auto i) { out(i, static_cast<decltype(type)>(values[k])); });
    };
    if (visit_integer(how.element.to, put)) return;
    if (how.element.from != DType::u64) return put(0.0);
    each(how, [&](auto k, auto i) {
      out(i, static_cast<double>(static_cast<std::uint64_t>(values[k])));
    });
  }

  HEADRACE_PORTABLE void through_float(const RecordGather& how,
                                       const Normalization* normalizations) const {
    float values[MaxElements]{};
    visit_integer(how.element.from, [&](auto type) {
      each(how, [&](auto k, auto i) { values[k] = static_cast<float>(in<decltype(type)>(i)); });
    });
    visit_cast_source(how.element.from, how.channels > 0 ? DType::f32 : how.element.to,
                      [&](auto format) {
                        // NOLINTNEXTLINE(readability-redundant-typename): an older nvcc needs it
                        using Bits = typename decltype(format)::Bits;
                        each(how, [&](auto k, auto i) { values[k] = format.decode(in<Bits>(i)); });
                      });
    if (how.channels > 0) {
      each(how, [&](auto k, auto i) {
        const Normalization normal =
            normalizations[static_cast<std::uint32_t>(i) / how.channel_step % how.channels];
        values[k] = (values[k] - normal.mean) / normal.deviation;
      });
    }
    visit_cast_target(how.element.to, [&](auto format) {
      each(how, [&](auto k, auto i) { out(i, format.encode(values[k])); });
    });
  }
  // NOLINTEND(*-avoid-c-arrays, *-signed-char-misuse)
};

}  // namespace headrace::device
