#include "buffers.hpp"

#include <nanobind/ndarray.h>

#include <utility>

#include "headrace/error.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

constexpr const char* not_pairs = "the ranges must be pairs of a buffer and an offset";

void expect(bool holds, const char* message) {
  if (!holds) throw Error(ErrorKind::argument, message);
}

nb::tuple host_memory(nb::handle buffer, bool writable) {
  auto view = std::make_unique<Py_buffer>();
  const int flags = PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(buffer.ptr(), view.get(), flags) != 0) throw nb::python_error();
  const Py_buffer* held = view.get();
  const nb::capsule owner(view.release(), [](void* released) noexcept {
    PyBuffer_Release(std::unique_ptr<Py_buffer>(static_cast<Py_buffer*>(released)).get());
  });
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(held->buf), held->len, -1, 0, owner);
}

template <class... Access>
nb::object dlpack_memory(nb::handle buffer) {
  using Array = nb::ndarray<nb::c_contig, Access...>;
  auto array = std::make_unique<Array>();
  if (!nb::try_cast(buffer, *array, false)) return nb::none();
  const int type = array->device_type();
  const bool on_gpu = type == nb::device::cuda::value || type == nb::device::cuda_managed::value;
  if (!on_gpu && type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    return nb::none();
  }
  const Array* held = array.get();
  const nb::capsule owner(array.release(),
                          [](void* released) noexcept { delete static_cast<Array*>(released); });
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(held->data()), held->nbytes(),
                        on_gpu ? held->device_id() : -1, 0, owner);
}

}  // namespace

Region region_from(const nb::tuple& memory) {
  return {from_address<std::byte>(nb::cast<std::uintptr_t>(memory[0])),
          nb::cast<std::uint64_t>(memory[1]), DeviceId::from_ordinal(nb::cast<int>(memory[2]))};
}

Ranges::Ranges(const nb::list& pairs, nb::handle memory_of, bool writable) {
  ranges_.reserve(pairs.size());
  for (const nb::handle each : pairs) {
    expect(PySequence_Check(each.ptr()) != 0, not_pairs);
    const nb::tuple pair(each);
    expect(pair.size() == 2, not_pairs);
    if (const auto memory = exchanged_memory(pair[0])) {
      add(*memory, pair[0], pair[1]);
      continue;
    }
    const auto memory = nb::cast<nb::tuple>(memory_of(pair[0], writable));
    add({region_from(memory), nb::cast<std::uintptr_t>(memory[3])}, memory[4], pair[1]);
  }
}

void Ranges::add(const StreamedRegion& memory, nb::handle owner, nb::handle offset) {
  FileRange range{memory.region};
  expect(nb::try_cast(offset, range.offset), "an offset must be an integer, and not negative");
  if (!range.buffer.device.is_host() || memory.stream != 0) {
    streams_differ_ |=
        std::exchange(stream_, memory.stream).value_or(memory.stream) != memory.stream;
  }
  owners_.append(owner);
  ranges_.push_back(std::move(range));
}

std::uintptr_t Ranges::current_stream() const {
  expect(!streams_differ_, "the buffers have different current streams; name one with stream=");
  return stream_.value_or(0);
}

void bind_buffers(nb::module_& module) {
  module.def("trust_exchange_of", trust_exchange_of);
  module.def("host_memory", host_memory);
  module.def("dlpack_memory", [](nb::handle buffer, bool writable) {
    return writable ? dlpack_memory<>(buffer) : dlpack_memory<nb::ro>(buffer);
  });
  module.def("device_of", [](std::uintptr_t address) {
    return DeviceId::of(from_address<void>(address)).ordinal();
  });
}

}  // namespace headrace::python
