#include "scratch.hpp"

#include "arithmetic.hpp"
#include "fail.hpp"

namespace headrace::bench {
namespace {

Report move(const File& file, Route route, bool writes, const Region& memory,
            std::uint64_t offset) {
  const TransferOptions options{.stream = std::nullopt, .require = route, .will_wait = true};
  return (writes ? file.write(memory, offset, options) : file.read(memory, offset, options))
      .result();
}

}  // namespace

std::uint64_t room_in(const std::filesystem::path& folder) {
  std::error_code error;
  const std::uint64_t available = std::filesystem::space(folder, error).available;
  if (error) throw system_failure(folder.string(), "measure the free space", error.value());
  return available - std::min(available / 10, 1024 * MiB);
}

void check_room(const std::filesystem::path& folder, std::uint64_t bytes) {
  const std::uint64_t room = room_in(folder);
  if (bytes <= room) return;
  throw Error(ErrorKind::storage,
              fmt::format("{}: has room for {} of scratch, but {} is needed; free some space, or "
                          "lower the size",
                          folder.parent_path().string(), format_bytes(room), format_bytes(bytes)),
              ENOSPC);
}

Measurement measure_route(const File& file, Route route, const Region& memory,
                          const Workload& workload, const Poll& poll) {
  const auto request = [&](unsigned lane, Extent extent) {
    const Region own = memory.subrange(lane * lane_size(workload), extent.size);
    return move(file, route, workload.writes, own, extent.offset).routes;
  };
  return run_on_threads(workload, request, poll, [&] {
    if (workload.writes) file.sync();
  });
}

std::optional<std::string> route_refusal(const File& file, Route route, bool writes,
                                         const Region& memory) {
  try {
    move(file, route, writes, memory.subrange(0, std::min(memory.size, file.size())), 0);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::route) throw;
    // What comes before this names the scratch file.
    constexpr std::string_view lead = "is not available. ";
    const std::string_view text = error.what();
    const std::size_t at = text.rfind(lead);
    return std::string(at == std::string_view::npos ? text : text.substr(at + lead.size()));
  }
}

}  // namespace headrace::bench
