// The folders that torch.distributed.checkpoint (DCP) writes with its FileSystemWriter.
//
// Each rank writes .distcp files, which are archives of torch.save end to end. An archive holds one
// tile of a tensor, or a value that is no tensor. The pickle .metadata lists them all, so it serves
// as a manifest without checksums.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "format/manifest.hpp"
#include "format/torch/torch_file.hpp"

namespace headrace::format::torch {

struct DcpMetadata {
  struct Value {
    std::string file;
    Extent archive;
  };

  /// Each file's tiles are in file order. Its digest is that of .metadata.
  Manifest manifest;
  /// For each of the manifest's files, where the archive of each tile lies.
  std::vector<std::vector<Extent>> archives;
  std::map<std::string, Value, std::less<>> values;
  /// By name, the IndexEntry::fault of each tensor whose dtype cannot be read. It is listed as U8.
  std::map<std::string, std::string> faults;
  /// JSON that gives the path of each name in the nested state, or null.
  std::string planner_data;
  std::unique_ptr<KnownPickles> pickles = std::make_unique<KnownPickles>();
};

/// Whether a file with these first bytes is a .metadata.
bool looks_like_dcp_metadata(std::string_view start);

/// Throws unless the tiles cover every tensor.
DcpMetadata parse_dcp_metadata(const FileProbe& file);

/// The index of the manifest's file with that number. Its entries are the tiles, in their order.
TensorIndex parse_dcp_file(const FileProbe& file, const DcpMetadata& metadata, std::size_t number);

}  // namespace headrace::format::torch
