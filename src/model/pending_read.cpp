#include "model/pending_read.hpp"

#include <algorithm>

#include "model/matching.hpp"
#include "util/error.hpp"

namespace headrace::model {

PendingRead::PendingRead(const ReadContext& context, Selection selection,
                         std::vector<Tensor> targets, Stream stream)
    : context_(context) {
  // Slices of one tensor may share a checksum's block, so each goes in a different TensorRead.
  std::map<std::size_t, std::size_t> times_seen;
  std::map<std::pair<std::size_t, int>, DeviceTargets> groups;
  for (std::size_t i = 0; i < selection.size(); ++i) {
    const DeviceId device = targets.at(i).memory.device;
    check_fit(context.model, selection.results[i], targets[i]);
    DeviceTargets& group = groups[{times_seen[selection.subtensors[i].tensor]++, device.ordinal()}];
    group.device = device;
    group.selection.add(std::move(selection.subtensors[i]), std::move(selection.results[i]));
    group.targets.push_back(std::move(targets[i]));
  }
  for (auto& [key, group] : groups) {
    reads()
        .emplace_back(context_, std::move(group.selection), ReadDestination{group.device, stream})
        .start(std::move(group.targets));
  }
}

bool PendingRead::ends_within(std::chrono::milliseconds timeout) {
  const auto each = timeout / std::max<std::ptrdiff_t>(1, std::ssize(reads()));
  return std::ranges::all_of(reads(), [&](TensorRead& read) { return read.ends_within(each); });
}

void PendingRead::wait() {
  const auto scope = progress_scope(context_, 0);
  for (TensorRead& read : reads()) read.wait();
}

void PendingRead::cancel() {
  for (TensorRead& read : reads()) read.cancel();
}

std::list<TensorRead>& PendingRead::reads() {
  check_not_forked(context_.model, process_);
  return reads_.get();
}

void check_not_forked(const ModelReader& model, pid_t process) {
  if (process == process_id()) return;
  fail(ErrorKind::argument, "{}: a forked child cannot go on with its parent's reads",
       model.name());
}

}  // namespace headrace::model
