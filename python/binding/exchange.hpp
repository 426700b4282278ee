// DLPack's C exchange API, which describes a tensor with no call into Python. Where PyTorch
// lacks it, headrace/_buffers.py does the work.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "headrace/tensor.hpp"

namespace headrace::python {

struct StreamedRegion {
  Region region;
  std::uintptr_t stream = 0;  ///< The current one, for a GPU.
};

/// Says that objects of exactly this type are mutable, and may be asked if it has the API.
void trust_exchange_of(nanobind::handle type);

/// The memory of a plain, contiguous object of that type. Anything in doubt gives nothing.
std::optional<StreamedRegion> exchanged_memory(nanobind::handle buffer);

}  // namespace headrace::python
