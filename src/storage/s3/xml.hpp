#pragma once

#include <pugixml.hpp>
#include <string>
#include <string_view>

#include "storage/http/failures.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {

/// The parsed XML body of a reply from S3.
class XmlReply {
 public:
  /// Throws "`location`: cannot `action`" unless the text is complete and has this root element.
  XmlReply(std::string_view text, const char* root, std::string_view location,
           std::string_view action) {
    text = trim(text);
    if (document_.load_buffer(text.data(), text.size())) root_ = document_.child(root);
    if (root_) return;
    throw http::protocol_failure(
        location, action, fmt::format("the reply is no {}; check that the endpoint is S3's", root));
  }

  const pugi::xml_node& root() const { return root_; }
  /// The text of a child of the root; empty where there is none.
  std::string operator[](const char* child) const { return root_.child_value(child); }

 private:
  pugi::xml_document document_;
  pugi::xml_node root_;
};

}  // namespace headrace::storage::s3
