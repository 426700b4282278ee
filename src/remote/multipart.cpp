#include "multipart.hpp"

#include <random>
#include <sstream>

#include "url.hpp"
#include "xml.hpp"

namespace headrace {
namespace {

constexpr const char* mark_header = "x-amz-meta-headrace-upload";
constexpr const char* action = "upload";

std::string completion_text(const std::vector<std::string>& tags) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  for (std::size_t i = 0; i < tags.size(); ++i) {
    pugi::xml_node part = root.append_child("Part");
    part.append_child("PartNumber").text() = std::to_string(i + 1).c_str();
    part.append_child("ETag").text() = tags[i].c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

}  // namespace

UploadMark::UploadMark() {
  std::random_device random;
  value_ = fmt::format("{:08x}{:08x}", random(), random());
}

std::string UploadMark::header() const { return fmt::format("{}: {}", mark_header, value_); }

bool UploadMark::is_on(const Link& object) const {
  return object.perform({.range = Extent{0, 1}, .also_fine = 404}).header(mark_header) == value_;
}

std::optional<Reply> write_if_absent(const Link& object, Errand request, const UploadMark& mark) {
  constexpr long precondition_failed = 412;
  request.headers.emplace_back("If-None-Match: *");
  request.also_fine = precondition_failed;
  Reply reply = object.perform(std::move(request));
  if (reply.status != precondition_failed) return reply;
  if (mark.is_on(object)) return std::nullopt;
  throw Error(ErrorKind::storage, object.name() + ": another writer has made it first", EEXIST);
}

Multipart::Multipart(Link link, std::size_t parts) : link_(std::move(link)), tags_(parts) {
  const Reply reply = link_.perform(
      {.action = action, .method = "POST", .query = "uploads=", .headers = {mark_.header()}});
  const std::string id =
      Xml(reply.text, "InitiateMultipartUploadResult", link_.name(), action)["UploadId"];
  // Without one, each part would replace the object, and an abort would remove it.
  if (id.empty()) throw protocol_failure(link_.name(), action, "the server gave the upload no id");
  query_ = "uploadId=" + percent_encoded(id);
}

Multipart::~Multipart() {
  if (is_complete_) return;
  try {
    const PollScope scope(brief_patience());
    link_.perform({.action = "abort", .method = "DELETE", .query = query_});
  } catch (...) {  // NOLINT(bugprone-empty-catch): the failure that led here is the one to report
  }
}

void Multipart::start(std::size_t part, std::span<const std::byte> bytes, IsAbandoned is_abandoned,
                      Ending done) {
  link_.start({.action = action,
               .method = "PUT",
               .query = fmt::format("partNumber={}&{}", part + 1, query_),
               .body = bytes},
              std::move(is_abandoned),
              [this, part, done = std::move(done)](std::exception_ptr error, const Reply& reply) {
                tags_[part] = reply.header("etag");
                done(std::move(error));
              });
}

void Multipart::complete(bool if_absent) {
  const std::string text = completion_text(tags_);
  const Errand request{.action = "complete the upload",
                       .method = "POST",
                       .query = query_,
                       .headers = {"Content-Type: application/xml"},
                       .body = std::as_bytes(std::span(text)),
                       .answers_late = true};
  try {
    const auto reply = if_absent ? write_if_absent(link_, request, mark_) : link_.perform(request);
    if (reply) const Xml result(reply->text, "CompleteMultipartUploadResult", link_.name(), action);
  } catch (const Error& error) {
    // After a reply that was lost, a second try finds no upload.
    const bool may_be_done = error.kind() == ErrorKind::not_found || error.system_error() == EPROTO;
    if (!may_be_done || !mark_.is_on(link_)) throw;
  }
  is_complete_ = true;
}

}  // namespace headrace
