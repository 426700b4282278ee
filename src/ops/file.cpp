#include "headrace/file.hpp"

#include <list>

#include "arena.hpp"
#include "fail.hpp"
#include "home.hpp"
#include "one_stream.hpp"
#include "ranges.hpp"
#include "runtime.hpp"
#include "transfer.hpp"
#include "warmth.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t most_brief_bytes = 32 * MiB;
constexpr std::uint64_t least_bytes_for_cpu_time = MiB;
constexpr std::size_t batch_pieces = 512;

Opening opening_for(OpenMode mode) {
  if (mode == OpenMode::read) return Opening::read;
  return mode == OpenMode::create ? Opening::create : Opening::update;
}

// The first pieces start to move while the later ones are planned.
void add_in_batches(Transfer& transfer, Store& store, std::span<const Piece> pieces,
                    bool will_wait) {
  while (!pieces.empty()) {
    const std::size_t count = std::min(batch_pieces, pieces.size());
    transfer.add(store, pieces.first(count), will_wait && count == pieces.size());
    pieces = pieces.subspan(count);
  }
}

}  // namespace

struct FileTransfer::State {
  State(std::shared_ptr<void> its_file, SortedRanges& sorted)
      : file(std::move(its_file)),
        counts(std::move(sorted.counts)),
        tally(sorted.bytes < least_bytes_for_cpu_time ? Tally::Clocks::wall_until_idle
                                                      : Tally::Clocks::until_idle) {}

  void check_process() const {
    if (process == process_id()) return;
    fail(ErrorKind::argument, "this transfer belongs to the process that this one was forked from");
  }

  void cancel() {
    for (Transfer& part : parts) part.cancel();
  }

  const pid_t process = process_id();
  const std::shared_ptr<void> file;
  std::vector<std::shared_ptr<void>> held;
  const std::vector<std::uint64_t> counts;
  Tally tally;
  std::list<Transfer> parts;  // one for each device; last, so that they drain first
};

struct File::State : std::enable_shared_from_this<State> {
  State(Engine its_engine, const std::filesystem::path& path, OpenMode mode)
      : engine(std::move(its_engine)),
        store(Runtime::of(engine).open(path, opening_for(mode))),
        is_writable(mode != OpenMode::read) {}

  std::uint64_t size() { return last_size = store->current_size(); }
  FileTransfer start(std::span<const FileRange> ranges, Terms terms, std::uint64_t file_size,
                     bool will_wait);
  FileTransfer read_small(const FileRange& range, const Terms& terms, bool will_wait);

  const Engine engine;
  const std::unique_ptr<Store> store;
  const bool is_writable;
  std::atomic<std::uint64_t> last_size = store->traits().size;
  Warmth warmth;
};

FileTransfer File::State::start(std::span<const FileRange> ranges, Terms terms,
                                std::uint64_t file_size, bool will_wait) {
  Arena<512> arena;
  SortedRanges sorted =
      sort_ranges(terms.direction, ranges, file_size, store->traits().name, arena.get());
  check_one_stream(sorted.by_device, terms.stream.value_or(nullptr), "buffers");
  // With no bytes to move, a required route is still checked.
  if (sorted.by_device.empty() && !ranges.empty()) {
    sorted.by_device.try_emplace(ranges.front().buffer.device.ordinal());
  }

  auto state = std::make_unique<FileTransfer::State>(shared_from_this(), sorted);
  for (const FileRange& range : ranges) {
    if (range.buffer.owner) state->held.push_back(range.buffer.owner);
  }
  terms.is_brief = sorted.bytes <= most_brief_bytes;
  for (const auto& [ordinal, lists] : sorted.by_device) {
    Pipeline& pipeline = Runtime::of(engine).pipeline(DeviceId::from_ordinal(ordinal));
    state->parts.emplace_back(pipeline, state->tally, terms).admit(*store);
  }
  auto part = state->parts.begin();
  for (const auto& [ordinal, lists] : sorted.by_device) {
    for (const auto& list : lists) add_in_batches(*part, *store, list, will_wait);
    ++part;
  }
  return FileTransfer(std::move(state));
}

// A read through the page cache touches none of the buffer past the file's end, and mostly ends
// within the call. So it goes by the last size, and only asks for that if it has not ended well.
FileTransfer File::State::read_small(const FileRange& range, const Terms& terms, bool will_wait) {
  const auto lies_within = [&](std::uint64_t end) {
    return range.offset <= end && range.buffer.size <= end - range.offset;
  };
  const std::uint64_t end = last_size;
  const bool is_cached =
      terms.require ? terms.require == Route::cached
                    : !Runtime::of(engine).settings().force_cufile && warmth.is_warm(*store, end);
  if (is_cached && lies_within(end)) {
    Terms through_cache = terms;
    through_cache.fills_cache = true;
    FileTransfer transfer = start({&range, 1}, through_cache, end, will_wait);
    if (transfer.done() ? transfer.state_->tally.bytes() == range.buffer.size : lies_within(size()))
      return transfer;
    transfer.cancel();
  }
  return start({&range, 1}, terms, size(), will_wait);
}

FileTransfer::FileTransfer(std::unique_ptr<State> state) : state_(std::move(state)) {}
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
  for (Transfer& part : state_->parts) part.drain();
}

const std::vector<std::uint64_t>& FileTransfer::counts() const { return state_->counts; }

bool FileTransfer::done() const {
  state_->check_process();
  return std::ranges::all_of(state_->parts, &Transfer::is_idle);
}

Report FileTransfer::result(const std::function<void()>& poll) {
  state_->check_process();
  try {
    for (Transfer& part : state_->parts) part.wait(poll);
  } catch (...) {
    state_->cancel();
    throw;
  }
  return state_->tally.report();
}

void FileTransfer::cancel() {
  state_->check_process();
  state_->cancel();
}

File::File(const std::filesystem::path& path, OpenMode mode, const std::optional<Engine>& engine) {
  check_location(path);
  state_ = std::make_shared<State>(engine_or_shared(engine), expand_home(path), mode);
}

std::uint64_t File::size() const { return state_->size(); }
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
  return start(false, ranges, options);
}

FileTransfer File::writev(std::span<const FileRange> ranges, const TransferOptions& options) const {
  if (state_->is_writable) return start(true, ranges, options);
  fail(ErrorKind::argument, "{}: is open only for reading", state_->store->traits().name);
}

FileTransfer File::start(bool writes, std::span<const FileRange> ranges,
                         const TransferOptions& options) const {
  const Terms terms{writes ? Direction::write : Direction::read, options.require, options.stream};
  if (!writes && ranges.size() == 1 && ranges[0].buffer.size <= least_share)
    return state_->read_small(ranges[0], terms, options.will_wait);
  return state_->start(ranges, terms, writes ? 0 : size(), options.will_wait);
}

std::shared_ptr<void> File::register_buffer(const Region& buffer) const {
  struct Registration {
    Engine engine;
    Region buffer;
    std::unique_ptr<Pin> pin;
  };
  if (buffer.device.is_host() || buffer.size == 0) return nullptr;
  Device& device = Runtime::of(state_->engine).pipeline(buffer.device).device();
  DirectStore& direct = state_->store->direct();
  const Direction direction = state_->is_writable ? Direction::write : Direction::read;
  if (direct.known_refusal(direction) || direct.prove(device, direction, false)) return nullptr;
  auto pin = direct.register_memory(device, {buffer.data, buffer.size});
  if (!pin) return nullptr;
  return std::make_shared<Registration>(Registration{state_->engine, buffer, std::move(pin)});
}

}  // namespace headrace
