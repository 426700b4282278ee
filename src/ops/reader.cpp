#include "headrace/reader.hpp"

#include "convert.hpp"
#include "read_ahead.hpp"

namespace headrace {

struct Reader::State {
  // A forked child must not wait for reads that only its parent is making.
  struct Activity {
    Tally tally;
    std::once_flag started;
    std::optional<ReadAhead> read_ahead;
  };

  State(const Source& source, LoadOptions load_options)
      : options(std::move(load_options)),
        engine(engine_or_shared(options.engine)),
        model(source, Runtime::of(engine), options),
        device(device_of(options)) {
    check_cast_target(options.dtype);
    for (const Shard* shard : model.shards()) files.emplace_back(shard->name());
  }

  FillContext context() { return {model, options, activity.get().tally}; }

  Selection select_whole(std::span<const std::size_t> tensors) const {
    Selection selection;
    for (const std::size_t tensor : tensors) selection.add(model, tensor, {}, options.dtype);
    return selection;
  }

  std::shared_ptr<Fill> start(Selection selection, Stream stream) {
    auto fill = std::make_shared<Fill>(context(), Runtime::of(engine).pipeline(device),
                                       std::move(selection), stream);
    fill->start(nullptr);
    return fill;
  }

  Tensor finish(Fill& fill, std::size_t part) {
    fill.wait(progress_poll(context(), 0), part);
    return fill.take(part);
  }

  ReadAhead& read_ahead() {
    Activity& mine = activity.get();
    std::call_once(mine.started, [&] {
      std::vector<std::uint64_t> sizes(model.tensors().size());
      for (std::size_t tensor = 0; tensor < sizes.size(); ++tensor) {
        sizes[tensor] = select_whole({&tensor, 1}).bytes();
      }
      const Sizing& sizing = Runtime::of(engine).pipeline(device).sizing();
      const std::uint64_t other_scratch = (2 + sizing.device_slots) * sizing.slot_size;
      mine.read_ahead.emplace(model, std::move(sizes),
                              Runtime::of(engine).settings().scratch_budget - other_scratch,
                              Runtime::of(engine).read_ahead_bytes(device),
                              [this](std::span<const std::size_t> tensors, Stream stream) {
                                return start(select_whole(tensors), stream);
                              });
    });
    return *mine.read_ahead;
  }

  const LoadOptions options;
  const Engine engine;
  const Model model;
  const DeviceId device;
  std::vector<std::filesystem::path> files;
  PerProcess<Activity> activity;  // last, so that its reads drain first
};

Reader::Reader(const Source& source, LoadOptions options)
    : state_(std::make_unique<State>(source, std::move(options))) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const std::vector<std::filesystem::path>& Reader::files() const { return state_->files; }
const std::vector<TensorInfo>& Reader::tensors() const { return state_->model.tensors(); }
const TensorInfo& Reader::info(std::string_view name) const {
  return tensors()[state_->model.index_of(name)];
}
const std::optional<Metadata>& Reader::metadata() const { return state_->model.metadata(); }

Report Reader::report() const {
  Tally& tally = state_->context().tally;
  state_->model.describe(tally);
  return tally.report();
}

Tensor Reader::get_tensor(std::string_view name, Stream stream) {
  return get_slice(name, {}, stream);
}

Tensor Reader::get_slice(std::string_view name, const std::vector<Slice>& slices, Stream stream) {
  const std::size_t tensor = state_->model.index_of(name);
  Selection selection;
  selection.add(state_->model, tensor, slices, state_->options.dtype);
  if (selection.parts[0].ranges.empty()) {
    const auto claim = state_->read_ahead().claim(tensor, stream);
    try {
      return state_->finish(*claim.fill, claim.part);
    } catch (const Error&) {
      // An early fill holds other tensors too, and the fault may lie with one of those.
      if (!claim.was_early) throw;
    }
  }
  return state_->finish(*state_->start(std::move(selection), stream), 0);
}

}  // namespace headrace
