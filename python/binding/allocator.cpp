#include "allocator.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "headrace/error.hpp"
#include "util/arithmetic.hpp"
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
auto naming_tensor_on_error(const TensorInfo& tensor, Call call) {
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
  void* start = region.data;
  std::size_t size = region.size;
  if (std::align(huge_page, huge_page, start, size) != nullptr) {
    madvise(start, size - size % huge_page, MADV_HUGEPAGE);
  }
}

// Tells the framework the sizes of the next tensors, and returns how many those are. They may share
// one block that goes back to the driver only as a whole, so their total is bounded.
std::size_t announce(const nb::object& framework, std::span<const TensorInfo> tensors) {
  constexpr std::uint64_t min_run_bytes = 64 * MiB;
  constexpr std::uint64_t max_run_bytes = 1024 * MiB;
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  while (count < tensors.size() && bytes < max_run_bytes) bytes += tensors[count++].bytes();
  if (bytes >= min_run_bytes) {
    nb::list sizes;
    for (const TensorInfo& tensor : tensors.first(count)) sizes.append(tensor.bytes());
    framework.attr("expect")(sizes);
  }
  return count;
}

class FrameworkAllocator final : public Allocator {
 public:
  FrameworkAllocator(nb::object framework, DeviceId device)
      : framework_(std::move(framework)), device_(device) {}

  void admit(std::span<const TensorInfo> tensors) override {
    const nb::gil_scoped_acquire held;
    for (const TensorInfo& tensor : tensors) native_dtype(tensor);
  }

  std::vector<Region> allocate(std::span<const TensorInfo> tensors) override {
    const nb::gil_scoped_acquire held;
    std::vector<Region> regions;
    if (!nb::cast<bool>(framework_.attr("allocates"))) return regions;
    const nb::object make = framework_.attr("allocate");
    regions.reserve(tensors.size());
    std::size_t announced = device_.is_host() ? tensors.size() : 0;
    for (const TensorInfo& tensor : tensors) {
      if (regions.size() == announced)
        announced += announce(framework_, tensors.subspan(announced));
      const nb::object dtype = native_dtype(tensor);
      const nb::object made =
          naming_tensor_on_error(tensor, [&] { return make(dtype, shape_tuple(tensor.shape)); });
      nb::object array = made[0];
      regions.push_back({from_address<std::byte>(nb::cast<std::uintptr_t>(made[1])), tensor.bytes(),
                         device_,
                         std::shared_ptr<PyObject>(array.release().ptr(), DropReference())});
      if (device_.is_host()) ask_for_huge_pages(regions.back());
    }
    return regions;
  }

  std::uint64_t reusable_bytes() override {
    const nb::gil_scoped_acquire held;
    return nb::cast<std::uint64_t>(framework_.attr("reusable_bytes")());
  }

 private:
  nb::object native_dtype(const TensorInfo& tensor) {
    if (const auto known = dtypes_.find(tensor.dtype); known != dtypes_.end()) return known->second;
    nb::object dtype = naming_tensor_on_error(
        tensor, [&] { return framework_.attr("native_dtype")(dtype_name(tensor.dtype)); });
    dtypes_.emplace(tensor.dtype, dtype);
    return dtype;
  }

  nb::object framework_;
  DeviceId device_;
  std::map<DType, nb::object> dtypes_;  // guarded by the GIL
};

}  // namespace

std::shared_ptr<Allocator> framework_allocator(nb::object framework, DeviceId device) {
  return {new FrameworkAllocator(std::move(framework), device), [](Allocator* allocator) {
            const nb::gil_scoped_acquire held;
            delete allocator;
          }};
}

nb::object to_python(const Tensor& tensor) {
  const std::shared_ptr<void>& owner = tensor.memory.owner;
  if (std::get_deleter<DropReference>(owner) == nullptr) return dlpack_array(tensor);
  return nb::borrow(static_cast<PyObject*>(owner.get()));
}

}  // namespace headrace::python
