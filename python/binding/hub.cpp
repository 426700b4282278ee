#include "hub.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cerrno>

#include "format/shard_index.hpp"
#include "model/folder.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "values.hpp"

namespace headrace::python {

void bind_hub(nb::module_& module) {
  module.attr("ENTRY_NAMES") =
      std::vector<std::string>(model::entry_names.begin(), model::entry_names.end());
  module.attr("MANIFEST_NAME") = format::manifest_name;
  module.attr("PACKED_EXTENSION") = format::packed_extension;
  module.def("shards_in_index", [](const nb::bytes& index) {
    const std::string path = path_from(index);
    const auto text = read_small_file(path, format::max_index_size);
    if (!text) throw system_failure(path, "read", errno);
    std::vector<std::string> shards;
    for (const auto& [shard, tensors] : format::parse_index(*text, path)) shards.push_back(shard);
    return shards;
  });
}

}  // namespace headrace::python
