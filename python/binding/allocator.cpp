#include "allocator.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "headrace/error.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

// The deleter of a region whose owner is a Python object.
struct DropReference {
  void operator()(PyObject* object) const {
    const nb::gil_scoped_acquire held;
    Py_DECREF(object);
  }
};

// Gives a framework's failure the tensor's name. KeyboardInterrupt and its like pass through.
template <class Call>
auto on_behalf_of(const TensorInfo& tensor, Call call) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_MemoryError)) throw std::bad_alloc();
    if (!error.matches(PyExc_Exception)) throw;
    throw Error(ErrorKind::argument, "tensor '" + tensor.name + "' (" +
                                         std::string(to_string(tensor.dtype)) +
                                         ") cannot be made: " + nb::str(error.value()).c_str());
  }
}

// Faulting small pages in costs more than the copy that fills them.
void ask_for_huge_pages(const Region& region) {
  constexpr std::uint64_t huge_page = std::uint64_t{2} << 20U;
  void* start = region.data;
  std::size_t size = region.size;
  if (std::align(huge_page, huge_page, start, size) != nullptr) {
    madvise(start, size - size % huge_page, MADV_HUGEPAGE);
  }
}

// Tells the framework of the next tensors, and gives their number. They may come to share memory
// that goes back to the driver only as a whole, so a run is bounded.
std::size_t announce(const nb::object& framework, std::span<const TensorInfo> tensors) {
  constexpr std::uint64_t least_run = std::uint64_t{64} << 20U;
  constexpr std::uint64_t full_run = std::uint64_t{1} << 30U;
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  while (count < tensors.size() && bytes < full_run) bytes += tensors[count++].bytes();
  if (bytes >= least_run) {
    nb::list sizes;
    for (const TensorInfo& tensor : tensors.first(count)) sizes.append(tensor.bytes());
    framework.attr("expect")(sizes);
  }
  return count;
}

}  // namespace

FrameworkAllocator::FrameworkAllocator(nb::object framework, DeviceId device)
    : framework_(std::move(framework)), device_(device) {}

nb::object FrameworkAllocator::native_dtype(const TensorInfo& tensor) {
  if (const auto known = dtypes_.find(tensor.dtype); known != dtypes_.end()) return known->second;
  nb::object dtype = on_behalf_of(
      tensor, [&] { return framework_.attr("native_dtype")(dtype_name(tensor.dtype)); });
  dtypes_.emplace(tensor.dtype, dtype);
  return dtype;
}

void FrameworkAllocator::admit(std::span<const TensorInfo> tensors) {
  const nb::gil_scoped_acquire held;
  for (const TensorInfo& tensor : tensors) native_dtype(tensor);
}

std::vector<Region> FrameworkAllocator::allocate(std::span<const TensorInfo> tensors) {
  const nb::gil_scoped_acquire held;
  std::vector<Region> regions;
  if (!nb::cast<bool>(framework_.attr("allocates"))) return regions;
  const nb::object make = framework_.attr("allocate");
  regions.reserve(tensors.size());
  std::size_t announced = device_.is_host() ? tensors.size() : 0;
  for (const TensorInfo& tensor : tensors) {
    if (regions.size() == announced) announced += announce(framework_, tensors.subspan(announced));
    const nb::object dtype = native_dtype(tensor);
    const nb::object made =
        on_behalf_of(tensor, [&] { return make(dtype, shape_tuple(tensor.shape)); });
    nb::object array = made[0];
    regions.push_back({from_address<std::byte>(nb::cast<std::uintptr_t>(made[1])), tensor.bytes(),
                       device_, std::shared_ptr<PyObject>(array.release().ptr(), DropReference())});
    if (device_.is_host()) ask_for_huge_pages(regions.back());
  }
  return regions;
}

std::uint64_t FrameworkAllocator::reusable_bytes() {
  const nb::gil_scoped_acquire held;
  return nb::cast<std::uint64_t>(framework_.attr("reusable_bytes")());
}

nb::object to_python(const Tensor& tensor) {
  const std::shared_ptr<void>& owner = tensor.memory.owner;
  if (std::get_deleter<DropReference>(owner) == nullptr) return dlpack_array(tensor);
  return nb::borrow(static_cast<PyObject*>(owner.get()));
}

}  // namespace headrace::python
