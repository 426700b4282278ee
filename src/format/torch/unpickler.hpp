// Reading the pickles in PyTorch's files. python/headrace/_formats/pickles.py does that, and says
// in JSON what a pickle describes. The Python package runs that file in its own process. Any other
// program runs a copy that is built into the library, in a child process.
#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "headrace/tensor.hpp"
#include "util/error.hpp"

namespace headrace::format::torch {

/// The first byte of a request. The pickle follows it.
enum class PickleKind : char {
  archive = 'A',  ///< The member data.pkl of a zip file.
  legacy = 'L',   ///< The object and the list of storages, from a file that is no zip archive.
  dcp = 'D',      ///< The file .metadata of a distributed checkpoint.
};

/// Returns the answer to a request. It is called from any thread.
using Unpickler = std::string (*)(std::string_view request);
/// Replaces the child process. Call it before any file is opened.
void set_unpickler(Unpickler unpickler);

/// While the result lasts, a child process that has been started stays, since importing PyTorch
/// takes seconds. This call starts none.
std::shared_ptr<void> keep_unpickler();

/// What a pickle describes. Throws if the pickle is refused, or if there is no Python with PyTorch.
nlohmann::json unpickle(PickleKind kind, std::string_view pickle, std::string_view file);

/// These two read parts of an answer, and throw a JSON exception for a part of another type.
std::uint64_t count_from(const nlohmann::json& json);
Shape shape_from(const nlohmann::json& json);

/// Returns `read()`, but turns a JSON exception into an error that names `file`.
template <class Read>
auto reading_answer(std::string_view file, Read read) {
  try {
    return read();
  } catch (const nlohmann::json::exception&) {
    fail(ErrorKind::format, "{}: its pickle is damaged: a name or a size is malformed", file);
  }
}

}  // namespace headrace::format::torch
