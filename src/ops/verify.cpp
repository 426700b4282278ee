#include "verify.hpp"

#include <deque>

#include "check.hpp"
#include "fill.hpp"

namespace headrace {

Report verify_model(const Model& model, Runtime& runtime, const LoadOptions& options) {
  Tally tally;
  model.open_all();
  model.describe(tally);
  std::deque<Check> checks;
  PiecesByShard pieces;
  std::uint64_t total = 0;
  for (const Shard* shard : model.shards()) {
    for (std::size_t i = 0; i < shard->entries.size(); ++i) {
      const auto [offset, size] = shard->entries[i].extent;
      if (size == 0) continue;
      Piece& piece = pieces.of(*shard).emplace_back(Piece{.origin = offset, .count = size});
      if (shard->checksums)
        piece.sums = &checks.emplace_back(*shard, i, shard->entries[i].info.name);
      total += size;
    }
  }
  Transfer transfer(runtime.pipeline(DeviceId()), tally,
                    {.require = options.require,
                     .only_checks = true,
                     .caches_all = options.require == Route::cached});
  for (const Shard* shard : pieces.shards()) transfer.admit(*shard->store, shard->frames.get());
  pieces.start(transfer);
  transfer.wait(progress_poll({model, options, tally}, total));
  for (const Check& check : checks) check.check_settled();
  return tally.report();
}

Report verify(const Source& source, const LoadOptions& options) try {
  LoadOptions insisting = options;
  insisting.verify = Verify::always;
  const Engine engine = engine_or_shared(options.engine);
  return verify_model(Model(source, Runtime::of(engine), insisting), Runtime::of(engine), options);
} catch (const std::bad_alloc&) {
  throw out_of_memory_for(source);
}

}  // namespace headrace
