#include <algorithm>

#include "durable.hpp"
#include "fail.hpp"
#include "headrace/detail/saving.hpp"
#include "new_header.hpp"
#include "save.hpp"
#include "save_queue.hpp"
#include "snapshot.hpp"

namespace headrace::detail {

struct Staged::State {
  State(std::vector<Outgoing> tensors, const SaveOptions& options)
      : engine(engine_or_shared(options.engine)),
        devices(devices_of(tensors)),
        snapshot(Runtime::of(engine), std::move(tensors), options.stream, tally, [&] {
          return SaveQueue::get().wait_for_oldest(0, progress_poll(options, tally, 0));
        }) {}

  const pid_t process = process_id();
  const Engine engine;
  const std::string devices;
  Tally tally;
  Snapshot snapshot;
};

Staged::Staged(const std::map<std::string, Tensor>& tensors, const SaveOptions& options)
    : state_(std::make_unique<State>(outgoing_of(tensors, options.stream), options)) {}
Staged::Staged(Staged&&) noexcept = default;
Staged& Staged::operator=(Staged&&) noexcept = default;

Staged::~Staged() {
  // NOLINTNEXTLINE(bugprone-unused-return-value): a forked child cannot wait for the copies
  if (state_ && state_->process != process_id()) static_cast<void>(state_.release());
}

bool Staged::is_whole() const { return state_->snapshot.is_whole(); }

Report Staged::save(const std::map<std::string, std::string>& keys,
                    const std::filesystem::path& path, const SaveOptions& options) {
  const std::vector<Outgoing>& all = state_->snapshot.wait();
  const auto key_of = [](const Outgoing& tensor) -> const auto& { return tensor.info.name; };
  std::vector<Outgoing> chosen;
  for (const auto& [name, key] : keys) {
    const auto found = std::ranges::lower_bound(all, key, {}, key_of);
    if (found == all.end() || key_of(*found) != key) {
      fail(ErrorKind::argument,
           "tensor {} was not in the state when that was staged; a planner that makes new tensors "
           "needs another stager",
           quote(name));
    }
    chosen.emplace_back(*found).info.name = name;
    check_storable(chosen.back().info);
  }
  const auto subject = anchored(path);
  Report report =
      publish_now(subject, chosen, options, std::nullopt, model_publisher(subject, options));
  add_new(report.fallbacks, state_->tally.report().fallbacks);
  report.device = state_->devices;
  report.snapshot = state_->snapshot.bytes();
  return report;
}

}  // namespace headrace::detail
