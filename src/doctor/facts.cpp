#include "facts.hpp"

#include "fail.hpp"
#include "json_output.hpp"
#include "json_text.hpp"

namespace headrace::checkup {
namespace {

constexpr int version = 1;
constexpr int deepest = 64;

// Each of these calls `f` with the key and the member, for every member.
#define FIELD(member) f(#member, of.member)

void fields(Node& of, auto f) {
  FIELD(kind), FIELD(parent), FIELD(address), FIELD(id), FIELD(name), FIELD(system_names);
  FIELD(numa), FIELD(link_rate), FIELD(speed), FIELD(max_speed), FIELD(width), FIELD(max_width);
  FIELD(acs), FIELD(iommu), FIELD(largest_bar), FIELD(temperature), FIELD(temperature_limit);
  FIELD(interrupts), FIELD(interrupt_cpus), FIELD(has_local_interrupts);
}

void fields(Layer& of, auto f) {
  FIELD(depth), FIELD(kind), FIELD(name), FIELD(detail), FIELD(transport), FIELD(address);
}

void fields(Mount& of, auto f) {
  FIELD(device), FIELD(point), FIELD(type), FIELD(source), FIELD(options);
}

void fields(Storage& of, auto f) { FIELD(mount), FIELD(layers), FIELD(has_udev_data); }

void fields(cufile::NodeState& of, auto f) {
  FIELD(forces_compat), FIELD(uses_p2pdma), FIELD(has_driver), FIELD(has_devices);
  FIELD(lacks_module_list);
}

void fields(Host& of, auto f) {
  FIELD(kernel), FIELD(architecture), FIELD(is_virtual), FIELD(memlock), FIELD(uring_error);
  FIELD(options_error), FIELD(direct_disabled), FIELD(gds), FIELD(cufile_config_error);
  FIELD(cufile_flags), FIELD(cufile_lists), FIELD(nvfs_hooks), FIELD(has_peer_memory),
      FIELD(nvidia_driver);
  FIELD(has_static_bar1), FIELD(kernel_has_p2pdma), FIELD(nvme_multipath), FIELD(uses_dmabuf);
}

void fields(Reason& of, auto f) { FIELD(code), FIELD(message), FIELD(fix); }

void fields(Trial& of, auto f) {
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

// Null for what is unset or empty, which is left out.
template <class T>
Json written(T& value) {
  if constexpr (Optional<T>) {
    return value ? written(*value) : Json();
  } else if constexpr (Record<T>) {
    Json object = Json::object();
    fields(value, [&](const char* key, auto& member) {
      if (Json json = written(member); !json.is_null()) object[key] = std::move(json);
    });
    return object;
  } else if constexpr (List<T>) {
    Json list;
    for (auto& item : value) list.push_back(written(item));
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
  for (const Node& node : facts.nodes) {
    const bool fits =
        depths.empty() ? node.parent == -1 : node.parent >= 0 && node.parent < std::ssize(depths);
    if (fits) depths.push_back(depths.empty() ? 0 : depths[static_cast<unsigned>(node.parent)] + 1);
    if (!fits || depths.back() > deepest)
      fail(ErrorKind::format, "{}: its nodes are not a tree", file);
  }
  if (!facts.storage) return;
  for (const Layer& layer : facts.storage->layers) {
    if (layer.depth < 0 || layer.depth > deepest)
      fail(ErrorKind::format, "{}: a layer has the depth {}", file, layer.depth);
  }
}

}  // namespace

std::string to_json(const Facts& facts, int indent) {
  Json json{{version_key, version}};
  Facts copy = facts;
  json.update(written(copy));
  return ascii_text(json, indent);
}

Facts parse_facts(std::string_view text, std::string_view file) {
  const auto json = parse_json_object(text, file, ErrorKind::format);
  if (!json.contains(version_key)) {
    fail(ErrorKind::format, "{}: was not made by 'headrace doctor --capture'", file);
  }
  if (json[version_key] != version) {
    fail(ErrorKind::format, "{}: is of version {}, but this Headrace reads only {}; upgrade it",
         file, quote(json[version_key].dump()), version);
  }
  Facts facts;
  const char* key = "";
  try {
    read(json, facts, key);
  } catch (const nlohmann::json::exception& error) {
    fail(ErrorKind::format, "{}: has a bad value at '{}': {}", file, key, json_error_text(error));
  }
  check_shapes(facts, file);
  return facts;
}

}  // namespace headrace::checkup
