#include "tools/copy/repack.hpp"

#include <algorithm>

#include "checkpoint/packer.hpp"
#include "codec/compressor.hpp"
#include "format/names.hpp"
#include "format/packed/packed.hpp"
#include "model/checksum_verifier.hpp"
#include "model/folder.hpp"
#include "tools/copy/copier.hpp"
#include "tools/copy/copy_plan.hpp"
#include "util/error.hpp"

namespace headrace::tools::copy {
namespace {

namespace fs = std::filesystem;

// Returns the packed size. Any checksums of the original are verified, since the new frames'
// checksums would otherwise cover damaged bytes.
std::uint64_t pack_shard(const model::Shard& shard, Codec codec, storage::Store& out,
                         const checkpoint::WriteContext& context) {
  std::deque<model::ChecksumVerifier> verifiers;
  if (shard.checksums) {
    for (std::size_t i = 0; i < shard.entries.size(); ++i)
      verifiers.emplace_back(shard, i, shard.entries[i].info.name);
  }
  engine::ReportBuilder read_report;
  std::size_t next = 0;
  const auto start_read = [&](const device::BufferView& buffer, engine::RingBatch& batch) {
    const std::uint64_t buffer_end = buffer.offset + buffer.bytes.size();
    std::vector<device::Piece> pieces;
    for (std::uint64_t begin = buffer.offset; begin < buffer_end;) {
      while (shard.entries[next].extent.end() <= begin) ++next;
      const std::uint64_t end = std::min(buffer_end, shard.entries[next].extent.end());
      pieces.push_back({.origin = begin,
                        .target = buffer.between(begin, end).data(),
                        .count = end - begin,
                        .sums = verifiers.empty() ? nullptr : &verifiers[next]});
      begin = end;
    }
    batch.start(context.runtime.pipeline(DeviceId()), read_report, {}, *shard.store, pieces,
                shard.frames.get());
  };
  const auto header = [&] {
    for (const model::ChecksumVerifier& verifier : verifiers) verifier.check_complete();
    std::string text = model::read_file_header(*shard.store).text;
    shard.store->check_unchanged();
    return text;
  };
  const std::uint64_t size = checkpoint::write_packed(
      {shard.framing(codec), start_read, header, shard.store->remote() != nullptr}, out, context);
  if (shard.is_stale) context.report_builder.fallback(shard.stale_reason());
  for (const Reason& reason : read_report.report().fallbacks)
    context.report_builder.fallback(reason);
  return size;
}

// Whether both are on drives, and lead to one file.
bool is_same_local_file(const storage::Location& one, const storage::Location& other) {
  std::error_code ignored;
  return one.is_local() && other.is_local() && fs::equivalent(one.path(), other.path(), ignored);
}

// Throws if a destination is a link to its own source. A run finds a shard on another drive only by
// its link, so replacing the link would leave that shard behind for ever.
void refuse_own_links(const std::vector<FileCopy>& copies,
                      const std::function<bool(const FileCopy&)>& is_rewritten) {
  for (const FileCopy& copy : copies) {
    const storage::Location packed = copy.from.parent() / format::packed_name(copy.from.name());
    const bool is_own_link =
        (is_same_local_file(copy.from, copy.to) || is_same_local_file(packed, copy.to)) &&
        model::is_link(copy.to);
    if (!is_own_link || !is_rewritten(copy)) continue;
    fail(ErrorKind::argument,
         "{}: is a link to the file that is read, and is not replaced; write somewhere else",
         copy.to.redacted());
  }
}

class Repacker {
 public:
  /// Packs with `codec`, or unpacks if that is unset.
  Repacker(const CopyProgress& progress, std::optional<Codec> codec)
      : codec_(codec), copier_(progress, std::bind_front(&Repacker::convert, this)) {}

  RepackResult run(const storage::Location& source, const storage::Location& destination) {
    copier_.run([&] { return make_plan(source, destination); });
    return {copier_.result(), original_bytes_, packed_bytes_};
  }

 private:
  CopyPlan make_plan(const storage::Location& source, const storage::Location& destination) const {
    CopyPlan plan = plan_repack(source, destination, codec_ ? FileForm::packed : FileForm::plain,
                                copier_.context);
    const auto is_rewritten = [&](const FileCopy& copy) {
      return copy.is_shard &&
             (codec_ || format::packed::looks_packed(model::read_start(
                            *model::open_listed_file(copy.from, copier_.runtime.storage()))));
    };
    if (std::ranges::none_of(plan.copies, is_rewritten))
      fail(ErrorKind::format, "{}: is not packed, or is unpacked there already", source.redacted());
    refuse_own_links(plan.copies, is_rewritten);
    std::erase_if(plan.copies, [&](const FileCopy& copy) {
      return is_same_local_file(copy.from, copy.to) && !is_rewritten(copy);
    });
    return plan;
  }

  void convert(const FileCopy& copy, std::unique_ptr<storage::Store> source, storage::Store& out) {
    if (!copy.is_shard) return copier_.copy_bytes(*source, out);
    codec_ ? pack(model::Shard(std::move(source), Verify::automatic), *codec_, out)
           : unpack(*source, out);
  }

  void pack(const model::Shard& shard, Codec codec, storage::Store& out) {
    const Extent data = shard.framing(codec).data();
    copier_.start_progress(data.size);
    packed_bytes_ += pack_shard(shard, codec, out, copier_.context);
    original_bytes_ += data.end();
  }

  void unpack(storage::Store& source, storage::Store& out) {
    const format::safetensors::FileHeader header = model::read_file_header(source);
    if (!header.frames) return copier_.copy_bytes(source, out);
    const Extent data = header.frames->framing().data();
    copier_.start_progress(data.size);
    copier_.store_copier.run(source, &out, header.frames.get());
    out.write(0, std::as_bytes(std::span(header.text)));
    original_bytes_ += data.end();
    packed_bytes_ += source.traits().size;
  }

  const std::optional<Codec> codec_;
  Copier copier_;
  std::uint64_t original_bytes_ = 0;
  std::uint64_t packed_bytes_ = 0;
};

}  // namespace

RepackResult pack_files(const storage::Location& source, const storage::Location& destination,
                        Codec codec, const CopyProgress& progress) {
  codec::check_writable(codec, destination.redacted());
  return Repacker(progress, codec).run(source, destination);
}

RepackResult unpack_files(const storage::Location& source, const storage::Location& destination,
                          const CopyProgress& progress) {
  return Repacker(progress, std::nullopt).run(source, destination);
}

}  // namespace headrace::tools::copy
