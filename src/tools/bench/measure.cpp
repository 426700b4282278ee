#include "tools/bench/measure.hpp"

#include <cstring>
#include <deque>
#include <random>

#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::tools::bench {
namespace {

std::span<std::byte> worker_memory(std::span<std::byte> memory, const Workload& workload,
                                   unsigned worker, Extent extent) {
  return memory.subspan(worker * worker_buffer_size(workload), extent.size);
}

Report transfer_once(const File& file, Route route, bool writes, const Region& memory,
                     std::uint64_t offset) {
  const TransferOptions options{.stream = std::nullopt, .require = route, .will_wait = true};
  return (writes ? file.write(memory, offset, options) : file.read(memory, offset, options))
      .result();
}

}  // namespace

RandomMemory::RandomMemory(std::uint64_t size, PageSize pages) : memory_(size, std::nullopt) {
  if (bytes().empty()) fail(ErrorKind::out_of_memory, "cannot reserve {}", format_bytes(size));
  if (pages == PageSize::small) madvise(bytes().data(), size, MADV_NOHUGEPAGE);
  std::mt19937_64 random(std::random_device{}());
  for (std::uint64_t at = 0; at + sizeof(std::uint64_t) <= size; at += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes()[at], &word, sizeof word);
  }
}

Measurement measure_disk(storage::Store& file, std::span<std::byte> memory,
                         const Workload& workload) {
  const Direction direction = workload.writes ? Direction::write : Direction::read;
  WorkloadRun run(workload);
  const std::function<void(unsigned)> issue = [&](unsigned worker) {
    while (const auto extent = run.next(worker)) {
      try {
        return file.start({direction, extent->offset,
                           worker_memory(memory, workload, worker, *extent), extent->size},
                          [&, worker](std::exception_ptr error, Route) {
                            error ? run.fail(std::move(error)) : run.done(worker);
                            issue(worker);
                          });
      } catch (...) {
        run.fail(std::current_exception());
      }
    }
  };
  for (unsigned worker = 0; worker < workload.depth; ++worker) issue(worker);
  run.wait();
  if (workload.writes) file.sync();
  return run.result();
}

Measurement measure_page_cache(storage::Store& file, std::span<std::byte> memory,
                               const Workload& workload) {
  const auto read = [&](unsigned worker, Extent extent) {
    file.read(extent.offset, worker_memory(memory, workload, worker, extent));
    return std::map<Route, std::uint64_t>();
  };
  return run_on_threads(workload, read);
}

DeviceLink::DeviceLink(device::Device& device, std::span<std::byte> host)
    : device_(device),
      host_(host),
      memory_(device.allocate(host.size())),
      pin_(device.pin({host})) {
  if (const auto fence = copy(false, host.size())) fence->wait();
}

std::unique_ptr<device::Fence> DeviceLink::copy(bool writes, std::uint64_t size) {
  const device::Piece piece{.target = memory_.data, .count = size};
  const device::BufferView buffer{host_.first(size)};
  const device::CopyList copies{{&piece, 1}};
  return writes ? device_.collect(buffer, copies, device::CopyMode::async)
                : device_.deliver(buffer, copies, device::CopyMode::async);
}

Measurement DeviceLink::measure(Workload workload) {
  check_cancelled();
  workload.size = host_.size();
  WorkloadRun run(workload);
  std::deque<std::pair<unsigned, std::unique_ptr<device::Fence>>> in_flight;
  const auto issue = [&](unsigned worker) {
    if (run.next(worker)) in_flight.emplace_back(worker, copy(workload.writes, workload.block));
  };
  for (unsigned worker = 0; worker < workload.depth; ++worker) issue(worker);
  for (; !in_flight.empty(); in_flight.pop_front()) {
    const auto& [worker, fence] = in_flight.front();
    if (fence) fence->wait();
    run.done(worker);
    issue(worker);
  }
  return run.result();
}

std::uint64_t scratch_space_in(const std::filesystem::path& folder) {
  std::error_code error;
  const std::uint64_t available = std::filesystem::space(folder, error).available;
  if (error) throw system_failure(folder.string(), "measure the free space", error.value());
  return available - std::min(available / 10, 1024 * MiB);
}

void check_scratch_space(const std::filesystem::path& folder, std::uint64_t bytes) {
  const std::uint64_t space = scratch_space_in(folder);
  if (bytes <= space) return;
  throw Error(ErrorKind::storage,
              fmt::format("{}: has room for {} of scratch, but {} is needed; free some space, or "
                          "lower the size",
                          folder.parent_path().string(), format_bytes(space), format_bytes(bytes)),
              ENOSPC);
}

Measurement measure_route(const File& file, Route route, const Region& memory,
                          const Workload& workload) {
  const auto request = [&](unsigned worker, Extent extent) {
    const Region own = memory.subrange(worker * worker_buffer_size(workload), extent.size);
    return transfer_once(file, route, workload.writes, own, extent.offset).routes;
  };
  return run_on_threads(workload, request, [&] {
    if (workload.writes) file.sync();
  });
}

std::optional<std::string> why_route_unavailable(const File& file, Route route, bool writes,
                                                 const Region& memory) {
  try {
    transfer_once(file, route, writes, memory.subrange(0, std::min(memory.size, file.size())), 0);
    return std::nullopt;
  } catch (const RequiredRouteError& error) {
    return message_and_fix(error.reason());  // what() also names the scratch file
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::route) throw;
    return error.what();
  }
}

}  // namespace headrace::tools::bench
