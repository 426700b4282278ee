#include "checkpoint/step_save.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/origin.hpp"
#include "checkpoint/ranks.hpp"
#include "checkpoint/save_job.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_sweep.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::checkpoint {
namespace {

constexpr const char* saver_key = "headrace.saver";

// Assigns the tensors from the largest down, each to the shard that is smallest so far.
std::vector<NewShard> split_evenly(const std::vector<SaveTensor>& tensors, std::size_t count) {
  std::vector<const SaveTensor*> by_size(tensors.size());
  std::iota(by_size.begin(), by_size.end(), tensors.data());
  std::ranges::stable_sort(by_size, std::greater(), [](auto* each) { return each->info.bytes(); });
  std::vector<NewShard> shards(count);
  std::vector<std::uint64_t> sizes(count);
  for (const SaveTensor* tensor : by_size) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += tensor->info.bytes();
    shards[static_cast<std::size_t>(smallest - sizes.begin())].tensors.push_back(tensor);
  }
  for (NewShard& shard : shards) std::ranges::sort(shard.tensors);
  return shards;
}

[[noreturn]] void fail_two_savers(std::uint64_t step) {
  fail(ErrorKind::argument,
       "another rank of this job has saved step {} too; give Checkpoints group= so that the ranks "
       "save together, or save from one rank only",
       step);
}

// The SaveFunction of a step.
struct StepWriter {
  void operator()(std::vector<SaveTensor> tensors, WriteContext context) const {
    *has_begun = true;
    context.codec = codec;
    std::map<std::string, std::uint64_t> captured_bytes;
    if (overlap) {
      std::ranges::copy(overlap->snapshot().wait(), std::back_inserter(tensors));
      captured_bytes = overlap->snapshot().bytes();
    }
    auto shards = split_evenly(tensors, std::max<std::size_t>(1, run.options.drives.size()));
    request.ranks.together([&] {
      if (request.ranks.rank > 0) return write_own(shards, "", context);
      commit_step(run, request.number, std::nullopt, context,
                  [&](NewStep& step) { coordinate(step, shards, context); });
    });
    const bool mirrors = run.mirror && request.ranks.rank == 0;
    if (!mirrors && !overlap) return;
    SaveQueue::get().set_epilogue([captured_bytes, mirrors, run = run, number = request.number,
                                   engine = engine](Report& report) {
      for (const auto& [place, bytes] : captured_bytes) report.snapshot[place] += bytes;
      if (mirrors) update_mirror(run, number, Runtime::of(engine), report);
    });
  }

  // Returns when every rank has written. Rank 0 passes the locations of all the ranks' shards, each
  // followed by a null character.
  void write_own(std::vector<NewShard>& shards, const std::string& locations,
                 const WriteContext& context) const {
    const RankGroup& ranks = request.ranks;
    const std::string from_first = ranks.share([&] { return locations; })[0];
    ranks.together([&] {
      const auto all = split(from_first, '\0');
      for (std::size_t i = 0; i < shards.size(); ++i) {
        shards[i].location =
            storage::Location::from_text(std::string(all.at(ranks.rank * shards.size() + i)));
        shards[i].metadata = request.file_metadata;
      }
      write_shards(shards, context);
      if (!overlap) return;
      for (const NewShard& shard : shards) overlap->check_unchanged(shard.location);
    });
  }

  void coordinate(NewStep& step, std::vector<NewShard>& own, const WriteContext& context) const {
    if (step.replaces) refuse_other_saver(step, context.storage());
    const auto& drives = run.options.drives;
    std::vector<WrittenFile> files(request.ranks.size * own.size());
    std::string locations;
    for (std::size_t i = 0; i < files.size(); ++i) {
      files[i].name = format::state_shards.name(step.generation, i + 1, files.size());
      const storage::Location target = step.folder / context.file_name(files[i].name);
      files[i].location = drives.empty()
                              ? step.commit.add_file(target)
                              : step.commit.add_file_on_drive(target, drives[i % drives.size()]);
      locations += files[i].location.text() + '\0';
    }
    try {
      write_own(own, locations, context);
    } catch (const SharedError&) {
      throw;
    } catch (...) {
      step.has_running_writers = request.ranks.size > 1;  // a rank was lost
      throw;
    }
    for (std::size_t i = 0; i < own.size(); ++i) {
      files[i].digest = own[i].digest;
      files[i].metadata = own[i].metadata;
      for (const SaveTensor* tensor : own[i].tensors) files[i].tiles.push_back(tensor->info);
    }
    read_headers(std::span(files).subspan(own.size()), context.storage());
    format::Manifest manifest = manifest_of(files, metadata);
    if (step.replaces)
      inherit_metric(manifest.metadata, run.folder, request.number, context.storage());
    publish(step, format::manifest_text(manifest, step.folder.redacted()));
  }

  void refuse_other_saver(const NewStep& step, storage::Backend& storage) const {
    if (request.saver.empty()) return;
    std::string other;
    try {
      other = read_manifest(step.folder, storage).metadata[saver_key];
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
    }
    const std::string job = request.saver.substr(0, request.saver.find(' ') + 1);
    if (other.starts_with(job) && other != request.saver) fail_two_savers(request.number);
  }

  void publish(const NewStep& step, const std::string& manifest) const {
    using IfExists = storage::Transaction::IfExists;
    // In a bucket, no lock has kept another rank from committing the step meanwhile.
    const bool must_be_first = !request.saver.empty() && !step.replaces;
    try {
      step.commit.publish_with_listing(step.folder / format::manifest_name, manifest,
                                       must_be_first ? IfExists::fail : IfExists::replace);
    } catch (const Error& error) {
      if (must_be_first && error.cause() == ErrorCause::already_exists)
        fail_two_savers(request.number);
      throw;
    }
  }

  Run run;
  StepRequest request;
  Engine engine;
  std::optional<Codec> codec;
  Metadata metadata;
  std::shared_ptr<Overlap> overlap;
  std::shared_ptr<bool> has_begun;
};

Save start_writer(const Run& run, StepRequest step, const std::map<std::string, Tensor>& tensors,
                  const SaveOptions& options, const std::shared_ptr<bool>& has_begun) {
  Metadata metadata = metadata_to_save(options);
  for (const char* key : {metric_key, ranks_key, saver_key, origin_key}) metadata.erase(key);
  if (step.metric) metadata[metric_key] = fmt::format("{}", *step.metric);
  if (step.ranks.size > 1) metadata[ranks_key] = std::to_string(step.ranks.size);
  if (const std::string origin = origin_of(run); !origin.empty()) metadata[origin_key] = origin;
  if (!step.saver.empty()) metadata[saver_key] = step.saver;

  std::vector<SaveTensor> sources = save_tensors_of(tensors, options.stream);
  const OverlapRequest asked = std::exchange(step.overlap, {});
  if (!asked.names.empty()) SaveQueue::get().wait_for_earlier(run.folder);  // it frees its snapshot
  std::shared_ptr<Overlap> overlap = Overlap::start(sources, asked.names, options);
  SaveOptions on_stream = options;
  if (overlap) {
    on_stream.stream = asked.side_stream();
    on_stream.codec.reset();  // a snapshot that encodes would block, so the writer does that
  }
  return start_save(run.folder, std::move(sources), on_stream,
                    StepWriter{run, std::move(step), engine::engine_or_shared(options.engine),
                               options.codec, std::move(metadata), std::move(overlap), has_begun});
}

}  // namespace

Save start_step_save(const Run& run, const StepRequest& step,
                     const std::map<std::string, Tensor>& tensors, const SaveOptions& options) {
  const auto has_begun = std::make_shared<bool>(false);
  try {
    return start_writer(run, step, tensors, options, has_begun);
  } catch (...) {
    if (*has_begun || step.ranks.size == 1) throw;
    // The other ranks have begun, and wait for a message that no thread of this rank would send.
    const auto scope = CancelScope::uninterruptible();
    SaveQueue::get().wait_for_earlier();
    step.ranks.together([] { throw; });
    throw;
  }
}

}  // namespace headrace::checkpoint
