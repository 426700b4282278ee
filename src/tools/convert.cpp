#include "tools/convert.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "checkpoint/save_job.hpp"
#include "format/format.hpp"
#include "format/gguf/gguf.hpp"
#include "format/safetensors/new_header.hpp"
#include "model/folder.hpp"
#include "model/tensor_read.hpp"
#include "tools/copy/copy_plan.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::tools {
namespace {

using checkpoint::FedBytes;
using WriteBatch = std::function<void(std::vector<FedBytes>)>;

constexpr std::uint64_t convert_batch_bytes = 32 * MiB;
constexpr std::size_t convert_batch_tensors = 4096;

// Reads tensors in the order in which they are written, and hands them on a batch at a time.
class BatchReader {
 public:
  BatchReader(const model::ModelReader& model, const WriteBatch& write)
      : model_(model), write_(write) {}

  // `stored` numbers the tensor in the model, and `written` in the new file.
  void add(std::size_t stored, std::size_t written, const TensorInfo& result) {
    if (result.bytes() == 0) return;
    if (!added_.insert(stored).second) flush();  // a read may have each tensor only once
    next_ = {.tensor = written};
    add_slices(stored, result, {}, 8 * result.bytes());
  }

  void flush() {
    if (batch_.empty()) return;
    const LoadOptions options;
    model::TensorRead read({model_, options, model_.report_builder()},
                           std::exchange(selection_, {}), {});
    read.start();
    read.wait();
    for (std::size_t i = 0; i < batch_.size(); ++i)
      batch_[i].memory = read.take(i).memory.subrange(0, read.selection().results[i].bytes());
    bytes_ = 0;
    write_(std::exchange(batch_, {}));
  }

 private:
  // Adds the elements that `slices` select, which take `bits`. If they are too many for a batch,
  // they are cut along the next dimension.
  void add_slices(std::size_t stored, const TensorInfo& result, std::vector<Slice> slices,
                  std::uint64_t bits) {
    if (bits <= 8 * convert_batch_bytes) return append(stored, slices, bits / 8);
    const std::uint64_t size = result.shape[slices.size()];
    const std::uint64_t bits_each = bits / size;
    // Elements of less than a byte are cut in fours, which end on a byte.
    const std::uint64_t step = std::max<std::uint64_t>(
        1, align_down(8 * convert_batch_bytes / bits_each, bits_each < 8 ? 4 : 1));
    slices.emplace_back();
    for (std::uint64_t first = 0; first < size; first += step) {
      const std::uint64_t count = std::min(step, size - first);
      slices.back() = {static_cast<std::int64_t>(first), static_cast<std::int64_t>(first + count)};
      add_slices(stored, result, slices, count * bits_each);
      flush();  // a read may have each tensor only once
    }
  }

  void append(std::size_t stored, std::span<const Slice> slices, std::uint64_t bytes) {
    if (bytes_ + bytes > convert_batch_bytes || batch_.size() == convert_batch_tensors) flush();
    selection_.add(model_, stored, slices, model_.options().dtype);
    batch_.push_back(next_);
    next_.offset += bytes;
    bytes_ += bytes;
  }

  const model::ModelReader& model_;
  const WriteBatch& write_;
  model::Selection selection_;
  std::vector<FedBytes> batch_;  // one for each item of the selection
  std::uint64_t bytes_ = 0;
  FedBytes next_;
  std::set<std::size_t> added_;
};

// The new files' tensors and metadata.
struct ConvertPlan {
  std::vector<checkpoint::SaveTensor> tensors;
  std::map<std::string, std::size_t> stored;  ///< By its new name, a tensor's number in the model.
  Metadata metadata;
};

// Each new name, after the index of its tensor in the selection.
std::vector<std::pair<std::size_t, std::string>> names_to_write(const model::Selection& selection,
                                                                const ConvertOptions& options) {
  std::vector<std::pair<std::size_t, std::string>> names;
  for (std::size_t i = 0; i < selection.size(); ++i) {
    const auto [first, last] = options.new_names.equal_range(selection.results[i].name);
    if (first == last) names.emplace_back(i, selection.results[i].name);
    for (auto each = first; each != last; ++each) names.emplace_back(i, each->second);
  }
  return names;
}

ConvertPlan plan_conversion(const model::ModelReader& model, const ConvertOptions& options) {
  const LoadOptions& load = options.load;
  const model::Selection selection =
      model::select_tensors(model, model::NameFilter(model, load), load, load.dtype);
  if (selection.size() == 0) fail(ErrorKind::format, "{}: holds no tensor", model.name());
  // transformers before version 5 refuses a file without this key.
  const Metadata source_metadata = model.metadata().value_or(Metadata{{"format", "pt"}});
  ConvertPlan plan{.metadata = options.metadata.value_or(source_metadata)};
  const std::string type_key(format::gguf::tensor_type_prefix);
  std::erase_if(plan.metadata,
                [&](const auto& entry) { return entry.first.starts_with(type_key); });

  // A prefix that is a whole part of a name takes its dot along.
  std::string prefix = options.prefix;
  const auto has_dot = [&](const TensorInfo& info) { return info.name.starts_with(prefix + '.'); };
  if (!prefix.empty() && std::ranges::any_of(selection.results, has_dot)) prefix += '.';

  bool has_prefix = false;
  for (const auto& [i, name] : names_to_write(selection, options)) {
    TensorInfo info = selection.results[i];
    const auto type = source_metadata.find(type_key + info.name);
    info.name = name;
    if (info.name.starts_with(prefix)) {
      info.name.erase(0, prefix.size());
      has_prefix = true;
    }
    if (type != source_metadata.end()) plan.metadata[type_key + info.name] = type->second;
    format::safetensors::check_storable(info);
    if (!plan.stored.emplace(info.name, selection.subtensors[i].tensor).second)
      fail(ErrorKind::argument, "two tensors would be named {}", quote(info.name));
    checkpoint::SaveTensor& tensor = plan.tensors.emplace_back(checkpoint::SaveTensor{info});
    if (info.bytes() > 0) tensor.pieces.push_back({.count = info.bytes()});
  }
  if (!has_prefix) {
    fail(ErrorKind::argument, "{}: no tensor's name starts with {}", model.name(),
         quote(options.prefix));
  }
  return plan;
}

// A save replaces the file that it names. Shards, or the usual name, also replace the safetensors
// model of their folder.
void refuse_replacing_source(const model::ModelReader& model, const storage::Location& out,
                             bool is_sharded) {
  const storage::Location folder = (is_sharded ? out : out.parent()).canonical();
  const bool replaces_model = is_sharded || out.name() == format::usual_model_name;
  for (const model::Shard* shard : model.shards()) {
    const storage::Location file = storage::Location::from_text(shard->name()).absolute();
    if (file.canonical() == out.canonical() ||
        (replaces_model && shard->data_start && file.parent().canonical() == folder)) {
      fail(ErrorKind::argument, "{}: would be replaced by its own conversion; write elsewhere",
           shard->name());
    }
  }
}

void refuse_other_format(const storage::Location& out) {
  const std::string name = lower_case(out.name());
  const auto is_extension = [&](std::string_view each) { return name.ends_with(each); };
  const std::array others{".bin", ".npy", ".npz", ".h5", ".onnx", ".msgpack", ".json"};
  if (!format::is_safetensors_name(name) &&
      (format::is_model_file_name(name) || std::ranges::any_of(others, is_extension))) {
    fail(ErrorKind::argument,
         "{}: is named for another format, but convert writes only safetensors; end the name in {}",
         out.redacted(), format::safetensors_extension);
  }
}

}  // namespace

copy::CopyResult convert(const Source& source, const storage::Location& destination,
                         const ConvertOptions& options) {
  destination.check_writable();
  model::check_cast_target(options.load.dtype);
  const model::ModelReader model(source, options.load);
  const ConvertPlan plan = plan_conversion(model, options);

  storage::Backend& storage = model.runtime().storage();
  storage::Location out = destination.absolute();
  if (!options.max_shard_size && copy::takes_file_inside(destination, storage))
    out = out / format::usual_model_name;
  refuse_replacing_source(model, out, options.max_shard_size.has_value());
  if (!options.max_shard_size) refuse_other_format(out);
  storage.make_folders(out.parent());

  const SaveOptions save{.metadata = plan.metadata,
                         .max_shard_size = options.max_shard_size,
                         .progress = options.load.progress};
  const checkpoint::SaveFunction write_model = checkpoint::model_save_function(out, save);
  copy::CopyResult result;
  const auto feed = [&](std::span<const checkpoint::SaveTensor* const> tensors,
                        const WriteBatch& write) {
    BatchReader reader(model, write);
    for (std::size_t i = 0; i < tensors.size(); ++i)
      reader.add(plan.stored.at(tensors[i]->info.name), i, tensors[i]->info);
    reader.flush();
    ++result.files;
  };
  result.report = checkpoint::run_save(out, plan.tensors, save, std::nullopt,
                                       [&](const auto& tensors, checkpoint::WriteContext context) {
                                         context.feed = feed;
                                         write_model(tensors, context);
                                       });
  result.report.merge(model.report(), Report::Merge::same_bytes);
  return result;
}

}  // namespace headrace::tools
