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
  std::uintptr_t stream = 0;  ///< The framework's current stream, for a GPU.
};

/// Declares that objects of exactly this type are mutable, so that `exchanged_memory` may use the
/// API on them if the type has it. Only the first call counts.
void trust_exchange_of(nanobind::handle type);

/// The memory of a plain, contiguous object of the trusted type. Unset for any other object, and
/// whenever in doubt.
std::optional<StreamedRegion> exchanged_memory(nanobind::handle buffer);

}  // namespace headrace::python
