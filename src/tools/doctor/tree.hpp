// Queries on the PCIe tree in Facts::nodes: distances, link rates and shared capacity.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/doctor.hpp"
#include "tools/doctor/facts.hpp"

namespace headrace::tools::doctor {

using PciNodes = std::vector<const PciNode*>;

/// How close two devices are in the tree, nearest first.
enum class Relation : std::uint8_t { same_switch, same_root, same_socket, cross_socket };
std::string_view relation_name(Relation relation);

/// Such as "drive 0000:54:00.0".
std::string label_of(const PciNode& node);
/// Such as "drive 0000:54:00.0, drive 0000:65:00.0 and 6 more".
std::string labels_of(const PciNodes& nodes);
/// Such as "15.8 GB/s".
std::string format_link_rate(double bytes_per_second);
/// Whether the node is a bridge or a drive that a hypervisor emulates, with a made-up link rate.
bool is_emulated(const PciNode& node);

/// A view of `nodes` as a tree. The nodes must outlive it.
class PciTree {
 public:
  explicit PciTree(std::span<const PciNode> nodes);

  /// The nodes of one kind, sorted by address.
  PciNodes of_kind(std::string_view kind) const;
  const PciNode* find(std::string_view address) const;
  const PciNode* parent(const PciNode& node) const;
  const PciNodes& children(const PciNode& node) const;
  /// Whether a GPU is attached directly to a host bridge, which happens only in a virtual machine.
  bool is_flattened() const;
  /// Whether the tree shows the physical wiring, with nothing flattened or emulated.
  bool is_real() const;

  /// Whether `node` is a bridge that leads to several ports.
  bool is_switch(const PciNode& node) const;
  /// `node` and its ancestors, ending with the machine.
  PciNodes path_to_root(const PciNode& node) const;
  const PciNode& common_ancestor(const PciNode& a, const PciNode& b) const;
  Relation relation(const PciNode& a, const PciNode& b) const;

  /// The rate of a node's link, in bytes per second. For a GPU it is the rate under load, or unset.
  std::optional<double> link_rate(const PciNode& node) const;
  /// The total rate at which `devices` can move data through the links up to and including `top`.
  /// Unset if some device has no link of known rate on that path.
  std::optional<double> capacity(const PciNode& top, const PciNodes& devices) const;

  /// Every combination of a GPU and a drive.
  std::vector<GpuDrivePair> pairs() const;
  /// Each GPU with its nearest drive. GPUs are spread over drives that are equally near.
  std::vector<GpuDrivePair> recommended() const;

 private:
  GpuDrivePair pair(const PciNode& gpu, const PciNode& drive) const;
  double flow(const PciNode& top, const PciNodes& devices) const;

  std::span<const PciNode> nodes_;
  std::vector<PciNodes> children_;
};

}  // namespace headrace::tools::doctor
