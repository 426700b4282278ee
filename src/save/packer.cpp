#include "packer.hpp"

#include <algorithm>
#include <future>

#include "blocking_pool.hpp"
#include "packed.hpp"
#include "reasons.hpp"
#include "staging_memory.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t largest_leg = 2 * MiB;
constexpr std::uint64_t cache_line = 64;
// A write that makes a file longer runs alone, so the file gets its blocks this far ahead.
constexpr std::uint64_t reserve_step = 128 * MiB;

// Frames that travel together. They come in at the end of their buffer, and are coded to its start.
struct Leg {
  std::size_t first = 0;
  std::size_t end = 0;
  std::span<std::byte> buffer;
  Landing plain;
  Intake intake;
  std::future<std::uint64_t> stored_size;
  Tally written{Tally::Clocks::wall_until_idle};
  std::optional<Transfer> write;
};

// How many legs are at each stage.
struct Depths {
  std::size_t reading = 0;
  std::size_t coding = 0;
  std::size_t writing = 0;

  std::size_t legs() const { return reading + coding + writing + 1; }
};

// A server needs all the requests in flight that the budget allows.
Depths depths_for(const Sizing& sizing, std::size_t affordable, bool reads_far, bool writes_far) {
  const std::size_t third = (affordable - 1) / 3;
  const std::size_t near = std::min<std::size_t>(third, sizing.queue_depth);
  Depths depths{near, std::min<std::size_t>(third, sizing.threads + 2), near};
  const std::size_t share = (affordable - depths.legs()) / (reads_far && writes_far ? 2 : 1);
  if (reads_far) depths.reading += share;
  if (writes_far) depths.writing += share;
  return depths;
}

class Packer {
 public:
  Packer(const Original& original, Codec codec, Store& store, const WriteContext& context)
      : original_(original),
        codec_(codec),
        store_(store),
        context_(context),
        pipeline_(context.runtime.pipeline(DeviceId())),
        leg_size_(std::min(largest_leg, pipeline_.sizing().slot_size)),
        depths_(depths_for(pipeline_.sizing(), context.runtime.settings().pinned_budget / leg_size_,
                           original.is_remote, store.remote() != nullptr)),
        ring_(depths_.legs() * leg_size_, std::nullopt),
        index_(framing_.index_size(), '\0'),
        end_(packed_front_size(framing_)),
        most_size_(end_ + framing_.data().size + framing_.count() * frame_alignment),
        coders_("headrace-pack", pipeline_.sizing().threads) {
    if (ring_.bytes().empty()) throw std::bad_alloc();
  }

  std::uint64_t run() {
    reserve_beyond(end_);
    // At each turn one leg enters each stage, having ended the one before.
    for (std::size_t turn = 0; framed_ < framing_.count() || !legs_.empty(); ++turn) {
      if (framed_ < framing_.count()) start_reading(turn);
      const std::size_t to_code = turn - depths_.reading;
      if (Leg* leg = find(to_code)) start_coding(*leg);
      if (Leg* leg = find(to_code - depths_.coding)) start_writing(*leg);
      if (find(to_code - depths_.coding - depths_.writing) != nullptr) end_oldest();
      if (context_.poll) context_.poll();
    }
    store_.shorten(end_);
    const std::string front = packed_front(codec_, framing_, original_.header(), std::move(index_));
    store_.write(0, std::as_bytes(std::span(front)));
    return end_;
  }

 private:
  // A number that has wrapped below zero finds none.
  Leg* find(std::size_t number) {
    return number - ended_ < legs_.size() ? &legs_[number - ended_] : nullptr;
  }

  void start_reading(std::size_t number) {
    Leg& leg = legs_.emplace_back();
    leg.buffer = ring_.bytes().subspan(number % depths_.legs() * leg_size_, leg_size_);
    leg.first = framed_;
    std::uint64_t size = 0;
    for (std::uint64_t room = leg_size_ - cache_line; framed_ < framing_.count(); ++framed_) {
      const std::uint64_t next = framing_.cut(framed_).plain.size;
      if (most_stored_size(next) > room) break;
      room -= most_stored_size(next);
      size += next;
    }
    leg.end = framed_;
    leg.plain = {leg.buffer.subspan(align_down(leg_size_ - size, cache_line), size),
                 framing_.cut(leg.first).plain.offset};
    original_.start_part(leg.plain, leg.intake);
  }

  void start_coding(Leg& leg) {
    for (Transfer& transfer : leg.intake.transfers) transfer.wait(context_.poll);
    const auto task =
        std::make_shared<std::packaged_task<std::uint64_t()>>([this, &leg] { return encode(leg); });
    leg.stored_size = task->get_future();
    coders_.submit([task] { (*task)(); });
  }

  std::uint64_t encode(const Leg& leg) {
    std::uint64_t size = 0;
    for (std::size_t frame = leg.first; frame < leg.end; ++frame) {
      const Framing::Cut cut = framing_.cut(frame);
      const FrameEntry entry =
          encode_frame(codec_, cut.planes, leg.plain.between(cut.plain.offset, cut.plain.end()),
                       &leg.buffer[size]);
      Framing::write_entry(index_, cut, entry);
      size += entry.stored_size(cut.plain.size);
    }
    return size;
  }

  void start_writing(Leg& leg) {
    const Piece piece{.origin = end_, .target = leg.buffer.data(), .count = leg.stored_size.get()};
    end_ += piece.count;
    if (end_ > reserved_) reserve_beyond(end_);
    leg.write.emplace(pipeline_, leg.written, Terms{Direction::write, context_.require});
    leg.write->admit(store_);
    leg.write->add(store_, {&piece, 1});
  }

  // An upload must know at once how large it could become. On tmpfs the coders would stand idle
  // while this thread waited for the pages.
  void reserve_beyond(std::uint64_t offset) {
    if (store_.traits().in_memory) return;
    const std::uint64_t end =
        store_.remote() != nullptr ? most_size_ : std::min(most_size_, offset + reserve_step);
    store_.reserve({reserved_, end - reserved_});
    reserved_ = end;
  }

  void end_oldest() {
    Leg& leg = legs_.front();
    leg.write->wait(context_.poll);
    const Report written = leg.written.report();
    const auto usual =
        std::ranges::max_element(written.routes, {}, [](auto& e) { return e.second; });
    context_.tally.count(usual->first, leg.plain.bytes.size(), written.storage_bytes);
    for (const Reason& reason : written.fallbacks) context_.tally.fallback(reason);
    legs_.pop_front();
    ++ended_;
  }

  const Original& original_;
  const Framing& framing_ = original_.framing;
  const Codec codec_;
  Store& store_;
  const WriteContext& context_;
  Pipeline& pipeline_;
  const std::uint64_t leg_size_;
  const Depths depths_;
  const StagingMemory ring_;
  std::string index_;  // each coder writes its own frames' entries
  std::uint64_t end_;
  const std::uint64_t most_size_;
  std::uint64_t reserved_ = 0;
  std::size_t framed_ = 0;
  std::size_t ended_ = 0;
  std::deque<Leg> legs_;
  BlockingPool coders_;  // last, so that they end before their legs go
};

}  // namespace

std::uint64_t write_packed(const Original& original, Codec codec, Store& store,
                           const WriteContext& context) {
  context.tally.used(DeviceId(), context.runtime.pipeline(DeviceId()).sizing().threads);
  context.tally.not_direct(packed_reason());
  return Packer(original, codec, store, context).run();
}

}  // namespace headrace
