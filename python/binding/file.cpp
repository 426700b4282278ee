#include "file.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "headrace/headrace.hpp"
#include "interpreter.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

// The tuples of headrace/_buffers.py start with (address, size, GPU or -1).
Region region_from(nb::handle memory) {
  return {from_address<std::byte>(nb::cast<std::uintptr_t>(memory[0])),
          nb::cast<std::uint64_t>(memory[1]), device_from(nb::cast<int>(memory[2]))};
}

// Once its outcome is known it keeps only that, and lets go of the buffers and the file. The GIL
// guards it. The engine's threads never need the GIL, so it may wait for them with that held.
class HeldTransfer {
 public:
  HeldTransfer(nb::object buffers, FileTransfer transfer)
      : counts_(transfer.counts()),
        running_(std::make_shared<Running>(Running{std::move(buffers), std::move(transfer)})) {}

  const std::vector<std::uint64_t>& counts() const { return counts_; }
  bool done() const { return !running_ || running_->transfer.done(); }

  bool has_succeeded() {
    if (running_ && done()) settle([&] { return running_->transfer.result(); });
    return !running_ && !error_;
  }

  Report result() {
    if (const auto running = running_) {
      settle(
          [&] { return without_gil([&] { return running->transfer.result(check_interrupts); }); });
    }
    if (error_) std::rethrow_exception(error_);
    return report_;
  }

  void cancel() {
    if (const auto running = running_) without_gil([&] { running->transfer.cancel(); });
    has_succeeded();
  }

 private:
  struct Running {
    nb::object buffers;
    FileTransfer transfer;
  };

  template <class Wait>
  void settle(Wait wait) {
    try {
      report_ = wait();
    } catch (const Error&) {
      error_ = std::current_exception();
    }
    running_.reset();
  }

  std::vector<std::uint64_t> counts_;
  std::shared_ptr<Running> running_;
  Report report_;
  std::exception_ptr error_;
};

struct HeldRegistration {
  nb::object buffer;
  std::shared_ptr<void> registration;
};

HeldTransfer start(const File& file, bool writes, const nb::list& memories,
                   const std::vector<std::uint64_t>& offsets, std::uintptr_t stream,
                   std::optional<std::string_view> require) {
  std::vector<FileRange> ranges;
  ranges.reserve(offsets.size());
  for (const nb::handle memory : memories) {
    ranges.push_back({region_from(memory), offsets.at(ranges.size())});
  }
  TransferOptions options{from_address<void>(stream)};
  if (require) options.require = parse_route(*require);
  return {memories, without_gil([&] {
            return writes ? file.writev(ranges, options) : file.readv(ranges, options);
          })};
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

void bind_file(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<OpenMode>(module, "OpenMode")
      .value("read", OpenMode::read)
      .value("create", OpenMode::create)
      .value("update", OpenMode::update);
  nb::class_<Report>(module, "Report").def("to_json", &Report::to_json);
  const nb::class_<HeldRegistration> registration(module, "Registration");
  nb::class_<HeldTransfer>(module, "Transfer")
      .def("counts", &HeldTransfer::counts)
      .def("done", &HeldTransfer::done)
      .def("has_succeeded", &HeldTransfer::has_succeeded)
      .def("cancel", &HeldTransfer::cancel)
      .def("result", &HeldTransfer::result);
  nb::class_<File>(module, "File")
      .def(
          "__init__",
          [](File* self, const nb::bytes& path, OpenMode mode,
             const std::optional<Engine>& engine) {
            const std::string name(path.c_str(), path.size());
            new (self) File(without_gil([&] { return File(name, mode, engine); }));
          },
          "path"_a, "mode"_a, "engine"_a.none())
      .def("size", &File::size)
      .def("sync", [](const File& self) { without_gil([&] { self.sync(); }); })
      .def("start", start, "writes"_a, "memories"_a, "offsets"_a, "stream"_a, "require"_a.none())
      .def("register", [](const File& self, const nb::tuple& memory) {
        const Region region = region_from(memory);
        return HeldRegistration{memory, without_gil([&] { return self.register_buffer(region); })};
      });

  module.def("host_memory", host_memory);
  module.def("dlpack_memory", [](nb::handle buffer, bool writable) {
    return writable ? dlpack_memory<>(buffer) : dlpack_memory<nb::ro>(buffer);
  });
  module.def("device_of", [](std::uintptr_t address) {
    return DeviceId::of(from_address<void>(address)).ordinal();
  });
}

}  // namespace headrace::python
