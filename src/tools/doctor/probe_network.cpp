// Finds the NIC that leads to a server, from the kernel's routing tables. No packet is sent.
#include <arpa/inet.h>

#include <array>
#include <bit>
#include <fstream>
#include <sstream>

#include "tools/doctor/probes.hpp"

namespace headrace::tools::doctor {
namespace {

// Selects the network route with the longest prefix, and among those the lowest metric.
class BestRoute {
 public:
  void offer(int prefix, std::int64_t metric, const std::string& interface) {
    if (std::pair(prefix, -metric) <= rank_) return;
    rank_ = {prefix, -metric};
    interface_ = interface;
  }
  const std::string& interface() const { return interface_; }

 private:
  std::pair<int, std::int64_t> rank_{-1, 0};
  std::string interface_;
};

std::string interface_by_ipv4(std::uint32_t address, const fs::path& root) {
  BestRoute best;
  std::ifstream table(root / "proc/net/route");
  for (std::string line; std::getline(table, line);) {
    std::string interface;
    std::string skip;
    std::uint32_t network = 0;
    std::uint32_t mask = 0;
    std::int64_t metric = 0;
    std::istringstream fields(line);
    fields >> interface >> std::hex >> network >> skip >> skip >> skip >> skip >> std::dec >>
        metric >> std::hex >> mask;
    if (fields && (address & mask) == network) best.offer(std::popcount(mask), metric, interface);
  }
  return best.interface();
}

bool lies_in(const in6_addr& address, std::string_view network, int prefix) {
  if (network.size() != 32 || prefix < 0 || prefix > 128) return false;
  for (std::size_t byte = 0; prefix > 0; ++byte, prefix -= 8) {
    const unsigned wanted = parse_number<unsigned>(network.substr(2 * byte, 2), 16).value_or(0);
    const auto spare = static_cast<unsigned>(std::max(0, 8 - prefix));
    if ((address.s6_addr[byte] ^ wanted) >> spare != 0) return false;
  }
  return true;
}

std::string interface_by_ipv6(const in6_addr& address, const fs::path& root) {
  BestRoute best;
  std::ifstream table(root / "proc/net/ipv6_route");
  for (std::string line; std::getline(table, line);) {
    std::string network;
    std::string skip;
    std::string interface;
    int prefix = 0;
    std::int64_t metric = 0;
    std::istringstream fields(line);
    fields >> network >> std::hex >> prefix >> skip >> skip >> skip >> metric >> skip >> skip >>
        skip >> interface;
    if (fields && lies_in(address, network, prefix)) best.offer(prefix, metric, interface);
  }
  return best.interface();
}

}  // namespace

std::string interface_to(const std::string& address, const fs::path& root) {
  if (const std::size_t zone = address.find('%'); zone != std::string::npos) {
    return address.substr(zone + 1);
  }
  if (address.starts_with("127.") || address == "::1") return "lo";
  if (in_addr four{}; inet_pton(AF_INET, address.c_str(), &four) == 1) {
    return interface_by_ipv4(four.s_addr, root);
  }
  in6_addr six{};
  return inet_pton(AF_INET6, address.c_str(), &six) == 1 ? interface_by_ipv6(six, root) : "";
}

std::string pci_address_of_interface(const std::string& name, const fs::path& root) {
  fs::path interface = root / "sys/class/net" / name;
  for (int depth = 0; depth < 8; ++depth) {
    const auto lower = sorted_entries(interface, "lower_");
    if (lower.empty()) break;
    interface = lower.front();
  }
  return pci_address_above(interface / "device");
}

}  // namespace headrace::tools::doctor
