#include "headrace/detail/parts.hpp"

#include <algorithm>
#include <list>

#include "fail.hpp"
#include "fill.hpp"
#include "load_into.hpp"

namespace headrace::detail {

struct OpenSource::State {
  State(const Source& source, LoadOptions its_options)
      : options(std::move(its_options)),
        engine(engine_or_shared(options.engine)),
        model(source, Runtime::of(engine), options) {
    model.describe(tally);
  }

  void add(Selection& selection, const Cutout& cutout) const {
    selection.add(model, model.index_of(cutout.result.name), cutout.box, cutout.result.dtype);
  }

  Tally tally;
  const LoadOptions options;
  const Engine engine;
  const Model model;
};

struct Filling::State {
  State(std::shared_ptr<OpenSource::State> its_source, std::shared_ptr<Allocator> allocator)
      : source(std::move(its_source)), options(source->options) {
    options.allocator = std::move(allocator);
  }

  FillContext context() const { return {source->model, options, source->tally}; }

  Fill& add(DeviceId device, Selection selection, Stream stream) {
    return fills().emplace_back(context(), Runtime::of(source->engine).pipeline(device),
                                std::move(selection), stream);
  }

  std::list<Fill>& fills() {
    if (process == process_id()) return own_fills.get();
    fail(ErrorKind::argument, "{}: a forked child cannot go on with its parent's reads",
         source->model.name());
  }

  const std::shared_ptr<OpenSource::State> source;
  LoadOptions options;
  const pid_t process = process_id();
  PerProcess<std::list<Fill>> own_fills;  // last, so that they drain first
};

namespace {

void append_cutouts(std::vector<Cutout>& cutouts, const Selection& selection) {
  const auto bound = [](std::uint64_t index) { return static_cast<std::int64_t>(index); };
  for (std::size_t i = 0; i < selection.parts.size(); ++i) {
    Cutout& cutout = cutouts.emplace_back(Cutout{selection.results[i]});
    const std::vector<Range>& ranges = selection.parts[i].ranges;
    for (const std::uint64_t size : cutout.result.shape) {
      const auto [start, count, step] = ranges.empty() ? Range{0, size} : ranges[cutout.box.size()];
      const std::uint64_t stop = count == 0 ? start : start + (count - 1) * step + 1;
      cutout.box.push_back({bound(start), bound(stop), bound(step)});
    }
  }
}

}  // namespace

bool Filling::ends_within(std::chrono::milliseconds patience) const {
  const auto share = patience / std::max<std::ptrdiff_t>(1, std::ssize(state_->fills()));
  return std::ranges::all_of(state_->fills(), [&](Fill& fill) { return fill.ends_within(share); });
}

void Filling::wait() const {
  for (Fill& fill : state_->fills()) fill.wait(progress_poll(state_->context(), 0));
}

void Filling::cancel() const {
  for (Fill& fill : state_->fills()) fill.cancel();
}

Tensor Filling::take(std::size_t cutout) const {
  Fill& fill = state_->fills().front();
  fill.wait(progress_poll(state_->context(), 0), cutout);
  return fill.take(cutout);
}

OpenSource::OpenSource(const Source& source, LoadOptions options)
    : state_(std::make_shared<State>(source, std::move(options))) {}

const std::vector<TensorInfo>& OpenSource::tensors() const { return state_->model.tensors(); }
Metadata OpenSource::metadata() const { return state_->model.metadata().value_or(Metadata()); }
std::uint32_t OpenSource::fingerprint() const { return state_->model.fingerprint(); }
Report OpenSource::report() const { return state_->tally.report(); }

std::vector<Cutout> OpenSource::select(const LoadOptions& options) const {
  check_cast_target(options.dtype);
  const Model& model = state_->model;
  std::vector<Cutout> cutouts;
  append_cutouts(cutouts,
                 headrace::select(model, NameFilter(model, options), options, options.dtype));
  return cutouts;
}

Matched OpenSource::match(const std::map<std::string, Tensor>& targets, const LoadOptions& options,
                          bool strict) const {
  const Model& model = state_->model;
  Matching matching = match_targets(model, targets, options, strict ? Leeway::none : Leeway::any);
  Matched matched{{}, std::move(matching.missing), std::move(matching.unexpected)};
  for (const auto& [ordinal, share] : matching.by_device)
    append_cutouts(matched.cutouts, share.selection);
  std::ranges::sort(matched.cutouts, {},
                    [&](auto& each) { return model.index_of(each.result.name); });
  return matched;
}

Report OpenSource::fill(const std::map<std::string, Tensor>& targets,
                        const LoadOptions& options) const {
  Tally tally;
  return fill_targets(targets, state_->model, tally, options, Leeway::unexpected);
}

Filling OpenSource::start(const std::vector<Cutout>& cutouts, const LoadOptions& options) const {
  Selection selection;
  for (const Cutout& cutout : cutouts) state_->add(selection, cutout);
  const auto filling = std::make_shared<Filling::State>(state_, options.allocator);
  filling->add(device_of(options), std::move(selection), options.stream).start(nullptr);
  return Filling(filling);
}

Filling OpenSource::start(const std::vector<Cutout>& cutouts, std::vector<Tensor> targets,
                          Stream stream) const {
  // Cutouts of one tensor may share a checksum's block, so they go in different fills.
  std::map<std::string_view, std::size_t> seen;
  std::map<std::pair<std::size_t, int>, Share> shares;
  for (std::size_t i = 0; i < cutouts.size(); ++i) {
    const DeviceId device = targets.at(i).memory.device;
    Share& share = shares[{seen[cutouts[i].result.name]++, device.ordinal()}];
    share.device = device;
    state_->add(share.selection, cutouts[i]);
    check_fit(state_->model, share.selection.results.back(), targets[i]);
    share.targets.push_back(std::move(targets[i]));
  }
  const auto filling = std::make_shared<Filling::State>(state_, nullptr);
  for (auto& [key, share] : shares) {
    filling->add(share.device, std::move(share.selection), stream)
        .start(std::move(share.targets), nullptr);
  }
  return Filling(filling);
}

}  // namespace headrace::detail
