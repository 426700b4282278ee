#pragma once

#include "http_object.hpp"
#include "url_store.hpp"

namespace headrace {

/// Reads an object from its server, each access by a request of its own.
class ObjectStore : public UrlStore {
 public:
  explicit ObjectStore(std::unique_ptr<HttpObject> object)
      : UrlStore(object->link()), object_(std::move(object)) {
    traits_.size = object_->size();
    traits_.version = object_->version();
  }

  using UrlStore::start;
  void start(const Access& access, const Demand& demand, Completion done) override {
    object_->start(access.offset, access.bytes.first(access.needed), demand.is_abandoned,
                   [done = std::move(done)](std::exception_ptr error) {
                     done(std::move(error), Route::remote);
                   });
  }

  void fetch(std::uint64_t offset, std::span<std::byte> out) final { object_->fetch(offset, out); }

  std::vector<Reason> fallbacks() override {
    const auto caveat = object_->caveat();
    return caveat ? std::vector{*caveat} : std::vector<Reason>();
  }

 protected:
  const std::unique_ptr<HttpObject> object_;
};

}  // namespace headrace
