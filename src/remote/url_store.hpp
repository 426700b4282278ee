#pragma once

#include <memory>

#include "link.hpp"
#include "store.hpp"

namespace headrace {

/// What the stores of URLs share. The node holds none of such a store's bytes, so each local route
/// is refused, unless a subclass says otherwise.
class UrlStore : public Store, public RemoteStore {
 public:
  const StoreTraits& traits() const final { return traits_; }
  std::uint64_t current_size() final { return traits_.size; }
  DirectStore& direct() final;
  RemoteStore* remote() final { return this; }
  std::uint64_t server() const final { return link_.target().server(); }
  unsigned depth() const override { return link_.depth(); }

  bool is_local(Extent /*extent*/) override { return false; }
  bool is_cached(Extent /*extent*/) override { return false; }
  std::optional<Reason> uncached_refusal() override { return absence(); }
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) override { refuse(); }
  using RemoteStore::start;
  void start(const Access& /*access*/, Completion /*done*/) override { refuse(); }
  void perform(const Access& /*access*/) override { refuse(); }
  Mapping map(Extent /*extent*/) final { refuse(); }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/) override { refuse(); }
  void reserve(Extent /*extent*/) override {}
  void shorten(std::uint64_t /*size*/) override {}
  void sync() override {}
  /// Each reply is checked as it comes.
  void check_unchanged() override {}
  std::vector<Reason> fallbacks() override { return {}; }

 protected:
  explicit UrlStore(Link link)
      : link_(std::move(link)), traits_{.name = link_.name(), .alignment = 1} {}

  Reason absence() const;
  [[noreturn]] void refuse() const { throw Refusal(absence()); }

  const Link link_;
  StoreTraits traits_;
};

}  // namespace headrace
