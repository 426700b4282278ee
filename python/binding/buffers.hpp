// The memory behind Python's buffers. A Memory, as headrace/_buffers.py makes it, is the tuple
// (address, size, GPU or -1, stream, owner).
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "exchange.hpp"
#include "headrace/file.hpp"

namespace headrace::python {

namespace nb = nanobind;

Region region_from(const nb::tuple& memory);

/// The pairs of a readv or writev, and what keeps their memory alive.
class Ranges {
 public:
  Ranges(const nb::list& pairs, nb::handle memory_of, bool writable);

  std::span<const FileRange> all() const { return ranges_; }
  const nb::list& owners() const { return owners_; }
  /// The current stream of the buffers that have one. Throws unless they agree.
  std::uintptr_t current_stream() const;

 private:
  void add(const StreamedRegion& memory, nb::handle owner, nb::handle offset);

  std::vector<FileRange> ranges_;
  nb::list owners_;
  std::optional<std::uintptr_t> stream_;
  bool streams_differ_ = false;
};

void bind_buffers(nb::module_& module);

}  // namespace headrace::python
