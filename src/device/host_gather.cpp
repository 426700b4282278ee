#include "host_gather.hpp"

#include <algorithm>
#include <cstring>

#include "arithmetic.hpp"
#include "threads.hpp"

namespace headrace {
namespace {

// Less is done sooner than a thread starts.
constexpr std::uint64_t bytes_for_a_thread = 2 * MiB;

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
    Tile<tile>{source, how.target_of(record), first}.convert(how, gather.normals.data());
}

}  // namespace

void gather_on_host(const Gather& gather) {
  const RecordGather& how = gather.records;
  const std::uint64_t record_bytes = std::uint64_t{how.elements} * how.element.to_width;
  const std::uint64_t share = bytes_for_a_thread / record_bytes + 1;
  in_parallel("headrace-gather", (how.count + share - 1) / share, [&](std::size_t part) {
    const std::uint64_t end = std::min(how.count, (part + 1) * share);
    for (std::uint64_t record = part * share; record < end; ++record) move_record(gather, record);
  });
}

}  // namespace headrace
