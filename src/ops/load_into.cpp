#include "load_into.hpp"

#include <list>

#include "fill.hpp"
#include "one_stream.hpp"

namespace headrace {
Report fill_targets(const std::map<std::string, Tensor>& targets, const Model& model, Tally& tally,
                    const LoadOptions& options, Leeway leeway) {
  const Engine engine = engine_or_shared(options.engine);
  model.describe(tally);
  Matching matching = match_targets(model, targets, options, leeway);
  check_one_stream(matching.by_device, options.stream, "targets");

  const FillContext context{model, options, tally};
  std::list<Fill> fills;
  std::uint64_t total = 0;
  for (auto& [ordinal, share] : matching.by_device) {
    total += share.selection.bytes();
    fills.emplace_back(context, Runtime::of(engine).pipeline(share.device),
                       std::move(share.selection), options.stream);
  }
  const auto poll = progress_poll(context, total);
  auto next = fills.begin();
  for (auto& [ordinal, share] : matching.by_device) next++->start(std::move(share.targets), poll);
  for (Fill& fill : fills) fill.wait(poll);

  Report report = tally.report();
  report.storage_bytes += matching.compared_bytes;
  report.missing = std::move(matching.missing);
  report.unexpected = std::move(matching.unexpected);
  return report;
}

Report load_into(const std::map<std::string, Tensor>& targets, const Source& source,
                 const LoadOptions& options, bool strict) try {
  Tally tally;
  const Model model(source, Runtime::of(engine_or_shared(options.engine)), options);
  return fill_targets(targets, model, tally, options, strict ? Leeway::none : Leeway::any);
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

}  // namespace headrace
