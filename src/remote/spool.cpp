#include "spool.hpp"

#include <fcntl.h>

#include <cstdlib>

#include "crc32c.hpp"
#include "fail.hpp"
#include "file_io.hpp"
#include "system.hpp"

namespace headrace {
namespace {

std::string temporary_folder() {
  const std::string given = variable({"TMPDIR"});
  return given.empty() ? "/tmp" : given;
}

}  // namespace

Spool::Spool(std::string object) : object_(std::move(object)), folder_(temporary_folder()) {
  std::string path = folder_ + "/headrace-XXXXXX";
  file_ = Descriptor(::mkostemp(path.data(), O_CLOEXEC));
  if (!file_) fail_with(errno);
  ::unlink(path.c_str());
}

void Spool::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (const int code = write_all(file_, offset, bytes); code != 0) fail_with(code);
  remainder_ = crc_move_past(offset == 0 ? 0 : remainder_, bytes.size()) ^ crc_remainder(bytes);
  size_ = offset + bytes.size();
}

void Spool::read(std::uint64_t offset, std::span<std::byte> out) const {
  if (const int code = read_all(file_, offset, out); code != 0) fail_with(code);
}

std::uint32_t Spool::crc() const { return crc_finish(remainder_, size_); }

// Callers would take ENOENT or EACCES for the object's absence.
void Spool::fail_with(int code) const {
  throw Error(ErrorKind::storage,
              fmt::format("{}: has no ETag or date that follows its changes, so it is downloaded "
                          "whole, but {} cannot hold it: {}; set TMPDIR to a folder with room, or "
                          "have the server send an ETag",
                          object_, folder_, errno_text(code)),
              code == ENOENT || code == EACCES ? EIO : code);
}

}  // namespace headrace
