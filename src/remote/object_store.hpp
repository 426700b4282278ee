#pragma once

#include <fmt/core.h>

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

  void fetch(std::uint64_t offset, std::span<std::byte> out) override {
    object_->fetch(offset, out);
  }

  std::vector<Reason> fallbacks() override {
    const bool misses_cache =
        !object_->is_cacheable() && !link_.network().settings().cache_dir.empty();
    if (!misses_cache && !object_->is_spooled()) return {};
    return {
        {"unversioned",
         fmt::format("The server gives {} no ETag that shows whether its bytes have changed, so "
                     "it is {}.",
                     traits_.name,
                     object_->is_spooled() ? "downloaded whole in one request, and not cached"
                                           : "not cached"),
         "Have the server send a strong ETag, and give the file its real date."}};
  }

 protected:
  const std::unique_ptr<HttpObject> object_;
};

}  // namespace headrace
