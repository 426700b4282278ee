#include "draft.hpp"

#include "fail.hpp"
#include "index.hpp"

namespace headrace {

std::unique_ptr<Draft> begin_draft(const std::filesystem::path& folder, std::string_view subject,
                                   const WriteContext& context) {
  return is_url(folder) ? begin_bucket_draft(context)
                        : begin_folder_draft(folder, subject, context);
}

void Draft::write_text(Store& store, std::string_view text) {
  check_listing_size(text.size());
  if (store.remote() != nullptr) store.reserve({0, text.size()});
  store.write(0, std::as_bytes(std::span(text)));
  store.sync();
}

void Draft::between_sweeps(const std::function<void()>& sweep, const std::function<void()>& work) {
  const auto try_sweep = [&] {
    try {
      is_swept_ = false;
      sweep();
      is_swept_ = true;
    } catch (const Error& error) {
      context_.tally.fallback({"sweep_failed",
                               fmt::format("Old files were left: {}.", error.what()),
                               "The next save tries again."});
    }
  };
  try_sweep();
  try {
    work();
  } catch (...) {
    const PollScope scope(brief_patience());
    try_sweep();
    throw;
  }
  try_sweep();
}

}  // namespace headrace
