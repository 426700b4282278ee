#include "storage/s3/multipart.hpp"

#include <random>
#include <sstream>

#include "storage/location.hpp"
#include "storage/s3/xml.hpp"

namespace headrace::storage::s3 {
namespace {

constexpr const char* marker_header = "x-amz-meta-headrace-upload";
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

UploadMarker::UploadMarker() {
  std::random_device random;
  value_ = fmt::format("{:08x}{:08x}", random(), random());
}

std::string UploadMarker::header() const { return fmt::format("{}: {}", marker_header, value_); }

bool UploadMarker::is_on(const http::RetryingClient& object) const {
  return object.perform({.range = Extent{0, 1}, .accepted_status = 404}).header(marker_header) ==
         value_;
}

std::optional<http::Reply> write_if_absent(const http::RetryingClient& object,
                                           http::RequestSpec request, const UploadMarker& marker) {
  constexpr long precondition_failed = 412;
  request.headers.emplace_back("If-None-Match: *");
  request.accepted_status = precondition_failed;
  http::Reply reply = object.perform(std::move(request));
  if (reply.status != precondition_failed) return reply;
  if (marker.is_on(object)) return std::nullopt;
  throw Error(ErrorKind::storage, object.name() + ": another writer has made it first",
              ErrorCause::already_exists);
}

MultipartUpload::MultipartUpload(http::RetryingClient client, std::size_t parts)
    : client_(std::move(client)), tags_(parts) {
  const http::Reply reply = client_.perform(
      {.action = action, .method = "POST", .query = "uploads=", .headers = {marker_.header()}});
  const std::string id =
      XmlReply(reply.text, "InitiateMultipartUploadResult", client_.name(), action)["UploadId"];
  // Without an id, each part would replace the object, and an abort would remove it.
  if (id.empty())
    throw http::protocol_failure(client_.name(), action, "the server gave the upload no id");
  query_ = "uploadId=" + percent_encoded(id);
}

MultipartUpload::~MultipartUpload() {
  if (is_complete_) return;
  try {
    const auto scope = CancelScope::for_cleanup();
    client_.perform({.action = "abort", .method = "DELETE", .query = query_});
  } catch (...) {  // NOLINT(bugprone-empty-catch): the failure that led here is the one to report
  }
}

void MultipartUpload::start(std::size_t part, std::span<const std::byte> bytes, CancelToken cancel,
                            DoneCallback done) {
  client_.start(
      {.action = action,
       .method = "PUT",
       .query = fmt::format("partNumber={}&{}", part + 1, query_),
       .body = bytes},
      cancel,
      [this, part, done = std::move(done)](std::exception_ptr error, const http::Reply& reply) {
        tags_[part] = reply.header("etag");
        done(std::move(error));
      });
}

void MultipartUpload::complete(bool if_absent) {
  const std::string text = completion_text(tags_);
  const http::RequestSpec request{.action = "complete the upload",
                                  .method = "POST",
                                  .query = query_,
                                  .headers = {"Content-Type: application/xml"},
                                  .body = std::as_bytes(std::span(text)),
                                  .answers_late = true};
  try {
    const auto reply =
        if_absent ? write_if_absent(client_, request, marker_) : client_.perform(request);
    if (reply)
      const XmlReply result(reply->text, "CompleteMultipartUploadResult", client_.name(), action);
  } catch (const Error& error) {
    // If the first try succeeded and its reply was lost, a second try finds no upload.
    const bool may_be_done =
        error.kind() == ErrorKind::not_found || error.cause() == ErrorCause::protocol;
    if (!may_be_done || !marker_.is_on(client_)) throw;
  }
  is_complete_ = true;
}

}  // namespace headrace::storage::s3
