#include "headrace/file.hpp"

#include <list>

#include "fail.hpp"
#include "one_stream.hpp"
#include "ranges.hpp"
#include "runtime.hpp"
#include "transfer.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t most_brief_bytes = 32 * MiB;
constexpr std::uint64_t least_bytes_for_cpu_time = MiB;
constexpr std::size_t batch_pieces = 512;
constexpr std::uint64_t read_batch_bytes = 128 * MiB;

Opening opening_for(OpenMode mode) {
  if (mode == OpenMode::read) return Opening::read;
  return mode == OpenMode::create ? Opening::create : Opening::update;
}

// The first pieces start to move while the later ones are planned. A long write stays whole, since
// reserving its blocks would wait for the part that had started.
void add_in_batches(Transfer& transfer, Store& store, std::span<const Piece> pieces, bool writes,
                    bool will_wait) {
  while (!pieces.empty()) {
    if (!writes && pieces[0].count > read_batch_bytes) {
      for (Piece part = pieces[0]; part.first < pieces[0].count; part.first += part.count) {
        part.count = std::min(read_batch_bytes - part.begin() % read_batch_bytes,
                              pieces[0].count - part.first);
        transfer.add(store, {&part, 1});
      }
      pieces = pieces.subspan(1);
      continue;
    }
    const std::size_t count = std::min(batch_pieces, pieces.size());
    transfer.add(store, pieces.first(count), will_wait && count == pieces.size());
    pieces = pieces.subspan(count);
  }
}

}  // namespace

struct File::State {
  Engine engine;
  std::unique_ptr<Store> store;
  bool is_writable = false;
};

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
  const Engine chosen = engine_or_shared(engine);
  state_ = std::make_shared<State>(
      State{chosen, Runtime::of(chosen).open(path, opening_for(mode)), mode != OpenMode::read});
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
  return start(false, ranges, options);
}

FileTransfer File::writev(std::span<const FileRange> ranges, const TransferOptions& options) const {
  if (state_->is_writable) return start(true, ranges, options);
  fail(ErrorKind::argument, "{}: is open only for reading", state_->store->traits().name);
}

FileTransfer File::start(bool writes, std::span<const FileRange> ranges,
                         const TransferOptions& options) const {
  Store& store = *state_->store;
  const Direction direction = writes ? Direction::write : Direction::read;
  SortedRanges sorted = sort_ranges(direction, ranges, writes ? 0 : size(), store.traits().name);
  check_one_stream(sorted.by_device, options.stream.value_or(nullptr), "buffers");
  // With no bytes to move, a required route is still checked.
  if (sorted.by_device.empty() && !ranges.empty()) {
    sorted.by_device.try_emplace(ranges.front().buffer.device.ordinal());
  }

  auto state = std::make_unique<FileTransfer::State>(state_, sorted);
  for (const FileRange& range : ranges) {
    if (range.buffer.owner) state->held.push_back(range.buffer.owner);
  }
  const Terms terms{direction, options.require, options.stream, sorted.bytes <= most_brief_bytes};
  for (const auto& [ordinal, lists] : sorted.by_device) {
    Pipeline& pipeline = Runtime::of(state_->engine).pipeline(DeviceId::from_ordinal(ordinal));
    state->parts.emplace_back(pipeline, state->tally, terms).admit(store);
  }
  auto part = state->parts.begin();
  for (const auto& [ordinal, lists] : sorted.by_device) {
    for (const auto& list : lists) add_in_batches(*part, store, list, writes, options.will_wait);
    ++part;
  }
  return FileTransfer(std::move(state));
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
