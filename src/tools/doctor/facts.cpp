#include "tools/doctor/facts.hpp"

#include "node/json_text.hpp"
#include "util/error.hpp"
#include "util/json_output.hpp"

namespace headrace::tools::doctor {
namespace {

constexpr int capture_version = 1;
constexpr int max_nesting = 64;

// Each `fields` overload calls `f(key, member)` for every member. The key is the member's name, so
// renaming a member changes the capture format.
#define FIELD(member) f(#member, of.member)

void fields(PciNode& of, auto f) {
  FIELD(kind), FIELD(parent), FIELD(address), FIELD(id), FIELD(name), FIELD(system_names);
  FIELD(numa), FIELD(link_rate), FIELD(speed), FIELD(max_speed), FIELD(width), FIELD(max_width);
  FIELD(acs), FIELD(iommu), FIELD(largest_bar), FIELD(temperature), FIELD(temperature_limit);
  FIELD(interrupts), FIELD(interrupt_cpus), FIELD(has_local_interrupts);
}

void fields(StorageLayer& of, auto f) {
  FIELD(depth), FIELD(kind), FIELD(name), FIELD(detail), FIELD(transport), FIELD(address);
}

void fields(node::Mount& of, auto f) {
  FIELD(device), FIELD(point), FIELD(type), FIELD(source), FIELD(options);
}

void fields(StorageFacts& of, auto f) { FIELD(mount), FIELD(layers), FIELD(has_udev_data); }

void fields(storage::cufile::NodeState& of, auto f) {
  FIELD(forces_compat), FIELD(uses_p2pdma), FIELD(has_driver), FIELD(has_devices);
  FIELD(lacks_module_list);
}

void fields(HostFacts& of, auto f) {
  FIELD(kernel), FIELD(architecture), FIELD(is_virtual), FIELD(memlock), FIELD(uring_error);
  FIELD(options_error), FIELD(direct_disabled), FIELD(gds), FIELD(cufile_config_error);
  FIELD(cufile_flags), FIELD(cufile_lists), FIELD(nvfs_hooks), FIELD(has_peer_memory),
      FIELD(nvidia_driver);
  FIELD(has_static_bar1), FIELD(kernel_has_p2pdma), FIELD(nvme_multipath), FIELD(uses_dmabuf);
}

void fields(Reason& of, auto f) { FIELD(code), FIELD(message), FIELD(fix); }

void fields(TrialFacts& of, auto f) {
  FIELD(gpus), FIELD(gpu), FIELD(file), FIELD(link_elsewhere), FIELD(storage_rate),
      FIELD(copy_rate);
  FIELD(cufile_version), FIELD(bytes), FIELD(route), FIELD(refusal);
}

void fields(Facts& of, auto f) {
  FIELD(is_topology_only), FIELD(path), FIELD(host), FIELD(nodes), FIELD(numa_nodes);
  FIELD(storage), FIELD(trial), FIELD(errors), FIELD(step), FIELD(ending), FIELD(ending_detail);
}

#undef FIELD

template <class T>
concept Record = requires(T& value) { fields(value, [](const char*, auto&) {}); };
template <class T>
concept Optional = requires(T& value) { value.has_value(); };
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;

// Returns null for an unset or empty value, so that the caller omits its key.
template <class T>
Json serialize(T& value) {
  if constexpr (Optional<T>) {
    return value ? serialize(*value) : Json();
  } else if constexpr (Record<T>) {
    Json object = Json::object();
    fields(value, [&](const char* key, auto& member) {
      if (Json json = serialize(member); !json.is_null()) object[key] = std::move(json);
    });
    return object;
  } else if constexpr (List<T>) {
    Json list;
    for (auto& item : value) list.push_back(serialize(item));
    return list;
  } else if constexpr (requires { value.empty(); }) {
    return value.empty() ? Json() : Json(value);
  } else {
    return value;
  }
}

template <class T>
void read(const nlohmann::json& json, T& value, const char*& last_key) {
  if (json.is_null()) return;
  if constexpr (Optional<T>) {
    read(json, value.emplace(), last_key);
  } else if constexpr (Record<T>) {
    const auto& object = json.get_ref<const nlohmann::json::object_t&>();
    fields(value, [&](const char* key, auto& member) {
      const auto found = object.find(key);
      if (found != object.end()) read(found->second, member, last_key = key);
    });
  } else if constexpr (List<T>) {
    for (const auto& item : json.get_ref<const nlohmann::json::array_t&>()) {
      read(item, value.emplace_back(), last_key);
    }
  } else {
    json.get_to(value);
  }
}

void check_shapes(const Facts& facts, std::string_view file) {
  std::vector<int> depths;
  for (const PciNode& node : facts.nodes) {
    const bool fits =
        depths.empty() ? node.parent == -1 : node.parent >= 0 && node.parent < std::ssize(depths);
    if (fits) depths.push_back(depths.empty() ? 0 : depths[static_cast<unsigned>(node.parent)] + 1);
    if (!fits || depths.back() > max_nesting)
      fail(ErrorKind::format, "{}: its nodes are not a tree", file);
  }
  if (!facts.storage) return;
  for (const StorageLayer& layer : facts.storage->layers) {
    if (layer.depth < 0 || layer.depth > max_nesting)
      fail(ErrorKind::format, "{}: a layer has the depth {}", file, layer.depth);
  }
}

}  // namespace

std::string facts_to_json(const Facts& facts, int indent) {
  Json json{{version_key, capture_version}};
  Facts copy = facts;
  json.update(serialize(copy));
  return ascii_text(json, indent);
}

Facts parse_facts(std::string_view text, std::string_view file) {
  const auto json = node::parse_json_object(text, file, ErrorKind::format);
  if (!json.contains(version_key)) {
    fail(ErrorKind::format, "{}: was not made by 'headrace doctor --capture'", file);
  }
  if (json[version_key] != capture_version) {
    fail(ErrorKind::format, "{}: is of version {}, but this Headrace reads only {}; upgrade it",
         file, quote(json[version_key].dump()), capture_version);
  }
  Facts facts;
  const char* key = "";
  try {
    read(json, facts, key);
  } catch (const nlohmann::json::exception& error) {
    fail(ErrorKind::format, "{}: has a bad value at '{}': {}", file, key,
         node::json_error_text(error));
  }
  check_shapes(facts, file);
  return facts;
}

}  // namespace headrace::tools::doctor
