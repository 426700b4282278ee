// Laying out chunks of packed files for a device to decode. No device is called here.
#pragma once

#include <optional>
#include <vector>

#include "chunk.hpp"
#include "device.hpp"
#include "merge_run.hpp"

namespace headrace {

/// What decoding some chunks takes.
struct DecodeDemand {
  std::uint64_t memory = 0;  ///< For their bytes, at each stage.
  std::size_t planes = 0;    ///< That are compressed.
  std::uint64_t plane_bytes = 0;
  std::size_t runs = 0;

  DecodeDemand operator+(const DecodeDemand& other) const {
    return {memory + other.memory, planes + other.planes, plane_bytes + other.plane_bytes,
            runs + other.runs};
  }
};

/// One chunk's frames, and where their bytes go.
struct DecodeOrder {
  /// The pieces have no sums.
  DecodeOrder(const FrameRun& its_run, std::vector<Piece> its_pieces);

  FrameRun run;
  std::vector<Piece> pieces;
  std::vector<FrameEntry> entries;
  /// Whether the elements can go from their planes straight to their targets: none is gathered.
  bool is_fused = true;
  DecodeDemand demand;
};

/// Chunks of one codec that are decoded at once. A device takes its three lists in order.
struct DecodeBatch {
  /// Of the scratch, and of every part that it is cut into.
  static constexpr std::uint64_t alignment = 256;

  struct Plane {
    std::span<const std::byte> stored;  ///< On a multiple of `frame_alignment`.
    std::span<std::byte> plain;
  };

  /// Of a chunk that is not fused, whose runs leave the original's bytes in the scratch.
  struct Delivery {
    Landing plain;
    std::vector<Piece> pieces;
  };

  /// `room` is the order's memory on the device. It begins with the frames, which match their
  /// checksums.
  void add(const DecodeOrder& order, std::span<std::byte> room);

  Codec codec = Codec::zstd;
  std::size_t chunks = 0;
  std::vector<Plane> planes;
  std::vector<MergeRun> runs;
  std::vector<Delivery> deliveries;
  DecodeDemand demand;
  std::span<std::byte> spare;  ///< For the device to work in.
};

/// Decodes one batch at a time on a device, beside its other lanes.
class DecodeLane {
 public:
  virtual ~DecodeLane() = default;
  /// Comes before any frame is copied to the lane's scratch.
  virtual void prepare(std::span<std::byte> /*scratch*/) {}
  /// The spare scratch that such a batch needs. Any thread may ask at any time.
  virtual std::uint64_t work_size(Codec codec, const DecodeDemand& demand) const = 0;
  std::uint64_t size_for(Codec codec, const DecodeDemand& demand) const {
    return demand.memory + work_size(codec, demand);
  }
  /// The batch lasts until the fence has been waited for. This and the fence throw a Refusal if the
  /// decoder rejects it, and leave nothing in flight whatever they throw.
  virtual std::unique_ptr<Fence> launch(const DecodeBatch& batch) = 0;
};

}  // namespace headrace
