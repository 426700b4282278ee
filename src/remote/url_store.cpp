#include "url_store.hpp"

namespace headrace {
namespace {

class NoDirectPath final : public DirectStore {
 public:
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
  const SharedReason reason_ = share(
      {{"url", "The bytes of a URL pass through host memory, from the network or the node's cache.",
        ""}});
};

}  // namespace

DirectStore& UrlStore::direct() {
  // Never destroyed, since a transfer may start while the process exits.
  static auto* const none = new NoDirectPath();
  return *none;
}

Reason UrlStore::absence() const {
  return {"not_on_node", traits_.name + " is not on this node's storage.", ""};
}

}  // namespace headrace
