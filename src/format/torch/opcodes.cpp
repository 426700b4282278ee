#include "format/torch/opcodes.hpp"

#include <unordered_set>
#include <vector>

#include "util/error.hpp"

namespace headrace::format::torch {
namespace {

using namespace std::string_view_literals;

// Skips an opcode's argument. Returns false for an opcode that is not allowed.
bool skip_argument(ByteCursor& in, char opcode) {
  const auto is_one_of = [&](std::string_view opcodes) {
    return opcodes.find(opcode) != std::string_view::npos;
  };
  if (is_one_of("\x94()01NQR]abestu}\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93"sv)) return true;
  if (opcode == 'r') return in.number<std::uint32_t>() < in.position();  // LONG_BINPUT
  if (opcode == 'c') {                                                   // GLOBAL, with two lines
    for (int lines = 0; lines < 2;) lines += in.number<char>() == '\n' ? 1 : 0;
    return true;
  }
  std::uint64_t size = 0;
  if (is_one_of("Khq\x80"))
    size = 1;
  else if (is_one_of("M"))
    size = 2;
  else if (is_one_of("Jj"))
    size = 4;
  else if (is_one_of("G\x95"))
    size = 8;
  else if (is_one_of("CU\x8a\x8c"))
    size = in.number<std::uint8_t>();
  else if (is_one_of("BTX\x8b"))
    size = in.number<std::uint32_t>();
  else if (is_one_of("\x8d\x8e\x96"))
    size = in.number<std::uint64_t>();
  else
    return false;
  in.take(size);
  return true;
}

// Calls `each` with every opcode but the last, and with the extent of the opcode and its argument.
void for_each_opcode(ByteCursor& in, auto each) {
  for (char opcode = in.number<char>(); opcode != '.'; opcode = in.number<char>()) {
    const std::uint64_t begin = in.position() - 1;
    if (!skip_argument(in, opcode))
      fail(ErrorKind::format, "{}: its pickle is damaged at offset {}", in.file(), begin);
    each(opcode, Extent{begin, in.position() - begin});
  }
}

}  // namespace

void skip_pickle(ByteCursor& in) {
  for_each_opcode(in, [](char, Extent) {});
}

std::string without_unused_memos(std::string_view pickle) {
  const auto index_in = [&](Extent opcode) -> std::uint32_t {
    return opcode.size == 2 ? integer_at<std::uint8_t>(pickle, opcode.offset + 1)
                            : integer_at<std::uint32_t>(pickle, opcode.offset + 1);
  };
  std::vector<Extent> puts;
  std::unordered_set<std::uint32_t> used;
  try {
    const FileProbe whole{"", pickle.size(), pickle};
    ByteCursor in(whole);
    for_each_opcode(in, [&](char opcode, Extent extent) {
      if (opcode == 'q' || opcode == 'r') puts.push_back(extent);         // BINPUT and LONG_BINPUT
      if (opcode == 'h' || opcode == 'j') used.insert(index_in(extent));  // BINGET and LONG_BINGET
    });
  } catch (const Error&) {
    return std::string(pickle);
  }
  std::string shorter;
  std::uint64_t copied = 0;
  for (const Extent put : puts) {
    if (used.contains(index_in(put))) continue;
    shorter += pickle.substr(copied, put.offset - copied);
    copied = put.end();
  }
  return shorter.append(pickle.substr(copied));
}

}  // namespace headrace::format::torch
