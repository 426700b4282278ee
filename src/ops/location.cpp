#include "location.hpp"

#include "fail.hpp"

namespace headrace {

void check_path(const std::string& path) {
  if (path.find('\0') != std::string::npos)
    fail(ErrorKind::argument, "the path {} holds a NUL", quote(path));
  for (const auto* scheme : {"http://", "https://", "s3://", "hf://"}) {
    if (!path.starts_with(scheme)) continue;
    fail(ErrorKind::argument, "{} locations are not supported; download the file first", scheme);
  }
}

}  // namespace headrace
