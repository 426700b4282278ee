// New tensors that a Python framework allocates and Headrace fills.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "headrace/load.hpp"

namespace headrace::python {

namespace nb = nanobind;

/// An Allocator that asks a framework adapter (see headrace/_frameworks/base.py) for each tensor.
/// This call needs the GIL. The allocator takes it itself, in its destructor too.
std::shared_ptr<Allocator> framework_allocator(nb::object framework, DeviceId device);

/// The framework's tensor that such an allocator made for this one; or, where Headrace allocated
/// it, an object that offers it by DLPack. Needs the GIL.
nb::object to_python(const Tensor& tensor);

}  // namespace headrace::python
