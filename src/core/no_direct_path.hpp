#pragma once

#include "store.hpp"

namespace headrace {

/// For a store that DMA never reaches.
class NoDirectPath : public DirectStore {
 public:
  explicit NoDirectPath(const Reason& reason) : reason_(share(reason)) {}

  SharedReason known_refusal(Direction /*direction*/) override { return reason_; }
  std::optional<Reason> prove(Device& /*device*/, Direction /*direction*/,
                              bool /*required*/) override {
    return *reason_;
  }
  void start(Device& /*device*/, const Access& /*access*/, Completion /*done*/) override {
    throw Refusal(*reason_);
  }
  std::unique_ptr<Pin> register_memory(Device& /*device*/,
                                       std::span<std::byte> /*memory*/) override {
    return nullptr;
  }
  bool is_registered(std::span<const std::byte> /*memory*/) override { return false; }

 private:
  const SharedReason reason_;
};

}  // namespace headrace
