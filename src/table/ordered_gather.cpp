#include "table/ordered_gather.hpp"

#include <algorithm>
#include <cstring>

namespace headrace::table {
namespace {

using device::BounceBuffer;
using Steps = std::vector<engine::OrderedRead::Step>;

// What the steps of one gather share.
struct OrderedGather {
  std::shared_ptr<const StoredRows> stored;
  RowMemory memory;
  std::vector<std::byte> index_bytes;
  std::vector<std::uint64_t> index;
  std::vector<std::byte> long_row;  // a row that takes several steps

  void read(std::uint64_t first, std::uint64_t count, std::byte* target) const {
    stored->move(Direction::read, std::span(index).subspan(first, count),
                 memory.dense_at(target, count), std::nullopt);
  }
};
using SharedGather = std::shared_ptr<OrderedGather>;

void add_index_steps(Steps& steps, const SharedGather& gather, const Region& index) {
  for (std::uint64_t at = 0; at < index.size; at += BounceBuffer::capacity) {
    const Region part = index.subrange(at, std::min(BounceBuffer::capacity, index.size - at));
    steps.push_back(
        {[part](BounceBuffer* bounce) { bounce->add_copy(part.data, bounce->memory(), part.size); },
         part.size, false});
    steps.push_back({[gather, size = part.size](BounceBuffer* bounce) {
      gather->index_bytes.insert(gather->index_bytes.end(), bounce->memory(),
                                 bounce->memory() + size);
    }});
  }
}

// Lists the copies for a range of the rows, which the buffer holds end to end from its start.
void list_copies(BounceBuffer& bounce, const RowMemory& memory, Extent range) {
  for (device::Piece piece : memory.pieces_from(memory.row.dtype)) {
    const std::uint64_t begin = std::max(range.offset, piece.begin());
    const std::uint64_t end = std::min(range.end(), piece.end());
    if (begin >= end) continue;
    piece.first = (begin - piece.origin) / piece.transform.source_width();
    piece.count = (end - begin) / piece.transform.source_width();
    for_each_run(piece, [&](const device::Piece& run) {
      bounce.add_copy(run.first_target(), bounce.memory() + (run.begin() - range.offset),
                      run.bytes());
    });
  }
}

// The most bytes of the rows whose copies surely fit a BounceBuffer's list.
std::uint64_t step_bytes(const RowMemory& memory) {
  std::uint64_t shortest = BounceBuffer::capacity;
  for (const device::Piece& piece : memory.pieces_from(memory.row.dtype))
    shortest = std::min(shortest, run_length(piece) * piece.transform.source_width());
  return std::min(BounceBuffer::capacity, shortest * (BounceBuffer::max_copies - 2));
}

void add_row_steps(Steps& steps, const SharedGather& gather, std::uint64_t rows) {
  const std::uint64_t row_bytes = gather->memory.row_bytes();
  const std::uint64_t limit = step_bytes(gather->memory);
  const std::uint64_t step_rows = std::max<std::uint64_t>(1, limit / row_bytes);
  for (std::uint64_t first = 0; first < rows; first += step_rows) {
    const std::uint64_t count = std::min(step_rows, rows - first);
    for (std::uint64_t at = 0; at < count * row_bytes; at += limit) {
      const Extent range{at, std::min(limit, count * row_bytes - at)};
      const auto work = [=](BounceBuffer* bounce) {
        if (row_bytes <= limit) {
          gather->read(first, count, bounce->memory());
        } else {
          gather->long_row.resize(row_bytes);
          if (at == 0) gather->read(first, 1, gather->long_row.data());
          std::memcpy(bounce->memory(), &gather->long_row[at], range.size);
        }
        list_copies(*bounce, gather->memory.subrange(first, count), range);
      };
      steps.push_back({work, range.size});
    }
  }
}

}  // namespace

Steps ordered_gather_steps(const std::shared_ptr<const StoredRows>& stored, const std::string& name,
                           const Tensor& index, const RowMemory& memory) {
  const auto gather = std::make_shared<OrderedGather>(OrderedGather{stored, memory});
  const std::uint64_t count = check_index(index);
  const Region values = index.memory.subrange(index.offset, count * device::width_of(index.dtype));
  const auto resolve = [gather, name, dtype = index.dtype](std::span<const std::byte> bytes) {
    gather->index = resolve_index(bytes, dtype, gather->stored->info().shape[0], name);
  };
  Steps steps;
  if (values.device.is_host()) {
    resolve({values.data, values.size});
  } else {
    add_index_steps(steps, gather, values);
    steps.back().work = [gather, resolve, fetch = steps.back().work](BounceBuffer* bounce) {
      fetch(bounce);
      resolve(gather->index_bytes);
    };
  }
  if (memory.row.memory.device.is_host()) {
    steps.push_back({[gather](BounceBuffer*) {
      gather->stored->move(Direction::read, gather->index, gather->memory, std::nullopt);
    }});
  } else if (memory.row_bytes() > 0) {
    add_row_steps(steps, gather, count);
  }
  return steps;
}

}  // namespace headrace::table
