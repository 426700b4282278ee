#include "dataset/cursor.hpp"

#include <algorithm>
#include <cstdlib>

#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

constexpr std::uint64_t state_version = 3;

// The rank and world size from the environment. A launcher that sets only WORLD_SIZE, as Lightning
// does, creates a process group before the first pass, which then calls `set_group`.
GroupMember launcher_group() {
  const char* const rank = std::getenv("RANK");
  const char* const size = std::getenv("WORLD_SIZE");
  if (rank == nullptr || size == nullptr || trim(rank).empty() || trim(size).empty()) return {};
  const auto number = parse_number<std::int64_t>(trim(rank));
  const auto count = parse_number<std::int64_t>(trim(size));
  // Scripts write -1 for "not distributed".
  if (number && count && (*number == -1 || *count == 1)) return {};
  if (!number || !count || *number < 0 || *number >= *count) {
    fail(ErrorKind::argument,
         "the environment has RANK {} and WORLD_SIZE {}, which name no rank; correct them, or give "
         "rank and world_size",
         quote(rank), quote(size));
  }
  return {static_cast<std::uint64_t>(*number), static_cast<std::uint64_t>(*count)};
}

bool needs_group(const DatasetOptions& options) {
  return !options.world_size || (!options.rank && *options.world_size > 1);
}

std::uint64_t records_in(std::uint64_t bytes, const Catalog& catalog) {
  return std::max<std::uint64_t>(1, bytes / catalog.record_bytes());
}

// A budget must hold two windows, so a tight budget halves the default.
std::uint64_t window_bytes_for(const DatasetOptions& options) {
  const bool is_tight = options.memory_budget.value_or(UINT64_MAX) < 2 * default_window_bytes;
  return default_window_bytes / (is_tight ? 2 : 1);
}

std::uint64_t entry_of(const DatasetState& state, const std::string& key) {
  const auto found = state.find(key);
  if (found == state.end()) fail(ErrorKind::argument, "the dataset's state lacks '{}'", key);
  return found->second;
}

// The key of an entry that each span of a state has: "end", "end_1", "end_2" and so on.
std::string span_key(std::string_view name, std::size_t number) {
  return number == 0 ? std::string(name) : fmt::format("{}_{}", name, number);
}

// The start of the keys of a state that describe one Resize.
std::string resize_prefix(std::size_t number) { return fmt::format("resize_{}_", number + 1); }

void add_spans(DatasetState& state, const std::string& prefix, const Spans& spans) {
  for (std::size_t i = 0; i < spans.size(); ++i) {
    state.insert({{span_key(prefix + "epoch", i), spans[i].epoch},
                  {span_key(prefix + "position", i), spans[i].first},
                  {span_key(prefix + "end", i), spans[i].end}});
  }
}

// The spans that have an end. A state that was saved without workers has none.
Spans listed_spans(const DatasetState& state, const std::string& prefix) {
  Spans spans;
  for (std::size_t i = 0; state.contains(span_key(prefix + "end", i)); ++i) {
    spans.push_back({entry_of(state, span_key(prefix + "epoch", i)),
                     entry_of(state, span_key(prefix + "position", i)),
                     state.at(span_key(prefix + "end", i))});
  }
  return spans;
}

void check_span(const Span& span, std::uint64_t share_size) {
  if (span.first > span.end || span.end > share_size)
    fail(ErrorKind::argument, "the state's position {} is past the end of an epoch", span.first);
}

void add_sizes(DatasetState& state, const std::string& prefix, const OrderConfig& config) {
  state.insert({{prefix + "world_size", config.world_size},
                {prefix + "shuffle", static_cast<std::uint64_t>(config.shuffle)},
                {prefix + "block_records", config.block},
                {prefix + "window_records", Order(config, 0).windows().window}});
}

// `config` with the values that `add_sizes` has saved. Whether it shuffles stays as it is.
OrderConfig with_sizes(OrderConfig config, const DatasetState& state, const std::string& prefix) {
  const auto count = [&](const char* key) {
    return std::max<std::uint64_t>(1, entry_of(state, prefix + key));
  };
  config.world_size = count("world_size");
  if (config.shuffle == Shuffle::none) return config;
  const bool is_random = count("shuffle") == static_cast<unsigned>(Shuffle::random_blocks);
  config.shuffle = is_random ? Shuffle::random_blocks : Shuffle::stratified;
  config.block = count("block_records");
  config.window = count("window_records");
  return config;
}

[[noreturn]] void fail_other_order(std::string_view differences) {
  fail(ErrorKind::mismatch,
       "the state is of another order of records: {}give the same shards and arguments, or "
       "leave the dataset out of what is restored, and begin an epoch with set_epoch",
       differences);
}

}  // namespace

Cursor::Cursor(const DatasetConfig& config)
    : config_(&config),
      group_(needs_group(config.options) ? launcher_group() : GroupMember()),
      world_size_(config.options.world_size.value_or(group_.count)) {
  check_world();
}

void Cursor::check_world() const {
  if (config_->largest_batch > config_->batch && world_size_ > 1) {
    fail(ErrorKind::argument,
         "a range of batch sizes needs world_size 1, as ranks would get different numbers of "
         "batches");
  }
  config_->ring_capacity(Order(order_config(), 0));
}

std::uint64_t Cursor::rank() const {
  const std::uint64_t size = world_size_;
  const auto given = config_->options.rank;
  if (given) check_rank(*given, size);
  if (given || size == 1) return given.value_or(0);
  if (size == group_.count) return group_.number;
  fail(ErrorKind::argument,
       "give a rank, as world_size {} is not that of the process group or the launcher", size);
}

OrderConfig Cursor::order_config(std::uint64_t rank) const {
  const DatasetOptions& options = config_->options;
  const Catalog& catalog = config_->catalog;
  OrderConfig config{config_->records, rank, world_size_};
  if (!options.shuffle) return config;
  config.shuffle = saved_ ? saved_->shuffle : Shuffle::stratified;
  config.seed = options.seed;
  const bool keeps_window = saved_ && !options.shuffle_window_bytes;
  config.window =
      keeps_window
          ? saved_->window
          : records_in(options.shuffle_window_bytes.value_or(window_bytes_for(options)), catalog);
  config.block = saved_ && !options.shuffle_block_bytes
                     ? saved_->block
                     : block_records(config, catalog.record_bytes(), catalog.is_remote(),
                                     options.shuffle_block_bytes);
  // Single records come in a random order already.
  if (config.block == 1 && !saved_ && !options.shuffle_window_bytes) config.window = 1;
  return config;
}

Order Cursor::order_of(OrderConfig config, std::uint64_t epoch,
                       std::span<const Resize> resizes) const {
  if (resizes.empty() || resizes.back().spans.back().epoch != epoch) {
    const auto& sources = config_->mixture;
    return {config, epoch,
            sources.empty() ? nullptr : std::make_shared<Mixture>(sources, config, epoch)};
  }
  const auto& [earlier, spans] = resizes.back();
  std::vector<Remainder::Part> parts;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const bool is_known = i > 0 && spans[i].epoch == spans[i - 1].epoch;
    parts.push_back({is_known
                         ? parts.back().order
                         : order_of(earlier, spans[i].epoch, resizes.first(resizes.size() - 1)),
                     spans[i].first, spans[i].end});
    check_span(spans[i], parts.back().order.size());
  }
  auto remainder = std::make_shared<Remainder>(std::move(parts));
  config.window = Order(config, 0).windows().window;  // as a state has it
  config.records = remainder->size();
  if (config.shuffle != Shuffle::none) config.shuffle = Shuffle::random_blocks;
  return {config, epoch, std::move(remainder)};
}

std::uint64_t Cursor::share_size(std::uint64_t epoch) const {
  return order_of(order_config(), epoch, resizes_).size();
}

// The position at which the last batch of a share ends, if the first batch begins at `first`.
std::uint64_t Cursor::end_of_share(std::uint64_t size, std::uint64_t first) const {
  const bool is_cut = config_->options.drop_last && config_->largest_batch == config_->batch;
  return size - (is_cut && first < size ? (size - first) % config_->batch : 0);
}

std::uint64_t Cursor::batches() const {
  return align_up(end_of_share(config_->records / world_size_, 0), config_->batch) / config_->batch;
}

// What remains to be delivered from `state` on. Throws if a span is not within the rank's share.
Spans Cursor::spans_in(const DatasetState& state) const {
  Spans spans = listed_spans(state, "");
  if (spans.empty()) {
    const std::uint64_t epoch = entry_of(state, "epoch");
    const std::uint64_t first = entry_of(state, "position");
    spans.push_back({epoch, first, end_of_share(share_size(epoch), first)});
  }
  for (const Span& span : spans) check_span(span, share_size(span.epoch));
  return spans;
}

std::vector<Resize> Cursor::resizes_in(const DatasetState& state) const {
  std::vector<Resize> resizes;
  for (std::string prefix; state.contains((prefix = resize_prefix(resizes.size())) + "end");)
    resizes.push_back({with_sizes(order_config(), state, prefix), listed_spans(state, prefix)});
  return resizes;
}

// Gives what remains of the epoch to another number of ranks.
void Cursor::resize(std::uint64_t world_size) {
  if (world_size == world_size_) return;
  if (position_ > 0 || rest_ != Rest::epoch) {
    Spans spans{{epoch_, position_, rest_ == Rest::epoch ? share_size(epoch_) : end_}};
    spans.insert(spans.end(), later_.begin(), later_.end());
    epoch_ = spans.back().epoch;
    resizes_.push_back({order_config(), std::move(spans)});
    position_ = 0;
    rest_ = Rest::epoch;
    later_.clear();
  }
  world_size_ = world_size;
  saved_.reset();
}

// Narrows the spans to one worker's consecutive batches. The first workers get the leftover
// batches, because a DataLoader asks them first.
Spans Cursor::share_of(Spans spans, GroupMember worker) const {
  const std::uint64_t batch = config_->batch;
  const auto batches_in = [&](Span span) { return align_up(span.end - span.first, batch) / batch; };
  std::uint64_t batches = 0;
  for (const Span& span : spans) batches += batches_in(span);
  std::uint64_t earlier = 0;
  for (Span& span : spans) {
    const Span whole = span;
    const auto bound = [&](std::uint64_t number) {
      const std::uint64_t before =
          batches / worker.count * number + std::min(number, batches % worker.count);
      return std::min(whole.end, whole.first + (std::max(before, earlier) - earlier) * batch);
    };
    span = {whole.epoch, bound(worker.number), bound(worker.number + 1)};
    earlier += batches_in(whole);
  }
  return spans;
}

// Moves to the first span that holds a batch. The last epoch keeps a span even if that is empty,
// because the next pass must follow that epoch.
void Cursor::set_spans(Spans spans) {
  std::ranges::stable_sort(spans, {}, &Span::epoch);
  const Span last = spans.back();
  const std::uint64_t least = config_->options.drop_last ? config_->batch : 1;
  std::erase_if(spans, [&](const Span& span) { return span.end - span.first < least; });
  if (spans.empty() || spans.back().epoch != last.epoch)
    spans.push_back({last.epoch, last.end, last.end});
  epoch_ = spans[0].epoch;
  position_ = spans[0].first;
  end_ = spans[0].end;
  later_.assign(spans.begin() + 1, spans.end());
  if (!resizes_.empty() && resizes_.back().spans.back().epoch < epoch_) resizes_.clear();
}

EpochPlan Cursor::plan_epoch() {
  const OrderConfig config = order_config(rank());
  rewind();
  if (rest_ == Rest::epoch) end_ = end_of_share(share_size(epoch_), position_);
  if (worker_ && rest_ != Rest::worker_spans) {
    set_spans(share_of(spans_in(state()), *worker_));
    rest_ = Rest::worker_spans;
  }
  return {order_of(config, epoch_, resizes_), config.world_size, position_, end_};
}

bool Cursor::start_next_span() {
  if (later_.empty()) {
    set_epoch(epoch_ + 1);
    return false;
  }
  set_spans(later_);
  origin_ = Origin::state;
  return true;
}

void Cursor::reach(std::uint64_t position) {
  position_ = position;
  origin_ = Origin::pass;
  loaded_.clear();
}

void Cursor::rewind() {
  if (origin_ == Origin::state) return;
  // Advance after the last batch, because Lightning takes it and asks for no more. A worker always
  // advances: if a loop is left early only some workers finish, and all must agree on the next
  // epoch.
  const bool advances =
      origin_ == Origin::pass && ((position_ == end_ && later_.empty()) || worker_);
  const std::uint64_t last_epoch = later_.empty() ? epoch_ : later_.back().epoch;
  set_epoch(advances ? last_epoch + 1 : epoch_);
}

void Cursor::set_epoch(std::uint64_t epoch) {
  if (origin_ == Origin::state && epoch == epoch_) return;
  epoch_ = epoch;
  position_ = 0;
  origin_ = Origin::start;
  rest_ = Rest::epoch;
  later_.clear();
  loaded_.clear();
  resizes_.clear();
}

void Cursor::set_group(GroupMember group) {
  check_rank(group.number, group.count);
  Cursor next = *this;
  next.group_ = group;
  const std::uint64_t size = config_->options.world_size.value_or(group.count);
  if (size != world_size_) {
    next.rewind();
    next.resize(size);
    if (!loaded_.empty()) next.load(loaded_);
    next.check_world();
  }
  next.rank();
  *this = next;
}

void Cursor::set_worker(GroupMember worker) {
  if (worker.number >= worker.count) {
    fail(ErrorKind::argument, "worker {} must be less than the number of workers, {}",
         worker.number, worker.count);
  }
  // A pass that ran before the fork belongs to the parent.
  if (!worker_) rewind();
  worker_ = worker;
}

// The spans are listed from worker `next` on. As many workers then divide them into the same shares
// again, and give their batches in the same order.
void Cursor::follow_workers(const DatasetState& start, const std::vector<DatasetState>& workers,
                            std::uint64_t next) {
  constexpr std::uint64_t max_lag = 64;  // in epochs; it bounds the size of a state
  if (workers.empty()) fail(ErrorKind::argument, "there are no workers to follow");
  loaded_.clear();
  resizes_ = resizes_in(start);
  std::vector<Spans> shares;
  std::uint64_t last_epoch = 0;
  for (const DatasetState& own : workers) {
    shares.push_back(own.empty() ? share_of(spans_in(start), {shares.size(), workers.size()})
                                 : spans_in(own));
    last_epoch = std::max(last_epoch, shares.back().back().epoch);
  }
  Spans spans;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const GroupMember worker{(next + i) % shares.size(), shares.size()};
    std::ranges::copy(shares[worker.number], std::back_inserter(spans));
    // Workers that repeat the dataset without end start their epochs at different times.
    for (std::uint64_t lag = std::min(max_lag, last_epoch - spans.back().epoch); lag-- > 0;)
      spans.push_back(share_of(
          {{last_epoch - lag, 0, end_of_share(share_size(last_epoch - lag), 0)}}, worker)[0]);
  }
  set_spans(std::move(spans));
  origin_ = Origin::pass;
  rest_ = Rest::spans;
  if (position_ == end_) start_next_span();
}

// The state entries that determine the order, apart from the epoch and the rank.
DatasetState Cursor::order_entries() const {
  const OrderConfig config = order_config();
  DatasetState entries{{"records", config.records},
                       {"shards_checksum", config_->catalog.sizes_checksum()},
                       {"contents_checksum", config_->catalog.contents_checksum()},
                       {"mixture_checksum", crc32c(std::as_bytes(std::span(config_->mixture)))},
                       {"seed", config.seed}};
  add_sizes(entries, "", config);
  return entries;
}

DatasetState Cursor::state() const {
  DatasetState state = order_entries();
  state.insert({{"version", state_version}, {"epoch", epoch_}, {"position", position_}});
  if (rest_ != Rest::epoch) {
    Spans spans{{epoch_, position_, end_}};
    spans.insert(spans.end(), later_.begin(), later_.end());
    add_spans(state, "", spans);
  }
  for (std::size_t i = 0; i < resizes_.size(); ++i) {
    add_sizes(state, resize_prefix(i), resizes_[i].config);
    add_spans(state, resize_prefix(i), resizes_[i].spans);
  }
  if (worker_ && rest_ == Rest::worker_spans)
    state.insert({{"worker", worker_->number}, {"workers", worker_->count}});
  return state;
}

// Throws unless the state has this cursor's order.
void Cursor::check_order(const DatasetState& state) const {
  const std::uint64_t version = state.at("version");
  DatasetState entries = order_entries();
  if (version == 1) entries.erase("contents_checksum");
  if (state.contains("workers")) {
    entries.insert({{"worker", worker_ ? worker_->number : 0},  //
                    {"workers", worker_ ? worker_->count : 1}});
  }
  std::string differences;
  for (const auto& [key, own] : entries) {
    const bool is_mixture = key == "mixture_checksum";
    const std::uint64_t saved = is_mixture && version < 3 ? 0 : entry_of(state, key);
    if (saved == own) continue;
    if (key == "contents_checksum") {
      differences += "the shards hold other records, or are in another order; ";
    } else {
      differences += is_mixture ? "the sources have other weights; "
                                : fmt::format("{} was {} and is {}; ", key, saved, own);
    }
  }
  if (!differences.empty()) fail_other_order(differences);
}

void Cursor::load(const DatasetState& state) {
  const std::uint64_t version = entry_of(state, "version");
  if (version < 1 || version > state_version) {
    fail(ErrorKind::format, "the dataset's state has version {}, which needs a later Headrace",
         version);
  }
  Cursor next = *this;
  next.origin_ = Origin::state;
  next.rest_ = state.contains("end") ? Rest::spans : Rest::epoch;
  next.saved_.reset();
  if (entry_of(state, "shuffle") != 0) next.saved_ = with_sizes(order_config(), state, "");
  // A worker's own state has only its share of what remained, so it needs the same ranks.
  if (!state.contains("workers")) {
    next.world_size_ = std::max<std::uint64_t>(1, entry_of(state, "world_size"));
  } else if (next.rest_ == Rest::spans) {
    next.rest_ = Rest::worker_spans;
  }
  next.check_order(state);
  next.resizes_ = resizes_in(state);
  const Spans spans = next.spans_in(state);
  next.epoch_ = spans[0].epoch;
  next.position_ = spans[0].first;
  next.end_ = spans[0].end;
  next.later_.assign(spans.begin() + 1, spans.end());
  next.resize(world_size_);
  next.loaded_ = state;
  *this = next;
}

}  // namespace headrace::dataset
