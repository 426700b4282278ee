#include "url_store.hpp"

#include "no_direct_path.hpp"

namespace headrace {

DirectStore& UrlStore::direct() {
  // Never destroyed, since a transfer may start while the process exits.
  static auto* const none = new NoDirectPath(
      {"url", "The bytes of a URL pass through host memory, from the network or the node's cache.",
       ""});
  return *none;
}

Reason UrlStore::absence() const {
  return {"not_on_node", traits_.name + " is not on this node's storage.", ""};
}

}  // namespace headrace
