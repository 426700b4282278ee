#include "engine/router.hpp"

#include <algorithm>

#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/reason.hpp"

namespace headrace::engine {
namespace {

[[noreturn]] void refuse(const storage::Store& store, Route route, const Reason& reason) {
  throw RequiredRouteError(
      fmt::format("{}: the required route '{}' is not available. {}", store.traits().name,
                  to_string(route), message_and_fix(reason)),
      reason);
}

bool can_map(storage::Store& store) {
  return store.remote() == nullptr && store.page_cache() != nullptr;
}

// Plain memory counts as cached. So does a node's copy that has just gone: reading that fails, and
// the chunk is rerouted to the server.
bool is_in_page_cache(storage::Store& store, Extent extent) {
  storage::Store* const local = store.local();
  storage::PageCache* const cache = local != nullptr ? local->page_cache() : nullptr;
  return cache == nullptr || cache->is_cached(extent);
}

RouteChoice filling(CacheFill fill, std::string_view not_direct, bool is_cold) {
  RouteChoice choice{Route::cached, not_direct};
  choice.wants_huge_pages = fill == CacheFill::huge_pages;
  choice.is_cold = is_cold;
  return choice;
}

}  // namespace

Router::Router(device::Device& device, CodecScratch& codec_scratch, const Sizing& sizing,
               const TransferConfig& config, ReportBuilder& report_builder)
    : device_(device),
      codec_scratch_(codec_scratch),
      sizing_(sizing),
      config_(config),
      report_builder_(report_builder),
      cache_policy_(sizing, config, report_builder) {
  if (config.require == Route::compat || config.require == Route::unconfirmed) {
    fail(ErrorKind::argument, "the route '{}' is an outcome, and cannot be required",
         to_string(*config.require));
  }
  report_builder_.add_device(device.traits().id, sizing.threads);
  for (const Reason& reason : sizing.fallbacks) report_builder_.fallback(reason);
}

SharedReason Router::direct_refusal(storage::Store& store) const {
  if (!device_.traits().id.is_host()) {
    const StoreState& known = stores_.at(&store);
    const bool cpu_decodes = known.frames != nullptr && !known.gpu_decodes;
    return cpu_decodes ? share(packed_reason()) : store.dma_refusal(config_.direction);
  }
  return made_once([] {
    return share(
        {{"host_memory", "The bytes are in host memory, and DMA reaches only a GPU.", ""}});
  });
}

void Router::admit(storage::Store& store, const codec::Frames* frames) {
  const auto require = config_.require;
  StoreState& known = stores_[&store];
  known.frames = frames;
  if (frames != nullptr && codec_scratch_.is_enabled()) {
    known.gpu_decodes = frames->codec() == Codec::ans;
    if (!known.gpu_decodes) {
      report_builder_.fallback(
          {"cpu_codec",
           fmt::format("Only the CPU decodes the codec {}.", to_string(frames->codec())),
           "Pack the model again with 'headrace pack', whose default codec the GPU decodes."});
    }
  }
  cache_policy_.admit(store);
  auto refusal = direct_refusal(store);
  if (require == Route::direct) {
    if (!refusal) refusal = share(store.direct()->prove(device_, config_.direction, true));
    if (refusal) refuse(store, Route::direct, *refusal);
    return;
  }
  if (refusal) {
    known.refusal = report_builder_.not_direct(std::move(refusal));
  } else if (require) {
    known.refusal =
        report_builder_.not_direct({"other_route_required", "Another route was required.", ""});
  }

  if (require == Route::remote && store.remote() == nullptr) {
    refuse(store, Route::remote, {"", "It serves only URLs.", ""});
  } else if (require == Route::mapped && !can_map(store)) {
    refuse(store, Route::mapped, {"", "It serves only local files.", ""});
  } else if (require == Route::mapped && frames != nullptr) {
    refuse(store, Route::mapped, {"packed", "It serves only files that are not packed.", ""});
  } else if (require == Route::staged) {
    if (const auto reason = store.uncached_refusal()) refuse(store, Route::staged, *reason);
  } else if (require == Route::mapped && config_.direction == Direction::write) {
    refuse(store, Route::mapped, {"", "It serves only reads.", ""});
  }
}

std::uint64_t Router::open_decoder(storage::Store& store) {
  StoreState& known = stores_.at(&store);
  try {
    // A chunk fills a slot if it is packed to a half or more.
    return known.gpu_decodes ? std::min(codec_scratch_.open_decoder(), 2 * sizing_.slot_size) : 0;
  } catch (const RouteUnavailable& refusal) {
    if (config_.require == Route::direct) refuse(store, Route::direct, refusal.reason());
    report_builder_.fallback(refusal.reason());
    known.gpu_decodes = false;
    if (known.refusal.empty()) known.refusal = report_builder_.not_direct(packed_reason());
    return 0;
  }
}

RouteChoice Router::choose(storage::Store& store, Extent extent) {
  storage::RemoteStore* const remote = store.remote();
  if (remote != nullptr && (config_.require == Route::remote || !remote->is_local(extent))) {
    if (config_.require.value_or(Route::remote) != Route::remote) {
      refuse(store, *config_.require, {"", "The bytes are not in this node's cache.", ""});
    }
    return {Route::remote, stores_[&store].refusal};
  }
  if (config_.require == Route::cached)
    return filling(cache_policy_.for_required(), stores_[&store].refusal, false);
  if (config_.require) return {*config_.require, stores_[&store].refusal};
  // The page cache takes a small write far sooner than a drive does.
  const bool is_cached = (config_.direction == Direction::write && !config_.is_bulk_write &&
                          extent.size < sizing_.min_large_range()) ||
                         is_in_page_cache(store, extent);
  const CacheFill fill =
      is_cached || sizing_.force_direct ? CacheFill::none : cache_policy_.for_cold(store, extent);
  if (fill != CacheFill::none) {
    std::string_view why = stores_[&store].refusal;
    if (why.empty())
      why =
          report_builder_.not_direct({"fills_page_cache", "Some ranges fill the page cache.", ""});
    return filling(fill, why, true);
  }
  const std::string_view why = why_not_direct(store, extent, is_cached);
  if (why.empty()) return Route::direct;
  if (is_cached) return {through_cache(store, extent), why};
  const auto refusal = store.uncached_refusal();
  if (!refusal) return {Route::staged, why};
  report_builder_.fallback(*refusal);
  return filling(CacheFill::exact, why, config_.direction == Direction::read);
}

std::string_view Router::why_not_direct(storage::Store& store, Extent extent, bool is_cached) {
  StoreState& known = stores_[&store];
  if (!known.refusal.empty()) return known.refusal;
  if (extent.size < sizing_.min_large_range() && !sizing_.force_direct) {
    return report_builder_.not_direct(
        {"small_range", "Some ranges are too small to gain from DMA.", ""});
  }
  if (is_cached && !sizing_.force_direct) {
    return report_builder_.not_direct(
        {"in_page_cache", "Some ranges are in the page cache, which is faster.", ""});
  }
  if (!std::exchange(known.is_proven, true)) {
    const auto refusal = store.direct()->prove(device_, config_.direction, false);
    if (refusal) known.refusal = report_builder_.not_direct(*refusal);
  }
  return known.refusal;
}

Route Router::through_cache(storage::Store& store, Extent extent) const {
  // tmpfs has small pages, which pin no faster than they copy. Mapping a window has a fixed cost,
  // which a range shorter than a slot does not earn back.
  const bool maps = sizing_.prefer_mapped && config_.direction == Direction::read &&
                    !config_.is_small && extent.size == sizing_.slot_size &&
                    !device_.traits().id.is_host() && !store.traits().in_memory && can_map(store) &&
                    frames_of(store) == nullptr;
  return maps ? Route::mapped : Route::cached;
}

}  // namespace headrace::engine
