#pragma once

#include <pugixml.hpp>
#include <string>
#include <string_view>

#include "fail.hpp"
#include "failures.hpp"
#include "text.hpp"

namespace headrace {

/// The body of a reply of S3's.
class Xml {
 public:
  /// Throws, as a failure to do `action` to `location`, unless it is whole and has that root.
  Xml(std::string_view text, const char* root, std::string_view location, std::string_view action) {
    text = trim(text);
    if (document_.load_buffer(text.data(), text.size())) root_ = document_.child(root);
    if (root_) return;
    throw protocol_failure(
        location, action, fmt::format("the reply is no {}; check that the endpoint is S3's", root));
  }

  const pugi::xml_node& root() const { return root_; }
  /// The text of a child of the root; empty where there is none.
  std::string operator[](const char* child) const { return root_.child_value(child); }

 private:
  pugi::xml_document document_;
  pugi::xml_node root_;
};

}  // namespace headrace
