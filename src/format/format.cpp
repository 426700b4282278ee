#include "format/format.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "format/gguf/gguf.hpp"
#include "format/npy/npy.hpp"
#include "format/packed/packed.hpp"
#include "format/safetensors/safetensors.hpp"
#include "format/torch/torch_file.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::format {
namespace {

std::vector<const Format*>& format_table() {
  return made_once([] {
    return std::vector<const Format*>{
        &npy::npy_format,
        &safetensors::safetensors_format,
        &packed::packed_format,
    };
  });
}

// Only the files of a model are in these formats, so datasets never take a shard for one of them.
constexpr std::array model_only_formats{&torch::torch_format, &gguf::gguf_format};

const Format* first_format(std::span<const Format* const> among, auto is_wanted) {
  const auto found = std::ranges::find_if(among, is_wanted);
  return found == among.end() ? nullptr : *found;
}

const Format* sniff_among(std::span<const Format* const> among, std::string_view start) {
  return first_format(among, [&](const Format* format) { return format->sniff(start); });
}

const Format* named_among(std::span<const Format* const> among, std::string_view name) {
  const std::string lower = lower_case(name);
  return first_format(among, [&](const Format* format) {
    return std::ranges::any_of(format->extensions,
                               [&](std::string_view each) { return lower.ends_with(each); });
  });
}

}  // namespace

std::span<const Format* const> formats() { return format_table(); }

const Format* sniff_format(std::string_view start) { return sniff_among(formats(), start); }

const Format* format_for_name(std::string_view name) { return named_among(formats(), name); }

bool is_model_file_name(std::string_view name) {
  const Format* format = format_for_name(name);
  return format != nullptr ? format->holds_models
                           : named_among(model_only_formats, name) != nullptr;
}

std::string format_extensions() {
  std::string text;
  for (const Format* format : formats()) {
    for (const std::string_view each : format->extensions)
      text.append(text.empty() ? "" : ", ").append(each);
  }
  return text.replace(text.rfind(", "), 2, " or ");
}

TensorIndex parse_model_file(const FileProbe& file, bool wants_checksums) {
  const Format* format = sniff_format(file.start);
  if (format == nullptr) format = sniff_among(model_only_formats, file.start);
  // Safetensors has no magic number, so its parser has the last word, and explains a refusal.
  if (format == nullptr || !format->holds_models) format = &safetensors::safetensors_format;
  return format->parse(file, wants_checksums);
}

ScopedFormat::ScopedFormat(const Format& format) { format_table().push_back(&format); }
ScopedFormat::~ScopedFormat() { format_table().pop_back(); }

}  // namespace headrace::format
