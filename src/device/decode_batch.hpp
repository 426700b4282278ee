// Lays out chunks of packed files for a GPU to decode, without calling the GPU. A batch is decoded
// in three stages: decompress the planes, merge them into elements, and deliver what is left to
// gather. codec/frame.hpp and codec/planes.hpp define frames and planes.
#pragma once

#include <optional>
#include <vector>

#include "codec/frames.hpp"
#include "device/device.hpp"
#include "device/transform.hpp"

namespace headrace::device {

/// The scratch memory and the table entries that decoding some chunks needs.
struct DecodeDemand {
  std::uint64_t memory = 0;  ///< For the chunks' bytes at every stage.
  std::size_t planes = 0;    ///< The compressed ones only.
  std::uint64_t plane_bytes = 0;
  std::size_t runs = 0;

  DecodeDemand operator+(const DecodeDemand& other) const {
    return {memory + other.memory, planes + other.planes, plane_bytes + other.plane_bytes,
            runs + other.runs};
  }
};

/// One chunk's frames, and where their bytes go.
struct DecodeRequest {
  /// The pieces must have no checksums.
  DecodeRequest(const codec::FrameRun& frame_run, std::vector<Piece> target_pieces);

  codec::FrameRun run;
  std::vector<Piece> pieces;
  std::vector<codec::FrameEntry> entries;
  /// Whether the merge can write straight to the targets, since no piece needs a gather.
  bool is_fused = true;
  DecodeDemand demand;
};

/// Chunks of one codec that are decoded together. A device processes `planes`, `runs` and
/// `deliveries`, in that order.
struct DecodeBatch {
  /// The alignment of the scratch, and of every buffer within it.
  static constexpr std::uint64_t alignment = 256;

  struct Plane {
    std::span<const std::byte> stored;  ///< Aligned to `frame_alignment`.
    std::span<std::byte> plain;
  };

  /// The last stage of a chunk that is not fused, whose merge leaves the unpacked bytes in the
  /// scratch.
  struct Delivery {
    BufferView plain;
    std::vector<Piece> pieces;
  };

  /// `room` is the request's scratch on the device. It must begin with the stored frames, which
  /// have been checked against their checksums.
  void add(const DecodeRequest& request, std::span<std::byte> room);

  Codec codec = Codec::zstd;
  std::size_t chunks = 0;
  std::vector<Plane> planes;
  std::vector<MergeRun> runs;
  std::vector<Delivery> deliveries;
  DecodeDemand demand;
  std::span<std::byte> spare;  ///< The scratch that is left, for the decoder to work in.
};

/// Decodes one batch at a time on a device, in parallel with the device's other lanes.
class DecodeLane {
 public:
  virtual ~DecodeLane() = default;
  /// Must be called before any frame is copied to the lane's scratch.
  virtual void prepare(std::span<std::byte> /*scratch*/) {}
  /// The size of DecodeBatch::spare that such a batch needs. Any thread may call this at any time.
  virtual std::uint64_t work_size(Codec codec, const DecodeDemand& demand) const = 0;
  std::uint64_t size_for(Codec codec, const DecodeDemand& demand) const {
    return demand.memory + work_size(codec, demand);
  }
  /// The batch must live until the fence has been waited for. This call and the fence throw
  /// RouteUnavailable if the decoder rejects the batch. After any exception nothing is in flight.
  virtual std::unique_ptr<Fence> launch(const DecodeBatch& batch) = 0;
};

}  // namespace headrace::device
