#include "headrace/file.hpp"

#include <list>

#include "engine/ordered_read.hpp"
#include "engine/ranges.hpp"
#include "engine/runtime.hpp"
#include "engine/strides.hpp"
#include "engine/transfer.hpp"
#include "util/error.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t max_small_bytes = 32 * MiB;
constexpr std::uint64_t min_bytes_for_cpu_time = MiB;
constexpr std::size_t batch_pieces = 512;

storage::Opening opening_for(OpenMode mode) {
  if (mode == OpenMode::read) return storage::Opening::read;
  return mode == OpenMode::create ? storage::Opening::create : storage::Opening::update;
}

// Adds the pieces in batches, so that the first ones move while the later ones are planned.
void add_in_batches(engine::Transfer& transfer, storage::Store& store,
                    std::span<const device::Piece> pieces, bool will_wait) {
  while (!pieces.empty()) {
    const std::size_t count = std::min(batch_pieces, pieces.size());
    transfer.add(store, pieces.first(count), will_wait && count == pieces.size());
    pieces = pieces.subspan(count);
  }
}

// Some of the ranges of an ordered read, which fit a BounceBuffer together.
struct BounceStep {
  std::vector<FileRange> ranges;
  std::vector<std::uint64_t> places;  // in the buffer; host memory is read in place instead
  std::uint64_t bytes = 0;
};

std::vector<BounceStep> bounce_steps(std::span<const FileRange> ranges,
                                     std::span<const std::uint64_t> counts) {
  using device::BounceBuffer;
  std::vector<BounceStep> steps(1);
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    const Region& buffer = ranges[i].buffer;
    for (std::uint64_t done = 0; done < counts[i];) {
      if (steps.back().bytes >= BounceBuffer::capacity - BounceBuffer::alignment ||
          steps.back().ranges.size() == BounceBuffer::max_copies)
        steps.emplace_back();
      BounceStep& step = steps.back();
      std::uint64_t size = counts[i] - done;
      const auto address = reinterpret_cast<std::uintptr_t>(buffer.data + done);
      const std::uint64_t place = step.bytes + (address - step.bytes) % BounceBuffer::alignment;
      if (!buffer.device.is_host()) {
        size = std::min(size, BounceBuffer::capacity - place);
        step.bytes = place + size;
      }
      step.ranges.push_back({buffer.subrange(done, size), ranges[i].offset + done});
      step.places.push_back(place);
      done += size;
    }
  }
  return steps;
}

Report read_step(const File& file, const BounceStep& step, device::BounceBuffer* bounce,
                 std::optional<Route> require) {
  std::vector<FileRange> on_host = step.ranges;
  for (std::size_t i = 0; i < on_host.size(); ++i) {
    Region& buffer = on_host[i].buffer;
    if (!buffer.device.is_host()) buffer = {bounce->memory() + step.places[i], buffer.size};
  }
  FileTransfer transfer = file.readv(on_host, {std::nullopt, require, true});
  Report report = transfer.result();
  for (std::size_t i = 0; i < on_host.size(); ++i) {
    const auto& [buffer, offset] = step.ranges[i];
    if (transfer.counts()[i] < buffer.size) {
      fail(ErrorKind::storage, "the file was truncated during a read: it has no byte at offset {}",
           offset + transfer.counts()[i]);
    }
    if (!buffer.device.is_host())
      bounce->add_copy(buffer.data, on_host[i].buffer.data, buffer.size);
  }
  return report;
}

}  // namespace

struct FileTransfer::State {
  State(std::shared_ptr<void> open_file, engine::SortedRanges& sorted)
      : file(std::move(open_file)),
        counts(std::move(sorted.counts)),
        report_builder(sorted.bytes < min_bytes_for_cpu_time
                           ? engine::ReportBuilder::Clocks::wall_until_idle
                           : engine::ReportBuilder::Clocks::until_idle) {}

  void check_process() const {
    if (process == process_id()) return;
    fail(ErrorKind::argument, "this transfer belongs to the process that this one was forked from");
  }

  void cancel() {
    for (engine::Transfer& transfer : transfers) transfer.cancel();
    if (ordered) ordered->cancel();
  }

  const pid_t process = process_id();
  const std::shared_ptr<void> file;
  std::vector<std::shared_ptr<void>> held;
  const std::vector<std::uint64_t> counts;
  engine::ReportBuilder report_builder;
  std::unique_ptr<engine::OrderedRead> ordered;  // if set, there are no `transfers`
  std::list<engine::Transfer> transfers;  // one for each device; last, so that they drain first
};

struct File::State : std::enable_shared_from_this<State> {
  State(Engine file_engine, const storage::Location& location, OpenMode mode)
      : engine(std::move(file_engine)),
        store(Runtime::of(engine).open(location, opening_for(mode))),
        is_writable(mode != OpenMode::read) {}

  FileTransfer start(std::span<const FileRange> ranges, engine::TransferConfig config,
                     std::uint64_t file_size, bool will_wait);

  const Engine engine;
  const std::unique_ptr<storage::Store> store;
  const bool is_writable;
};

FileTransfer File::State::start(std::span<const FileRange> ranges, engine::TransferConfig config,
                                std::uint64_t file_size, bool will_wait) {
  engine::SortedRanges sorted =
      engine::sort_ranges(config.direction, ranges, file_size, store->traits().name);
  engine::check_one_stream(sorted.by_device, config.stream.value_or(nullptr), "buffers");
  // With no bytes to move, a required route is still checked.
  if (sorted.by_device.empty() && !ranges.empty()) {
    sorted.by_device.try_emplace(ranges.front().buffer.device.ordinal());
  }

  auto state = std::make_unique<FileTransfer::State>(shared_from_this(), sorted);
  for (const FileRange& range : ranges) {
    if (range.buffer.owner) state->held.push_back(range.buffer.owner);
  }
  config.is_small = sorted.bytes <= max_small_bytes;
  for (const auto& [ordinal, lists] : sorted.by_device) {
    engine::Pipeline& pipeline = Runtime::of(engine).pipeline(DeviceId::from_ordinal(ordinal));
    state->transfers.emplace_back(pipeline, state->report_builder, config).admit(*store);
  }
  auto transfer = state->transfers.begin();
  for (const auto& [ordinal, lists] : sorted.by_device) {
    for (const auto& list : lists) add_in_batches(*transfer, *store, list, will_wait);
    ++transfer;
  }
  return FileTransfer(std::move(state));
}

FileTransfer::FileTransfer(std::unique_ptr<State> state) : state_(std::move(state)) {}

FileTransfer::FileTransfer(std::unique_ptr<engine::OrderedRead> ordered,
                           std::vector<std::uint64_t> counts) {
  engine::SortedRanges sorted{std::move(counts)};
  state_ = std::make_unique<State>(nullptr, sorted);
  state_->ordered = std::move(ordered);
}

FileTransfer::FileTransfer(FileTransfer&&) noexcept = default;

FileTransfer& FileTransfer::operator=(FileTransfer&& other) noexcept {
  const FileTransfer replaced(std::exchange(state_, std::move(other.state_)));
  return *this;
}

FileTransfer::~FileTransfer() {
  if (!state_) return;
  if (state_->process != process_id()) {
    static_cast<void>(state_.release());  // NOLINT(bugprone-unused-return-value): it would not end
    return;
  }
  for (engine::Transfer& transfer : state_->transfers) transfer.drain();
}

const std::vector<std::uint64_t>& FileTransfer::counts() const { return state_->counts; }

bool FileTransfer::done() const {
  state_->check_process();
  if (state_->ordered) return state_->ordered->done();
  return std::ranges::all_of(state_->transfers, &engine::Transfer::is_idle);
}

Report FileTransfer::result(const std::function<void()>& poll) {
  state_->check_process();
  // By reference, since copying the callback could allocate.
  const CancelScope scope(poll ? std::function<void()>(std::cref(poll)) : nullptr);
  try {
    if (state_->ordered) return state_->ordered->result();
    for (engine::Transfer& transfer : state_->transfers) transfer.wait();
  } catch (...) {
    state_->cancel();
    throw;
  }
  return state_->report_builder.report();
}

void FileTransfer::cancel() {
  state_->check_process();
  state_->cancel();
}

File::File(const std::filesystem::path& path, OpenMode mode, const std::optional<Engine>& engine) {
  const storage::Location location = storage::Location::parse(path);
  state_ = std::make_shared<State>(engine::engine_or_shared(engine), location, mode);
}

std::uint64_t File::size() const { return state_->store->current_size(); }
void File::sync() const { state_->store->sync(); }

FileTransfer File::read(const Region& buffer, std::uint64_t offset,
                        const TransferOptions& options) const {
  return readv({{{buffer, offset}}}, options);
}

FileTransfer File::write(const Region& buffer, std::uint64_t offset,
                         const TransferOptions& options) const {
  return writev({{{buffer, offset}}}, options);
}

FileTransfer File::readv(std::span<const FileRange> ranges, const TransferOptions& options) const {
  return options.ordered ? read_ordered(ranges, options) : start(false, ranges, options);
}

FileTransfer File::read_ordered(std::span<const FileRange> ranges,
                                const TransferOptions& options) const {
  const std::string& name = state_->store->traits().name;
  engine::SortedRanges sorted = engine::sort_ranges(Direction::read, ranges, size(), name);
  sorted.by_device.erase(DeviceId().ordinal());
  if (sorted.by_device.size() > 1)
    fail(ErrorKind::argument, "{}: the buffers of an ordered read must be on one GPU", name);
  const DeviceId device =
      sorted.by_device.empty() ? DeviceId() : DeviceId::cuda(sorted.by_device.begin()->first);

  const auto total = std::make_shared<Report>();
  std::vector<engine::OrderedRead::Step> steps;
  for (BounceStep& step : bounce_steps(ranges, sorted.counts)) {
    const std::uint64_t bytes = step.bytes;
    steps.push_back({[file = *this, step = std::move(step), require = options.require,
                      total](device::BounceBuffer* bounce) {
                       total->merge(read_step(file, step, bounce, require));
                     },
                     bytes});
  }
  const auto report = [total, device] {
    total->device = to_string(device);
    return *total;
  };
  return {std::make_unique<engine::OrderedRead>(std::move(steps), device,
                                                options.stream.value_or(nullptr), report),
          std::move(sorted.counts)};
}

FileTransfer File::writev(std::span<const FileRange> ranges, const TransferOptions& options) const {
  if (options.ordered) fail(ErrorKind::argument, "only a read can be ordered");
  if (state_->is_writable) return start(true, ranges, options);
  fail(ErrorKind::argument, "{}: is open only for reading", state_->store->traits().name);
}

FileTransfer File::start(bool writes, std::span<const FileRange> ranges,
                         const TransferOptions& options) const {
  const engine::TransferConfig config{writes ? Direction::write : Direction::read, options.require,
                                      options.stream};
  return state_->start(ranges, config, writes ? 0 : size(), options.will_wait);
}

std::shared_ptr<void> File::register_buffer(const Region& buffer) const {
  struct Registration {
    Engine engine;
    Region buffer;
    std::unique_ptr<device::Pin> pin;
  };
  if (buffer.device.is_host() || buffer.size == 0) return nullptr;
  device::Device& device = Runtime::of(state_->engine).pipeline(buffer.device).device();
  storage::Store& store = *state_->store;
  const Direction direction = state_->is_writable ? Direction::write : Direction::read;
  if (store.dma_refusal(direction) || store.direct()->prove(device, direction, false))
    return nullptr;
  auto pin = store.direct()->register_memory(device, {buffer.data, buffer.size});
  if (!pin) return nullptr;
  return std::make_shared<Registration>(Registration{state_->engine, buffer, std::move(pin)});
}

}  // namespace headrace
