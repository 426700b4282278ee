#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "facts.hpp"
#include "headrace/doctor.hpp"

namespace headrace::checkup {

using Nodes = std::vector<const Node*>;

/// Nearest first.
enum class Relation : std::uint8_t { same_switch, same_root, same_socket, cross_socket };
std::string_view name_of(Relation relation);

/// Such as "drive 0000:54:00.0".
std::string label_of(const Node& node);
/// Such as "15.8 GB/s".
std::string format_rate(double bytes_per_second);
/// Whether a hypervisor makes it up, and its link with it.
bool is_emulated(const Node& node);

/// Questions about the PCIe tree. The nodes must outlive it.
class Tree {
 public:
  explicit Tree(std::span<const Node> nodes);

  /// In order of address.
  Nodes of_kind(std::string_view kind) const;
  const Node* find(std::string_view address) const;
  const Node* parent(const Node& node) const;
  const Nodes& children(const Node& node) const;
  /// Whether a GPU hangs straight from a host bridge, as it does only in a virtual machine.
  bool is_flattened() const;
  /// Whether it shows the wiring and the links as they are.
  bool is_real() const;

  /// Whether it is a bridge that leads to several ports.
  bool is_switch(const Node& node) const;
  /// From the node itself to the machine.
  Nodes way_up(const Node& node) const;
  const Node& common_ancestor(const Node& a, const Node& b) const;
  Relation relation(const Node& a, const Node& b) const;

  /// Of its link, in bytes a second. A GPU's is what it will be when the GPU works, or unset.
  std::optional<double> link_rate(const Node& node) const;
  /// What these devices can move at once through the links from them up to `top`, that one's too.
  /// Unset if no link on the way of one is known.
  std::optional<double> capacity(const Node& top, const Nodes& devices) const;

  /// Every GPU with every drive.
  std::vector<GpuDrivePair> pairs() const;
  /// Every GPU with its nearest drive, spread over those that are as near.
  std::vector<GpuDrivePair> recommended() const;

 private:
  GpuDrivePair pair(const Node& gpu, const Node& drive) const;
  double flow(const Node& top, const Nodes& devices) const;

  std::span<const Node> nodes_;
  std::vector<Nodes> children_;
};

}  // namespace headrace::checkup
