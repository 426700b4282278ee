#include "storage/http/spool.hpp"

#include <fcntl.h>

#include <cstdlib>

#include "node/system.hpp"
#include "storage/local/file_io.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::storage::http {
namespace {

std::string temporary_folder() {
  const std::string given = node::environment_variable({"TMPDIR"});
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
  if (const int code = local::pwrite_all(file_, offset, bytes); code != 0) fail_with(code);
  remainder_ = crc_move_past(offset == 0 ? 0 : remainder_, bytes.size()) ^ crc_remainder(bytes);
  size_ = offset + bytes.size();
}

void Spool::read(std::uint64_t offset, std::span<std::byte> out) const {
  if (const int code = local::pread_all(file_, offset, out); code != 0) fail_with(code);
}

std::uint32_t Spool::crc() const { return crc_finish(remainder_, size_); }

// ENOENT and EACCES are replaced, since a user would take them to be about the object.
void Spool::fail_with(int code) const {
  throw Error(ErrorKind::storage,
              fmt::format("{}: has no ETag or date that follows its changes, so it is downloaded "
                          "whole, but {} cannot hold it: {}; set TMPDIR to a folder with room, or "
                          "have the server send an ETag",
                          object_, folder_, errno_text(code)),
              code == ENOENT || code == EACCES ? EIO : code);
}

}  // namespace headrace::storage::http
