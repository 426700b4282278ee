// Single frames of the codec `ans`, in buffers of exactly their size.
#include "../support/crafted_frame.hpp"
#include "fuzz.hpp"
#include "util/error.hpp"

namespace headrace::fuzz {
namespace {

void check_round_trip(std::span<const std::byte> plain, unsigned planes) {
  std::vector<std::byte> stored(codec::max_stored_size(plain.size()));
  const codec::FrameEntry entry = codec::encode_frame(Codec::ans, planes, plain, stored.data());
  stored.resize(entry.stored_size(plain.size()));
  std::vector<std::byte> again(plain.size());
  insist(codec::decode_frame(Codec::ans, entry, stored, again) == codec::Verdict::sound &&
             std::ranges::equal(again, plain),
         "an encoded frame decodes to its bytes");
}

}  // namespace

void ans(std::string_view input) {
  if (!input.empty())
    check_round_trip(std::as_bytes(std::span(input.substr(0, codec::frame_size))), 1);
  const auto frame = test::CraftedFrame::parse(input);
  if (!frame) fail(ErrorKind::format, "the frame is larger than a raw one");
  std::vector<std::byte> plain(frame->plain_size);
  if (codec::decode_frame(Codec::ans, frame->entry, frame->stored, plain) != codec::Verdict::sound)
    fail(ErrorKind::format, "the frame cannot be decoded");
  check_round_trip(plain, frame->entry.planes);
}

}  // namespace headrace::fuzz
