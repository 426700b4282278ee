#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <map>

#include "headrace/load.hpp"

namespace headrace::python {

namespace nb = nanobind;

/// Asks a framework (see headrace/_frameworks/base.py) for each tensor. It takes the GIL itself.
class FrameworkAllocator final : public Allocator {
 public:
  /// Made and destroyed with the GIL held.
  FrameworkAllocator(nb::object framework, DeviceId device);

  std::vector<Region> allocate(std::span<const TensorInfo> tensors) override;
  void admit(std::span<const TensorInfo> tensors) override;
  std::uint64_t reusable_bytes() override;

 private:
  nb::object native_dtype(const TensorInfo& tensor);

  nb::object framework_;
  DeviceId device_;
  std::map<DType, nb::object> dtypes_;  // guarded by the GIL
};

/// The framework's tensor that a FrameworkAllocator made for this one; or, where Headrace
/// allocated it, an object that offers it by DLPack. Needs the GIL.
nb::object to_python(const Tensor& tensor);

}  // namespace headrace::python
