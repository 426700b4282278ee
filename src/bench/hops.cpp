#include "hops.hpp"

#include <cstring>
#include <deque>
#include <random>

#include "fail.hpp"

namespace headrace::bench {
namespace {

std::span<std::byte> lane_memory(std::span<std::byte> memory, const Workload& workload,
                                 unsigned lane, Extent extent) {
  return memory.subspan(lane * lane_size(workload), extent.size);
}

}  // namespace

RandomMemory::RandomMemory(std::uint64_t size, Pages pages) : memory_(size, std::nullopt) {
  if (bytes().empty()) fail(ErrorKind::out_of_memory, "cannot reserve {}", format_bytes(size));
  if (pages == Pages::small) madvise(bytes().data(), size, MADV_NOHUGEPAGE);
  std::mt19937_64 random(std::random_device{}());
  for (std::uint64_t at = 0; at + sizeof(std::uint64_t) <= size; at += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes()[at], &word, sizeof word);
  }
}

Measurement measure_disk(Store& file, std::span<std::byte> memory, const Workload& workload,
                         const Poll& poll) {
  const Direction direction = workload.writes ? Direction::write : Direction::read;
  Run run(workload);
  const std::function<void(unsigned)> issue = [&](unsigned lane) {
    while (const auto extent = run.next(lane)) {
      try {
        return file.start(
            {direction, extent->offset, lane_memory(memory, workload, lane, *extent), extent->size},
            [&, lane](std::exception_ptr error, Route) {
              error ? run.fail(std::move(error)) : run.done(lane);
              issue(lane);
            });
      } catch (...) {
        run.fail(std::current_exception());
      }
    }
  };
  for (unsigned lane = 0; lane < workload.depth; ++lane) issue(lane);
  run.wait(poll);
  if (workload.writes) file.sync();
  return run.result();
}

Measurement measure_page_cache(Store& file, std::span<std::byte> memory, const Workload& workload,
                               const Poll& poll) {
  const auto read = [&](unsigned lane, Extent extent) {
    file.read(extent.offset, lane_memory(memory, workload, lane, extent));
    return std::map<Route, std::uint64_t>();
  };
  return run_on_threads(workload, read, poll);
}

Link::Link(Device& device, std::span<std::byte> host)
    : device_(device),
      host_(host),
      memory_(device.allocate(host.size())),
      pin_(device.pin({host})) {
  if (const auto fence = copy(false, host.size())) fence->wait();
}

std::unique_ptr<Fence> Link::copy(bool writes, std::uint64_t size) {
  const Piece piece{.target = memory_.data, .count = size};
  const Landing landing{host_.first(size)};
  const Cargo cargo{{&piece, 1}};
  return writes ? device_.collect(landing, cargo, Hurry::no)
                : device_.deliver(landing, cargo, Hurry::no);
}

Measurement Link::measure(Workload workload, const Poll& poll) {
  if (poll) poll();
  workload.size = host_.size();
  Run run(workload);
  std::deque<std::pair<unsigned, std::unique_ptr<Fence>>> flying;
  const auto issue = [&](unsigned lane) {
    if (run.next(lane)) flying.emplace_back(lane, copy(workload.writes, workload.block));
  };
  for (unsigned lane = 0; lane < workload.depth; ++lane) issue(lane);
  for (; !flying.empty(); flying.pop_front()) {
    const auto& [lane, fence] = flying.front();
    if (fence) fence->wait();
    run.done(lane);
    issue(lane);
  }
  return run.result();
}

}  // namespace headrace::bench
