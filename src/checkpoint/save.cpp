// Saving a model, as one file or as shards with an index.
#include "checkpoint/save.hpp"

#include <algorithm>

#include "checkpoint/commit.hpp"
#include "checkpoint/entry_files.hpp"
#include "checkpoint/save_job.hpp"
#include "checkpoint/snapshot.hpp"
#include "format/names.hpp"
#include "format/safetensors/new_header.hpp"
#include "format/shard_index.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

std::vector<NewShard> split_by_size(const std::vector<SaveTensor>& tensors, std::uint64_t max_size,
                                    const Metadata& metadata) {
  std::vector<NewShard> shards{{.metadata = metadata}};
  std::uint64_t size = 0;
  for (const SaveTensor& tensor : tensors) {
    if (size > 0 && size + tensor.info.bytes() > max_size && !tensor.pieces.empty()) {
      shards.push_back({.metadata = metadata});
      size = 0;
    }
    shards.back().tensors.push_back(&tensor);
    size += tensor.info.bytes();
  }
  return shards;
}

void save_one_file(const storage::Location& file, const Metadata& metadata,
                   const std::vector<SaveTensor>& tensors, const WriteContext& context) {
  if (context.storage().is_folder(file))
    throw Error(ErrorKind::storage, "it is a folder; name a file, or give max_shard_size", EISDIR);
  if (fs::is_other(model::local_status(file))) fail(ErrorKind::storage, "it is not a regular file");
  Commit commit(file.parent(), file.name(), context);
  auto shards = split_by_size(tensors, UINT64_MAX, metadata);
  shards[0].location = commit.add_file(file);
  write_shards(shards, context);
  commit.publish(Commit::group_of(file));
  make_entry_file(file, context);
}

// A folder, a pipe or a broken link may be named like a JSON file too. A file that cannot be read
// does count, and so fails the sweep.
bool is_regular_file(const storage::Location& location, storage::Backend& storage) {
  std::error_code ignored;
  return location.is_local() ? fs::is_regular_file(location.path(), ignored)
                             : !storage.is_folder(location);
}

// Marks as live the candidates that the text names. The text need not be valid JSON, since a
// damaged index can still be repaired.
void mark_named_shards(std::string_view text, SweepPlan& plan) {
  constexpr std::size_t max_name_size = 80;
  for (std::size_t at = 0;
       (at = text.find(format::model_shards.stem, at)) != std::string_view::npos; ++at) {
    const std::size_t size = text.substr(at, max_name_size).find(format::safetensors_extension);
    if (size == std::string_view::npos) continue;
    const std::string plain(text.substr(at, size + format::safetensors_extension.size()));
    for (const std::string& name : {plain, format::packed_name(plain)}) {
      if (plan.candidates.contains(name)) plan.live.insert(name);
    }
  }
}

// A user may have kept an earlier index under another name, so any JSON file can keep a shard live.
SweepPlan plan_model_sweep(const storage::Location& folder, storage::Backend& storage) {
  const auto names = storage.names_if_any(folder);
  SweepPlan plan{folder};
  for (const std::string& name : names) {
    if (format::model_shards.generation_of(name)) plan.candidates.insert(name);
  }
  for (const std::string& name : names) {
    if (plan.live.size() == plan.candidates.size()) break;
    if (lower_case(name).find(".json") == std::string::npos) continue;
    const bool is_index = name == format::usual_index_name;
    if (!is_index && !is_regular_file(folder / name, storage)) continue;
    const auto store = storage.open(folder / name, storage::Opening::immutable);
    if (!is_index && store->traits().size > format::max_index_size) continue;
    std::string text = model::read_listing(*store);
    if (is_utf16(text)) std::erase(text, '\0');
    mark_named_shards(text, plan);
  }
  return plan;
}

void write_sharded(const storage::Location& folder, std::vector<NewShard> shards,
                   std::uint64_t bytes, Commit& commit, const WriteContext& context) {
  const std::string generation = format::unique_token();
  const auto name_of = [&](std::size_t i) {
    return format::model_shards.name(generation, i + 1, shards.size());
  };
  for (std::size_t i = 0; i < shards.size(); ++i)
    shards[i].location = commit.add_file(folder / context.file_name(name_of(i)));
  write_shards(shards, context);
  format::ShardIndex index;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    auto& names = index[name_of(i)];
    for (const SaveTensor* tensor : shards[i].tensors) names.push_back(tensor->info.name);
  }
  commit.publish_with_listing(folder / format::usual_index_name, format::index_text(index, bytes));
  make_entry_file(folder / format::usual_index_name, context);
}

void save_sharded(const storage::Location& folder, std::uint64_t max_size, const Metadata& metadata,
                  const std::vector<SaveTensor>& tensors, const WriteContext& context) {
  storage::Backend& storage = context.storage();
  storage.check_not_shadowed(folder);
  storage.make_folders(folder);
  Commit commit(folder, format::usual_index_name, context);
  commit.run_between_sweeps([&] { commit.sweep(plan_model_sweep(folder, storage)); },
                            [&] {
                              write_sharded(folder, split_by_size(tensors, max_size, metadata),
                                            bytes_of(tensors), commit, context);
                            });
}

}  // namespace

// `destination` must be absolute. Throws for bad options.
SaveFunction model_save_function(const storage::Location& destination, const SaveOptions& options) {
  if (!options.max_shard_size)
    return std::bind_front(save_one_file, destination, metadata_to_save(options));
  if (options.max_shard_size == 0) fail(ErrorKind::argument, "max_shard_size must be positive");
  return std::bind_front(save_sharded, destination, *options.max_shard_size,
                         metadata_to_save(options));
}

namespace {

// `given` is the destination as the user wrote it, with any trailing slash.
std::vector<SaveTensor> model_tensors(const std::map<std::string, Tensor>& tensors,
                                      const storage::Location& given, const SaveOptions& options) {
  if (options.max_shard_size && tensors.empty())
    fail(ErrorKind::argument, "an index needs at least one tensor; leave max_shard_size out");
  if (!options.max_shard_size && given.names_folder()) {
    fail(ErrorKind::argument, "{}: names a folder; name a file, or give max_shard_size",
         given.redacted());
  }
  return save_tensors_of(tensors, options.stream);
}

}  // namespace

void save_texts(const std::map<std::string, std::string>& texts, const storage::Location& folder,
                const SaveOptions& options) {
  run_save(folder, {}, options, std::nullopt, [&](const auto&, const WriteContext& context) {
    for (const auto& [name, text] : texts)
      Commit(folder, name, context).write_text(folder / name, text);
  });
}

struct HeldSnapshot::State {
  State(std::vector<SaveTensor> tensors, const SaveOptions& options)
      : engine(engine::engine_or_shared(options.engine)),
        devices(devices_of(tensors)),
        snapshot(Runtime::of(engine), std::move(tensors), options.stream, options.codec,
                 report_builder) {}

  const pid_t process = process_id();
  const Engine engine;
  const std::string devices;
  engine::ReportBuilder report_builder;
  Snapshot snapshot;
};

HeldSnapshot::HeldSnapshot(const std::map<std::string, Tensor>& tensors, const SaveOptions& options)
    : state_(std::make_unique<State>(save_tensors_of(tensors, options.stream), options)) {}

HeldSnapshot::~HeldSnapshot() {
  // NOLINTNEXTLINE(bugprone-unused-return-value): a forked child cannot wait for the copies
  if (state_->process != process_id()) static_cast<void>(state_.release());
}

bool HeldSnapshot::is_whole() const { return state_->snapshot.is_whole(); }

Report HeldSnapshot::save(const std::map<std::string, std::string>& keys,
                          const storage::Location& file, const SaveOptions& options) {
  const std::vector<SaveTensor>& all = state_->snapshot.wait();
  const auto key_of = [](const SaveTensor& tensor) -> const auto& { return tensor.info.name; };
  std::vector<SaveTensor> chosen;
  for (const auto& [name, key] : keys) {
    const auto found = std::ranges::lower_bound(all, key, {}, key_of);
    if (found == all.end() || key_of(*found) != key) {
      fail(ErrorKind::argument,
           "tensor {} was not in the state when that was staged; a planner that makes new tensors "
           "needs another stager",
           quote(name));
    }
    chosen.emplace_back(*found).info.name = name;
    format::safetensors::check_storable(chosen.back().info);
  }
  const storage::Location destination = file.absolute();
  Report report = run_save(destination, chosen, options, std::nullopt,
                           model_save_function(destination, options));
  report.merge(state_->report_builder.report(), Report::Merge::same_bytes);
  report.device = state_->devices;
  report.snapshot = state_->snapshot.bytes();
  return report;
}

}  // namespace headrace::checkpoint

namespace headrace {

Report save(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
            const SaveOptions& options) {
  const storage::Location given = storage::Location::parse(path);
  const storage::Location destination = given.absolute();
  return checkpoint::run_save(destination, checkpoint::model_tensors(tensors, given, options),
                              options, options.stream,
                              checkpoint::model_save_function(destination, options));
}

Save save_async(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
                const SaveOptions& options) {
  const storage::Location given = storage::Location::parse(path);
  const storage::Location destination = given.absolute();
  return checkpoint::start_save(destination, checkpoint::model_tensors(tensors, given, options),
                                options, checkpoint::model_save_function(destination, options));
}

}  // namespace headrace
