#include "headrace/table.hpp"

#include "device/overflow.hpp"
#include "format/npy/npy.hpp"
#include "format/raw_content.hpp"
#include "model/folder.hpp"
#include "model/tensor_read.hpp"
#include "table/ordered_gather.hpp"
#include "util/error.hpp"

namespace headrace {
namespace {

using model::ModelReader;

format::TensorIndex raw_index(const format::FileProbe& file, const RawRows& raw) {
  if (format::npy::npy_format.sniff(file.start) || format::begins_as_tensors(file.start))
    fail(ErrorKind::argument, "{}: has a header with its shape; give no row_shape", file.name);
  if (const auto what = format::container_format(file, raw.header > 0))
    fail(ErrorKind::format, "{}: holds no raw rows, but is {}", file.name, *what);
  TensorInfo info{"", raw.dtype, raw.shape};
  const std::uint64_t row = info.bytes();
  if (row == 0 || file.size < raw.header || (file.size - raw.header) % row != 0) {
    fail(ErrorKind::format,
         "{}: its {} bytes are not a header of {} and whole rows of {} {}; check the dtype, "
         "row_shape and header",
         file.name, file.size, raw.header, to_string(raw.dtype), format_shape(raw.shape));
  }
  info.shape.insert(info.shape.begin(), (file.size - raw.header) / row);
  return {{{info, raw.header}}};
}

// The index of a .npy or raw file. Unset if the source is a model.
std::optional<format::TensorIndex> array_index(const Source& source, const TableOptions& options) {
  const Engine engine = engine::engine_or_shared(options.load.engine);
  storage::Backend& storage = Runtime::of(engine).storage();
  const auto store =
      source.paths().size() != 1
          ? nullptr
          : model::open_unless_folder(storage.resolve(storage::Location::parse(source.paths()[0])),
                                      storage);
  if (!store && options.raw) fail(ErrorKind::argument, "a table of raw rows must be one file");
  if (!store) return std::nullopt;
  const std::string start = model::read_start(*store);
  const format::FileProbe file = model::probe_of(*store, start);
  if (options.raw) return raw_index(file, *options.raw);
  if (format::npy::npy_format.sniff(start)) return format::npy::npy_format.parse(file, false);
  return std::nullopt;
}

std::unique_ptr<ModelReader> open_model(const Source& source, const LoadOptions& options,
                                        bool has_name) try {
  return std::make_unique<ModelReader>(source, options);
} catch (const Error& error) {
  if (has_name || error.kind() != ErrorKind::format) throw;
  throw with_message(error,
                     fmt::format("{}; for a raw file, give row_shape and dtype", error.what()));
}

std::size_t tensor_named(const ModelReader& model, const std::optional<std::string>& name) {
  if (name) return model.index_of(*name);
  if (model.tensors().size() == 1) return 0;
  fail(ErrorKind::argument,
       "{}: has {} tensors, so give the name of one; 'headrace inspect' lists them", model.name(),
       model.tensors().size());
}

// A write would leave any checksum stale, that of a zip file's member too.
void check_writable(const ModelReader& model, std::size_t tensor, bool is_array) {
  const auto places = model.places(tensor);
  const model::Shard& shard = places[0].shard();
  if (shard.store->remote() != nullptr)
    fail(ErrorKind::argument, "{}: only a local file can be written in place", model.name());
  if (places.size() > 1 || shard.is_checked() || shard.is_stale ||
      (!is_array && !shard.data_start)) {
    fail(ErrorKind::argument,
         "{}: cannot be written in place; that needs a .npy file, a raw file, or safetensors "
         "without checksums",
         model.name());
  }
  const model::Shard::Entry& entry = shard.entries[places[0].entry];
  if (entry.extent.offset % std::max(1U, bit_width(entry.info.dtype) / 8) != 0)
    fail(ErrorKind::argument, "{}: cannot be written, as its elements are not aligned",
         model.name());
}

}  // namespace

struct Table::State {
  State(const ModelReader& opened, std::size_t tensor, const LoadOptions& options,
        std::unique_ptr<ModelReader> own_model = nullptr,
        std::unique_ptr<storage::Store> own_store = nullptr, bool writable = false)
      : owned_model(std::move(own_model)),
        model(opened),
        store(std::move(own_store)),
        is_writable(writable),
        device(options.device),
        allocator(options.allocator),
        rows(model, checked(tensor), store.get(), owned_model != nullptr),
        row_shape(rows.info().shape.begin() + 1, rows.info().shape.end()),
        dtype(device::is_cast_source(rows.info().dtype)
                  ? model.options().dtype.value_or(rows.info().dtype)
                  : rows.info().dtype) {}

  std::size_t checked(std::size_t tensor) const {
    model::check_cast_target(model.options().dtype);
    const TensorInfo& info = model.tensors()[tensor];
    model.refuse_unreadable(info.name);
    if (info.shape.empty() ||
        (bit_width(info.dtype) < 8 &&
         (info.shape.size() == 1 || info.shape.back() * bit_width(info.dtype) % 8 != 0))) {
      fail(ErrorKind::argument, "{}: a tensor of {} {} has no rows of whole bytes", model.name(),
           to_string(info.dtype), format_shape(info.shape));
    }
    return tensor;
  }

  table::RowMemory memory_of(Direction direction, const Tensor& index,
                             std::span<const Tensor> tensors) const;
  void move(Direction direction, const Tensor& index, std::span<const Tensor> tensors,
            Stream stream) const;

  const std::unique_ptr<ModelReader> owned_model;
  const ModelReader& model;
  const std::unique_ptr<storage::Store> store;  // set for a file that may change
  const bool is_writable;
  const std::optional<DeviceId> device;
  const std::shared_ptr<Allocator> allocator;
  const table::StoredRows rows;
  const Shape row_shape;
  const DType dtype;  // of new tensors
};

table::RowMemory Table::State::memory_of(Direction direction, const Tensor& index,
                                         std::span<const Tensor> tensors) const {
  const DType stored = rows.info().dtype;
  const DType given = tensors.empty() ? stored : tensors[0].dtype;
  const bool widens = device::is_cast_source(stored) && device::is_cast_target(given) &&
                      !device::can_overflow(stored, given);
  if (given != stored && (direction == Direction::write || (given != dtype && !widens))) {
    fail(ErrorKind::mismatch, "{}: holds {}, but the rows are {}{}", model.name(),
         to_string(stored), to_string(given),
         direction == Direction::read && device::is_cast_source(stored)
             ? "; to convert to that, give it as the table's dtype"
             : "");
  }
  return table::RowMemory::of(direction, tensors, row_shape, table::check_index(index));
}

void Table::State::move(Direction direction, const Tensor& index, std::span<const Tensor> tensors,
                        Stream stream) const {
  const table::RowMemory memory = memory_of(direction, index, tensors);
  const std::uint64_t size = TensorInfo{"", index.dtype, index.shape}.bytes();
  std::span<std::byte> values(index.memory.data + index.offset, size);
  std::vector<std::byte> downloaded;
  if (!index.memory.device.is_host() && size > 0) {
    downloaded.resize(size);
    const device::Capture capture{{downloaded}, {{0, values.data(), {}, 0, size}}};
    const DeviceId of_rows = memory.row.memory.device;
    const bool is_own_stream = of_rows.is_host() || of_rows == index.memory.device;
    device::Device& gpu = model.runtime().pipeline(index.memory.device).device();
    gpu.capture({&capture, 1}, is_own_stream ? stream : nullptr)->wait();
    values = downloaded;
  }
  rows.move(direction,
            table::resolve_index(values, index.dtype, rows.info().shape[0], model.name()), memory,
            stream);
}

Table::Table(const Source& source, const std::optional<std::string>& name,
             const TableOptions& options) {
  LoadOptions load = options.load;
  // Otherwise the reader would not show that a file has checksums.
  if (options.is_writable && load.verify == Verify::never) load.verify = Verify::automatic;
  auto index = array_index(source, options);
  const bool is_array = index.has_value();
  auto model = is_array ? std::make_unique<ModelReader>(source, std::move(*index), load)
                        : open_model(source, load, name.has_value());
  const std::size_t tensor = tensor_named(*model, name);
  model->expect_only(tensor);
  if (options.is_writable) check_writable(*model, tensor, is_array);
  // Another table may write an array's rows meanwhile, so its file is not taken as immutable.
  std::unique_ptr<storage::Store> store;
  if (options.is_writable || is_array) {
    const model::Shard& shard = model->places(tensor)[0].shard();
    if (shard.store->remote() == nullptr) {
      store = model->runtime().open(
          storage::Location::local(shard.name()),
          options.is_writable ? storage::Opening::update : storage::Opening::read);
    }
  }
  const ModelReader& opened = *model;
  state_ = std::make_shared<State>(opened, tensor, load, std::move(model), std::move(store),
                                   options.is_writable);
}

Table::Table(const Reader& reader, std::string_view name, const LoadOptions& destination)
    : state_(std::make_shared<State>(reader.model(), reader.model().index_of(name), destination)) {}

const TensorInfo& Table::info() const { return state_->rows.info(); }
Report Table::report() const { return state_->model.report(); }

Tensor Table::allocate(const Shape& index_shape) const {
  TensorInfo wanted{info().name, state_->dtype, index_shape};
  wanted.shape.insert(wanted.shape.end(), state_->row_shape.begin(), state_->row_shape.end());
  const DeviceId device = state_->device ? *state_->device : DeviceId::current_gpu();
  try {
    return model::allocate_tensors({&wanted, 1}, state_->allocator.get(),
                                   state_->model.runtime().pipeline(device).device())
        .tensors[0];
  } catch (const std::bad_alloc&) {
    fail(ErrorKind::out_of_memory, "{} has no room for {} of rows; gather fewer at a time",
         to_string(device), format_bytes(wanted.bytes()));
  }
}

Tensor Table::gather(const Tensor& index, Stream stream) const {
  Tensor rows = allocate(index.shape);
  gather(index, {&rows, 1}, stream);
  return rows;
}

void Table::gather(const Tensor& index, std::span<const Tensor> rows, Stream stream) const {
  state_->move(Direction::read, index, rows, stream);
}

FileTransfer Table::gather_ordered(const Tensor& index, std::span<const Tensor> rows,
                                   Stream stream) const {
  const table::RowMemory memory = state_->memory_of(Direction::read, index, rows);
  DeviceId device = memory.row.memory.device;
  if (device.is_host()) device = index.memory.device;
  if (!index.memory.device.is_host() && index.memory.device != device)
    fail(ErrorKind::argument, "the index and the rows of an ordered gather must be on one GPU");
  const std::uint64_t count = table::check_index(index);
  std::vector<engine::OrderedRead::Step> steps;
  if (count > 0)
    steps =
        table::ordered_gather_steps({state_, &state_->rows}, state_->model.name(), index, memory);
  // The function also keeps the tensors' owners.
  const auto report = [table = *this, index, held = std::vector(rows.begin(), rows.end())] {
    return table.report();
  };
  return {std::make_unique<engine::OrderedRead>(std::move(steps), device, stream, report),
          {count * memory.row_bytes()}};
}

void Table::scatter(const Tensor& index, std::span<const Tensor> rows, Stream stream) const {
  if (!state_->is_writable)
    fail(ErrorKind::argument, "{}: is open only for reading", state_->model.name());
  state_->move(Direction::write, index, rows, stream);
}

void Table::sync() const {
  if (state_->is_writable) state_->store->sync();
}

}  // namespace headrace
