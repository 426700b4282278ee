// Turning files into their packed form, and back.
#include <algorithm>

#include "check.hpp"
#include "compressor.hpp"
#include "copier.hpp"
#include "errands.hpp"
#include "fail.hpp"
#include "headrace/detail/packing.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "packed.hpp"
#include "packer.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

// Checksums that the original has are checked, since its frames' would vouch for any damage.
std::uint64_t pack_shard(const Shard& shard, Codec codec, Store& out, const WriteContext& context) {
  std::deque<Check> checks;
  if (shard.checksums) {
    for (std::size_t i = 0; i < shard.entries.size(); ++i)
      checks.emplace_back(shard, i, shard.entries[i].info.name);
  }
  Tally read;
  std::size_t next = 0;
  const auto start_part = [&](const Landing& part, Intake& intake) {
    const std::uint64_t part_end = part.offset + part.bytes.size();
    std::vector<Piece> pieces;
    for (std::uint64_t begin = part.offset; begin < part_end;) {
      while (shard.entries[next].extent.end() <= begin) ++next;
      const std::uint64_t end = std::min(part_end, shard.entries[next].extent.end());
      pieces.push_back({.origin = begin,
                        .target = part.between(begin, end).data(),
                        .count = end - begin,
                        .sums = checks.empty() ? nullptr : &checks[next]});
      begin = end;
    }
    Transfer& transfer =
        intake.transfers.emplace_back(context.runtime.pipeline(DeviceId()), read, Terms{});
    transfer.admit(*shard.store, shard.frames.get());
    transfer.add(*shard.store, pieces);
  };
  const auto header = [&] {
    for (const Check& check : checks) check.check_settled();
    std::string text = read_front(*shard.store, context.poll).text;
    shard.store->check_unchanged();
    return text;
  };
  const std::uint64_t size = write_packed(
      {shard.framing(), start_part, header, shard.store->remote() != nullptr}, codec, out, context);
  if (shard.is_stale) context.tally.fallback(shard.staleness());
  for (const Reason& reason : read.report().fallbacks) context.tally.fallback(reason);
  return size;
}

// Only its link leads a run to a shard on another drive, which would then never be removed.
void refuse_own_links(const std::vector<FileErrand>& errands,
                      const std::function<bool(const FileErrand&)>& is_rewritten) {
  for (const FileErrand& errand : errands) {
    std::error_code ignored;
    const bool is_own_link = fs::is_symlink(errand.to, ignored) &&
                             (fs::equivalent(errand.from, errand.to, ignored) ||
                              fs::equivalent(packed_name(errand.from), errand.to, ignored));
    if (!is_own_link || !is_rewritten(errand)) continue;
    fail(ErrorKind::argument,
         "{}: is a link to the file that is read, and is not replaced; write somewhere else",
         shown(errand.to));
  }
}

class Repacker {
 public:
  /// With no codec, it unpacks.
  Repacker(const Progress& progress, std::optional<Codec> codec)
      : codec_(codec), copier_(progress, std::bind_front(&Repacker::convert, this)) {}

  Repacked run(const fs::path& source, const fs::path& destination) {
    copier_.run([&] { return make_plan(source, destination); });
    return {copier_.result(), original_bytes_, packed_bytes_};
  }

 private:
  CopyPlan make_plan(const fs::path& source, const fs::path& destination) const {
    CopyPlan plan =
        plan_repack(source, destination, codec_ ? Form::packed : Form::plain, copier_.context);
    const auto is_rewritten = [&](const FileErrand& errand) {
      return errand.is_shard &&
             (codec_ || looks_packed(read_start(*open_listed_file(errand.from, copier_.runtime))));
    };
    if (std::ranges::none_of(plan.errands, is_rewritten))
      fail(ErrorKind::format, "{}: is not packed, or is unpacked there already", shown(source));
    refuse_own_links(plan.errands, is_rewritten);
    std::erase_if(plan.errands, [&](const FileErrand& errand) {
      std::error_code ignored;
      return fs::equivalent(errand.from, errand.to, ignored) && !is_rewritten(errand);
    });
    return plan;
  }

  void convert(const FileErrand& errand, std::unique_ptr<Store> source, Store& out) {
    if (!errand.is_shard) return copier_.copy_bytes(*source, out);
    codec_ ? pack(Shard(std::move(source), Verify::automatic, copier_.context.poll), *codec_, out)
           : unpack(*source, out);
  }

  void pack(const Shard& shard, Codec codec, Store& out) {
    const Extent data = shard.framing().data();
    copier_.start_progress(data.size);
    packed_bytes_ += pack_shard(shard, codec, out, copier_.context);
    original_bytes_ += data.end();
  }

  void unpack(Store& source, Store& out) {
    const Front front = read_front(source, copier_.context.poll);
    if (!front.frames) return copier_.copy_bytes(source, out);
    const Extent data = front.frames->framing().data();
    copier_.start_progress(data.size);
    copier_.relay.run(source, &out, copier_.context.poll, front.frames.get());
    out.write(0, std::as_bytes(std::span(front.text)));
    original_bytes_ += data.end();
    packed_bytes_ += source.traits().size;
  }

  const std::optional<Codec> codec_;
  Copier copier_;
  std::uint64_t original_bytes_ = 0;
  std::uint64_t packed_bytes_ = 0;
};

}  // namespace

Repacked pack(const fs::path& source, const fs::path& destination, Codec codec,
              const Progress& progress) {
  require_codec(codec, shown(destination));
  return Repacker(progress, codec).run(source, destination);
}

Repacked unpack(const fs::path& source, const fs::path& destination, const Progress& progress) {
  return Repacker(progress, std::nullopt).run(source, destination);
}

}  // namespace headrace::detail
