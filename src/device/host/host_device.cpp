#include "device/host/host_device.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>

#include "device/gpu.hpp"
#include "device/overflow.hpp"
#include "node/memory.hpp"
#include "node/system.hpp"
#include "util/arithmetic.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/extent.hpp"
#include "util/reason.hpp"
#include "util/threads.hpp"

namespace headrace::device::host {
namespace {

// Gathering less than this takes less time than starting a thread.
constexpr std::uint64_t bytes_for_a_thread = 2 * MiB;

// Calls `each`, which must not throw, with every number below `count`. It uses this thread and
// others, up to as many as saturate the memory bus.
void in_parallel(const char* name, std::size_t count,
                 const std::function<void(std::size_t)>& each) {
  constexpr std::size_t max_threads = 8;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) each(i);
  };
  const std::size_t wanted =
      count < 2 ? 1 : std::min({count, max_threads, std::size_t{node::cpu_allowance().usable}});
  std::vector<std::thread> others;
  others.reserve(wanted);
  try {
    while (others.size() + 1 < wanted) others.push_back(start_thread(name, {}, work));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work
  }
  work();
  for (std::thread& thread : others) thread.join();
}

void move_record(const Gather& gather, std::uint64_t record) {
  const RecordGather& how = gather.records;
  const std::byte* source =
      how.find(how.shuffle.source_of(how.first + record), gather.lasts.data(), gather.lasts.size());
  if (how.is_copy()) {
    std::memcpy(how.target_of(record), source, std::size_t{how.elements} * how.element.from_width);
    return;
  }
  constexpr unsigned tile = 128;
  for (std::size_t first = 0; first < how.elements; first += tile)
    Tile<tile>{source, how.target_of(record), first}.convert(how, gather.normalizations.data());
}

}  // namespace

void gather_on_host(const Gather& gather) {
  const RecordGather& how = gather.records;
  const std::uint64_t record_bytes = std::uint64_t{how.elements} * how.element.to_width;
  const std::uint64_t share = bytes_for_a_thread / record_bytes + 1;
  in_parallel("headrace-gather", (how.count + share - 1) / share, [&](std::size_t task) {
    const std::uint64_t end = std::min(how.count, (task + 1) * share);
    for (std::uint64_t record = task * share; record < end; ++record) move_record(gather, record);
  });
}

namespace {

// Elements with a constant step on both sides.
struct Run {
  const std::byte* source;
  std::byte* target;
  std::int64_t source_stride;
  std::int64_t target_stride;
  std::int64_t count;
};

// Calls `each(index, address)`. The dense case stands apart so that the compiler vectorises it.
template <class Bits, class Byte, class Each>
void walk(Byte* first, std::int64_t stride, std::int64_t count, Each each) {
  constexpr auto width = static_cast<std::int64_t>(sizeof(Bits));
  if (stride == width) {
    for (std::int64_t i = 0; i < count; ++i) each(i, first + i * width);
  } else {
    for (std::int64_t i = 0; i < count; ++i) each(i, first + i * stride);
  }
}

template <class Format>
bool any_overflows(const std::byte* first, std::int64_t stride, std::int64_t count, double limit) {
  unsigned found = 0;
  walk<typename Format::Bits>(first, stride, count, [&](std::int64_t, const std::byte* at) {
    typename Format::Bits bits;
    std::memcpy(&bits, at, sizeof bits);
    found |= static_cast<unsigned>(overflows<Format>(bits, limit));
  });
  return found != 0;
}

void cast_run(const Run& run, const Transform& transform) {
  const DType from = transform.from;
  const DType to = transform.to;
  const bool checks_overflow = transform.overflow != nullptr && can_overflow(from, to);
  constexpr std::int64_t block = 1024;
  std::array<float, block> storage;  // NOLINT(*-member-init): written before it is read
  float* values = storage.data();
  for (std::int64_t done = 0; done < run.count; done += block) {
    const std::int64_t count = std::min(block, run.count - done);
    visit_cast_source(from, to, [&]<class Format>(Format) {
      using Bits = Format::Bits;
      const std::byte* first = run.source + done * run.source_stride;
      walk<Bits>(first, run.source_stride, count, [values](std::int64_t i, const std::byte* at) {
        Bits bits;
        std::memcpy(&bits, at, sizeof bits);
        values[i] = Format::decode(bits);
      });
      if (checks_overflow &&
          any_overflows<Format>(first, run.source_stride, count, overflow_limit(to))) {
        std::atomic_ref(*transform.overflow)
            .store(reinterpret_cast<std::uintptr_t>(run.target), std::memory_order_relaxed);
      }
    });
    visit_cast_target(to, [&]<class Format>(Format) {
      walk<typename Format::Bits>(run.target + done * run.target_stride, run.target_stride, count,
                                  [values](std::int64_t i, std::byte* at) {
                                    const auto bits = Format::encode(values[i]);
                                    std::memcpy(at, &bits, sizeof bits);
                                  });
    });
  }
}

template <std::int64_t Width>
void copy_run(const Run& run) {
  if (run.source_stride == Width && run.target_stride == Width) {
    std::memcpy(run.target, run.source, static_cast<std::size_t>(run.count * Width));
    return;
  }
  for (std::int64_t i = 0; i < run.count; ++i) {
    std::memcpy(run.target + i * run.target_stride, run.source + i * run.source_stride, Width);
  }
}

void move_run(const Run& run, const Transform& transform) {
  if (transform.from != transform.to) return cast_run(run, transform);
  switch (transform.source_width()) {
    case 1:
      return copy_run<1>(run);
    case 2:
      return copy_run<2>(run);
    case 4:
      return copy_run<4>(run);
    default:
      return copy_run<8>(run);
  }
}

// How many whole rows from `element` on to move together, a column at a time. That is faster if
// the rows lie closer in the target than a row's elements do, as for a transposed tensor: moving
// one row would touch a cache line for each element.
std::uint64_t rows_in_band(const Layout* layout, std::uint64_t element, std::uint64_t end) {
  constexpr std::uint64_t max_rows = 32;
  constexpr std::uint64_t min_rows = 4;
  if (layout == nullptr || layout->rank < 2) return 0;
  const Axis& row = layout->axes[layout->rank - 1];
  const Axis& column = layout->axes[layout->rank - 2];
  if (element % row.size != 0 || std::abs(column.target_stride) >= std::abs(row.target_stride))
    return 0;
  const std::uint64_t rows = std::min(
      {max_rows, (end - element) / row.size, column.size - element / row.size % column.size});
  return rows >= min_rows ? rows : 0;
}

void move_piece(Direction direction, const BufferView& view, const Piece& piece) {
  const Transform& transform = piece.transform;
  const Layout* layout = transform.layout.get();
  const std::uint64_t end = piece.first + piece.count;
  const Axis row = layout != nullptr ? layout->axes[layout->rank - 1]
                                     : Axis{end, transform.source_width(),
                                            static_cast<std::int64_t>(transform.target_width())};
  const auto move_along = [&](const Axis& axis, Position at, std::uint64_t count) {
    std::byte* stored = &view.bytes[piece.origin + at.source - view.offset];
    const auto stride = static_cast<std::int64_t>(axis.source_stride);
    const auto length = static_cast<std::int64_t>(count);
    move_run(direction == Direction::read
                 ? Run{stored, piece.target + at.target, stride, axis.target_stride, length}
                 : Run{piece.target + at.target, stored, axis.target_stride, stride, length},
             transform);
  };
  for (std::uint64_t element = piece.first; element < end;) {
    Position at = transform.locate(element);
    if (const std::uint64_t rows = rows_in_band(layout, element, end); rows > 0) {
      for (std::uint64_t i = 0; i < row.size; ++i) {
        move_along(layout->axes[layout->rank - 2], at, rows);
        at = {at.source + row.source_stride, at.target + row.target_stride};
      }
      element += rows * row.size;
      continue;
    }
    const std::uint64_t count = std::min(end - element, row.size - element % row.size);
    move_along(row, at, count);
    element += count;
  }
}

// The kernel does the copy, so a file that was cut short gives an error and not SIGBUS.
void copy_from_mapping(std::span<const std::byte> from, std::byte* to) {
  const iovec local{to, from.size()};
  const iovec remote{const_cast<std::byte*>(from.data()), from.size()};
  const ssize_t count = process_vm_readv(getpid(), &local, 1, &remote, 1, 0);
  if (count == std::ssize(from)) return;
  throw RouteUnavailable(
      {"mapping_refused",
       fmt::format("A mapped file cannot be read ({}); it may have been truncated.",
                   errno_text(count < 0 ? errno : EFAULT)),
       ""});
}

// Computes the leading segments that belong to this piece, and removes them from the span.
void sum_piece(std::span<Segment>& segments, std::size_t piece, std::span<const std::byte> bytes) {
  for (; !segments.empty() && segments[0].piece == piece; segments = segments.subspan(1)) {
    segments[0].remainder = crc_remainder(bytes.subspan(segments[0].skip, segments[0].size));
  }
}

void move(Direction direction, const BufferView& view, CopyList list) {
  std::vector<std::byte> spare;
  for (std::size_t i = 0; i < list.pieces.size(); ++i) {
    const Piece& piece = list.pieces[i];
    auto bytes = view.between(piece.begin(), piece.end());
    if (view.is_mapping) {
      if (!piece.is_copy()) spare.resize(bytes.size());
      std::byte* safe = piece.is_copy() ? piece.first_target() : spare.data();
      copy_from_mapping(bytes, safe);
      bytes = {safe, bytes.size()};
    }
    if (!piece.is_checksum_only() && !(view.is_mapping && piece.is_copy())) {
      move_piece(direction, {bytes, piece.begin()}, piece);
    }
    sum_piece(list.segments, i, bytes);
  }
}

class HostDevice final : public Device {
 public:
  const DeviceTraits& traits() const override { return traits_; }

  Region allocate(std::uint64_t bytes) override {
    const bool large = bytes >= 2 * huge_page;
    void* memory = nullptr;
    if (posix_memalign(&memory, large ? huge_page : 64, std::max<std::uint64_t>(bytes, 1)) != 0)
      throw std::bad_alloc();
    if (large) madvise(memory, bytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(memory), bytes, DeviceId(),
            std::shared_ptr<void>(memory, std::free)};
  }

  std::uint64_t free_bytes() override { return node::allocatable_host_memory(); }
  std::unique_ptr<Pin> pin(const BufferView& /*memory*/) override { return nullptr; }
  // A GPU may be copying to or from host memory, so a stream other than null is waited for.
  bool is_idle(void* stream) override { return stream == nullptr || stream_is_idle(stream); }
  void after(void* stream, std::function<void()> ready) override {
    after_stream(stream, std::move(ready));
  }

  std::unique_ptr<Fence> deliver(const BufferView& source, const CopyList& list,
                                 CopyMode /*mode*/) override {
    move(Direction::read, source, list);
    return nullptr;
  }

  std::unique_ptr<Fence> collect(const BufferView& target, const CopyList& list,
                                 CopyMode /*mode*/) override {
    move(Direction::write, target, list);
    return nullptr;
  }

  std::unique_ptr<Fence> sum(const CopyList& list) override {
    auto segments = list.segments;
    for (std::size_t i = 0; i < list.pieces.size(); ++i) {
      sum_piece(segments, i, {list.pieces[i].first_target(), list.pieces[i].bytes()});
    }
    return nullptr;
  }

  std::unique_ptr<Fence> sum_on_stream(const CopyList& list, void* stream) override {
    constexpr std::size_t in_a_task = 16;
    capture({}, stream);
    const std::size_t count = list.segments.size();
    in_parallel("headrace-copy", align_up(count, in_a_task) / in_a_task, [&](std::size_t task) {
      for (std::size_t i = task * in_a_task; i < std::min(count, (task + 1) * in_a_task); ++i) {
        Segment& segment = list.segments[i];
        segment.remainder =
            crc_remainder({list.pieces[segment.piece].first_target() + segment.skip, segment.size});
      }
    });
    return nullptr;
  }

  std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* stream) override {
    if (!is_idle(stream)) {
      const auto reached = std::make_shared<std::promise<void>>();
      after(stream, [reached] { reached->set_value(); });
      reached->get_future().wait();
    }
    in_parallel("headrace-copy", captures.size(), [&](std::size_t i) {
      move(Direction::write, captures[i].destination, {captures[i].pieces});
    });
    return nullptr;
  }

  std::unique_ptr<Fence> gather(std::span<const Gather> gathers, void* /*stream*/) override {
    std::ranges::for_each(gathers, gather_on_host);
    return nullptr;
  }

 private:
  const DeviceTraits traits_{};
};

}  // namespace

std::unique_ptr<Device> open_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace headrace::device::host
