#include "headrace/load.hpp"

#include "fill.hpp"

namespace headrace {

Loaded load(const Source& source, const LoadOptions& options) try {
  Tally tally;
  check_cast_target(options.dtype);
  const Engine engine = engine_or_shared(options.engine);
  const Model model(source, Runtime::of(engine), options);
  model.describe(tally);
  const FillContext context{model, options, tally};
  Fill fill(context, Runtime::of(engine).pipeline(device_of(options)),
            select(model, NameFilter(model, options), options, options.dtype), options.stream);
  fill.check_room();
  const auto poll = progress_poll(context, fill.selection().bytes());
  fill.start(poll);
  fill.wait(poll);

  Loaded loaded;
  const auto& results = fill.selection().results;
  for (std::size_t i = 0; i < results.size(); ++i) {
    loaded.tensors.emplace_hint(loaded.tensors.end(), results[i].name, fill.take(i));
  }
  loaded.metadata = model.metadata().value_or(Metadata());
  loaded.report = tally.report();
  return loaded;
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

}  // namespace headrace
