#pragma once

#include <algorithm>

#include "no_direct_path.hpp"
#include "reasons.hpp"

namespace headrace {

/// Host memory that stands for a part of a file, so that a write gathers tensors into it. It has
/// only the route `cached`.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(const Landing& part)
      : part_(part),
        traits_{.name = "memory", .size = part.offset + part.bytes.size(), .in_memory = true} {}

  const StoreTraits& traits() const override { return traits_; }
  std::uint64_t current_size() override { return traits_.size; }
  bool is_cached(Extent /*extent*/) override { return true; }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    std::ranges::copy(part_.between(offset, offset + out.size()), out.begin());
  }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, part_.between(offset, offset + bytes.size()).begin());
  }

  std::optional<Reason> uncached_refusal() override { return refusal(); }
  void start(const Access& /*access*/, Completion /*done*/) override { throw Refusal(refusal()); }
  void perform(const Access& /*access*/) override { throw Refusal(refusal()); }
  Mapping map(Extent /*extent*/) override { throw Refusal(refusal()); }
  DirectStore& direct() override { return direct_; }

  void reserve(Extent /*extent*/) override {}
  void shorten(std::uint64_t size) override { traits_.size = size; }
  void sync() override {}
  void check_unchanged() override {}
  std::vector<Reason> fallbacks() override { return {}; }

 private:
  static Reason refusal() { return packed_reason(); }

  const Landing part_;
  StoreTraits traits_;
  NoDirectPath direct_{refusal()};
};

}  // namespace headrace
