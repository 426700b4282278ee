// The public Reader, which is a ModelReader with a TensorPrefetcher.
#include "headrace/reader.hpp"

#include "model/prefetch.hpp"

namespace headrace {

struct Reader::State {
  struct LazyPrefetcher {
    std::once_flag is_made;
    std::optional<model::TensorPrefetcher> value;
  };

  State(const Source& source, const LoadOptions& options)
      : model(source, options), destination(model::destination_of(options)) {
    model::check_cast_target(options.dtype);
    for (const model::Shard* shard : model.shards()) files.emplace_back(shard->name());
  }

  model::TensorPrefetcher& prefetcher() {
    LazyPrefetcher& lazy = own_prefetcher.get();
    std::call_once(lazy.is_made, [&] { lazy.value.emplace(model, destination.device); });
    return *lazy.value;
  }

  const model::ModelReader model;
  const model::ReadDestination destination;
  std::vector<std::filesystem::path> files;
  // A forked child must not wait for reads that only its parent is making. This is the last member,
  // so that its reads drain first.
  PerProcess<LazyPrefetcher> own_prefetcher;
};

Reader::Reader(const Source& source, const LoadOptions& options)
    : state_(std::make_unique<State>(source, options)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const std::vector<std::filesystem::path>& Reader::files() const { return state_->files; }
const std::vector<TensorInfo>& Reader::tensors() const { return state_->model.tensors(); }
const TensorInfo& Reader::info(std::string_view name) const {
  state_->model.refuse_unreadable(name);
  return tensors()[state_->model.index_of(name)];
}
const std::optional<Metadata>& Reader::metadata() const { return state_->model.metadata(); }
const model::ModelReader& Reader::model() const { return state_->model; }
Report Reader::report() const { return state_->model.report(); }

Tensor Reader::get_tensor(std::string_view name, Stream stream) {
  return get_slice(name, {}, stream);
}

Tensor Reader::get_slice(std::string_view name, const std::vector<Slice>& slices, Stream stream) {
  const model::ModelReader& model = state_->model;
  const std::size_t tensor = model.index_of(name);
  model::Selection selection;
  selection.add(model, tensor, slices, model.options().dtype);
  model::ReadDestination destination = state_->destination;
  destination.stream = stream;
  const bool is_whole = selection.subtensors[0].ranges.empty();
  return is_whole ? state_->prefetcher().take(tensor, destination)
                  : model::read_tensor(model, std::move(selection), destination);
}

}  // namespace headrace
