// RowTransfer: scattered rows on their way between files and one device. Tables and datasets are
// built on it. It has two ways to plan, and both end in an ordinary Transfer:
//
// - Short rows that are in the page cache need no sorting. A RunStore lays them end to end in the
//   order in which they are wanted, so they reach the device in large copies.
// - Any others become pieces in file order, so that neighbours share a read, a frame or a checksum
//   block, and each gets its own route.
#pragma once

#include <forward_list>
#include <set>
#include <vector>

#include "engine/transfer.hpp"
#include "model/checksum_verifier.hpp"
#include "table/run_store.hpp"

namespace headrace::table {

/// One thread adds, and after that any thread may wait or cancel. The destructor drains.
class RowTransfer {
 public:
  RowTransfer(engine::Pipeline& pipeline, engine::ReportBuilder& report_builder,
              const engine::TransferConfig& config)
      : config_(config), transfer_(pipeline, report_builder, config) {}

  /// Must precede the column's rows. Throws if it cannot serve the required route.
  void admit(const Column& column);
  /// Whether `add_in_order` suits these runs. It examines only a sample of the page cache.
  bool suits_in_order(const RunList& list) const;
  /// Starts reading runs. The offsets of `pieces` are positions in the list.
  void add_in_order(RunList list, std::span<const device::Piece> pieces);
  /// Starts moving pieces of a column, in any order. Those of a read may overlap in the file.
  void add(const Column& column, std::vector<device::Piece> pieces);

  /// Waits for the rows and their checksums. Throws if either fails.
  void wait();
  void cancel() { transfer_.cancel(); }

 private:
  void add_sorted(const Column& column, std::span<const device::Piece> pieces);

  const engine::TransferConfig config_;
  std::set<const storage::Store*> admitted_;
  bool are_plain_ = true;  // no admitted file is packed or remote
  bool have_checksums_ = false;
  std::forward_list<RunStore> run_stores_;
  std::forward_list<model::ChecksumVerifier> verifiers_;
  std::vector<std::pair<VerifiedBlocks*, Extent>> checked_;
  engine::Transfer transfer_;  // last, so that it drains first
};

}  // namespace headrace::table
