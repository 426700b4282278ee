#include "dataset/cursor.hpp"

#include <algorithm>
#include <cstdlib>

#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

constexpr std::uint64_t state_version = 2;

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

[[noreturn]] void fail_other_order(std::string_view differences) {
  fail(ErrorKind::mismatch,
       "the state is of another order of records: {}give the same shards and arguments, or begin "
       "an epoch with set_epoch",
       differences);
}

}  // namespace

Cursor::Cursor(const DatasetConfig& config)
    : config_(&config),
      group_(needs_group(config.options) ? launcher_group() : GroupMember()),
      shuffle_(config.options.shuffle ? Shuffle::stratified : Shuffle::none),
      default_block_(records_in(default_block_bytes, config.catalog)),
      default_window_(records_in(window_bytes_for(config.options), config.catalog)) {
  check_world();
}

void Cursor::check_world() const {
  if (config_->largest_batch > config_->batch && world_size() > 1) {
    fail(ErrorKind::argument,
         "a range of batch sizes needs world_size 1, as ranks would get different numbers of "
         "batches");
  }
  config_->ring_capacity(Order(order_config(), 0));
}

std::uint64_t Cursor::rank() const {
  const std::uint64_t size = world_size();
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
  OrderConfig config{catalog.records(), rank, world_size(), shuffle_};
  if (shuffle_ == Shuffle::none) return config;
  config.seed = options.seed;
  config.window = options.shuffle_window_bytes ? records_in(*options.shuffle_window_bytes, catalog)
                                               : default_window_;
  config.block = options.shuffle_block_bytes ? records_in(*options.shuffle_block_bytes, catalog)
                                             : default_block_;
  config.block = shortened_block(config, options.shuffle_block_bytes.has_value());
  return config;
}

// The position at which the rank's last batch ends, if its first batch begins at `first`.
std::uint64_t Cursor::end_of_share(std::uint64_t first) const {
  const std::uint64_t size = config_->catalog.records() / world_size();
  const bool is_cut = config_->options.drop_last && config_->largest_batch == config_->batch;
  return size - (is_cut ? (size - first) % config_->batch : 0);
}

std::uint64_t Cursor::batches() const {
  return align_up(end_of_share(0), config_->batch) / config_->batch;
}

// What remains to be delivered from `state` on. Throws if a span is not within the rank's share.
Spans Cursor::spans_in(const DatasetState& state) const {
  const std::uint64_t size = config_->catalog.records() / world_size();
  Spans spans;
  for (std::size_t i = 0; i == 0 || state.contains(span_key("end", i)); ++i) {
    const std::uint64_t first = entry_of(state, span_key("position", i));
    const std::uint64_t end = state.contains(span_key("end", i))
                                  ? state.at(span_key("end", i))
                                  : end_of_share(std::min(first, size));
    if (first > end || end > size)
      fail(ErrorKind::argument, "the state's position {} is past the end of an epoch", first);
    spans.push_back({entry_of(state, span_key("epoch", i)), first, end});
  }
  return spans;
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
}

EpochPlan Cursor::plan_epoch() {
  const OrderConfig config = order_config(rank());
  rewind();
  if (rest_ == Rest::epoch) end_ = end_of_share(position_);
  if (worker_ && rest_ != Rest::worker_spans) {
    set_spans(share_of(spans_in(state()), *worker_));
    rest_ = Rest::worker_spans;
  }
  return {{config, epoch_}, config.world_size, position_, end_};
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
}

void Cursor::set_group(GroupMember group) {
  check_rank(group.number, group.count);
  Cursor next = *this;
  next.group_ = group;
  next.rank();
  if (next.world_size() != world_size()) {
    next.check_world();
    if (origin_ == Origin::state && (position_ > 0 || rest_ != Rest::epoch))
      fail_other_order(fmt::format("world_size was {} and is {}; ", world_size(), group.count));
    next.rewind();
  }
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
      spans.push_back(share_of({{last_epoch - lag, 0, end_of_share(0)}}, worker)[0]);
  }
  set_spans(std::move(spans));
  origin_ = Origin::pass;
  rest_ = Rest::spans;
  if (position_ == end_) start_next_span();
}

// The state entries that determine the order, apart from the epoch and the rank.
DatasetState Cursor::order_entries() const {
  const OrderConfig config = order_config();
  return {{"records", config.records},
          {"shards_checksum", config_->catalog.sizes_checksum()},
          {"contents_checksum", config_->catalog.contents_checksum()},
          {"world_size", config.world_size},
          {"shuffle", static_cast<std::uint64_t>(config.shuffle)},
          {"seed", config.seed},
          {"block_records", config.block},
          {"window_records", Order(config, 0).windows().window}};
}

DatasetState Cursor::state() const {
  DatasetState state = order_entries();
  state.insert({{"version", state_version}, {"epoch", epoch_}, {"position", position_}});
  if (rest_ != Rest::epoch) state["end"] = end_;
  for (std::size_t i = 0; i < later_.size(); ++i) {
    state.insert({{span_key("epoch", i + 1), later_[i].epoch},
                  {span_key("position", i + 1), later_[i].first},
                  {span_key("end", i + 1), later_[i].end}});
  }
  if (worker_ && rest_ == Rest::worker_spans)
    state.insert({{"worker", worker_->number}, {"workers", worker_->count}});
  return state;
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
  for (const Shuffle kind : {Shuffle::random_blocks, Shuffle::stratified}) {
    if (shuffle_ == Shuffle::none || entry_of(state, "shuffle") != static_cast<unsigned>(kind))
      continue;
    next.shuffle_ = kind;
    next.default_block_ = std::max<std::uint64_t>(1, entry_of(state, "block_records"));
    next.default_window_ = std::max<std::uint64_t>(1, entry_of(state, "window_records"));
  }

  DatasetState entries = next.order_entries();
  if (version == 1) entries.erase("contents_checksum");
  if (state.contains("workers")) {
    entries.insert({{"worker", worker_ ? worker_->number : 0},  //
                    {"workers", worker_ ? worker_->count : 1}});
    if (next.rest_ == Rest::spans) next.rest_ = Rest::worker_spans;
  }
  std::string differences;
  for (const auto& [key, own] : entries) {
    const std::uint64_t saved = entry_of(state, key);
    if (saved == own) continue;
    differences += key == "contents_checksum"
                       ? "the shards hold other records, or are in another order; "
                       : fmt::format("{} was {} and is {}; ", key, saved, own);
  }
  if (!differences.empty()) fail_other_order(differences);
  const Spans spans = spans_in(state);
  next.epoch_ = spans[0].epoch;
  next.position_ = spans[0].first;
  next.end_ = spans[0].end;
  next.later_.assign(spans.begin() + 1, spans.end());
  *this = next;
}

}  // namespace headrace::dataset
