#include "storage/backend.hpp"

#include <map>

#include "node/settings.hpp"
#include "storage/cache/node_cache.hpp"
#include "storage/http/network.hpp"
#include "storage/local/local_backend.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::storage {
namespace {

// Passes each call to the backend of the location's scheme.
class SchemeDispatcher final : public Backend {
 public:
  SchemeDispatcher(const node::Settings& settings, OpenFile open_file)
      : context_{std::make_shared<http::Network>(settings),
                 local::make_local_backend(settings, std::move(open_file))} {
    for (const Scheme* scheme : schemes()) by_scheme_[scheme] = scheme->make_backend(context_);
    if (!settings.cache_dir.empty()) cache_.emplace(settings);
  }

  std::unique_ptr<Store> open(const Location& file, Opening opening) override {
    if (!file.is_local() && (opening == Opening::update || opening == Opening::create)) {
      fail(ErrorKind::argument,
           "{}: an object cannot be written in ranges; use save, or write a file and copy it with "
           "'headrace cp'",
           file.redacted());
    }
    if (opening == Opening::write_once) file.check_writable();
    auto store = of(file).open(file, opening);
    if (file.is_local() || !cache_) return store;
    return cache::with_node_cache(std::move(store), *cache_, context_);
  }

  Location resolve(const Location& location) override { return of(location).resolve(location); }
  std::optional<std::vector<ListEntry>> try_list(const Location& folder, ListDepth depth) override {
    return of(folder).try_list(folder, depth);
  }
  bool exists(const Location& location) override { return of(location).exists(location); }
  bool is_folder(const Location& location) override { return of(location).is_folder(location); }
  void create_empty(const Location& file) override { of(file).create_empty(file); }
  void remove(const Location& file) override { of(file).remove(file); }
  bool make_folders(const Location& folder) override { return of(folder).make_folders(folder); }
  void remove_empty_folder(const Location& folder) override {
    of(folder).remove_empty_folder(folder);
  }
  void sync_folder(const Location& folder) override { of(folder).sync_folder(folder); }
  std::unique_ptr<Transaction> begin_commit(const Location& folder,
                                            TransactionOptions options) override {
    return of(folder).begin_commit(folder, std::move(options));
  }
  bool has_unfinished_commit(const Location& folder, std::string_view subject) override {
    return of(folder).has_unfinished_commit(folder, subject);
  }

 private:
  Backend& of(const Location& location) const {
    return location.is_local() ? *context_.local : *by_scheme_.at(location.url().scheme);
  }

  const BackendContext context_;
  std::map<const Scheme*, std::shared_ptr<Backend>> by_scheme_;
  std::optional<cache::CacheFolder> cache_;
};

[[noreturn]] void fail_read_only(const Location& location) {
  location.check_writable();
  fail(ErrorKind::argument, "{}: its backend cannot remove or commit files", location.redacted());
}

}  // namespace

std::shared_ptr<Backend> make_storage(const node::Settings& settings, OpenFile open_file) {
  return std::make_shared<SchemeDispatcher>(settings, std::move(open_file));
}

bool Backend::exists(const Location& location) {
  return !location.names_folder() && open_if_exists(location) != nullptr;
}

bool Backend::is_folder(const Location& location) {
  try {
    const auto entries = try_list(location, ListDepth::children);
    return entries && !entries->empty();
  } catch (const Error& error) {
    if (!may_be_absent(error)) throw;
    return false;
  }
}

void Backend::create_empty(const Location& file) {
  file.check_writable();
  const auto store = open(file, Opening::write_once);
  store->reserve({0, 0});
  store->sync();
}

void Backend::remove(const Location& file) { fail_read_only(file); }

// NOLINTBEGIN(performance-unnecessary-value-param): overrides keep the options
std::unique_ptr<Transaction> Backend::begin_commit(const Location& folder,
                                                   TransactionOptions /*options*/) {
  fail_read_only(folder);
}
// NOLINTEND(performance-unnecessary-value-param)

std::vector<ListEntry> Backend::list(const Location& folder, ListDepth depth) {
  if (auto entries = try_list(folder, depth)) return std::move(*entries);
  fail(ErrorKind::argument, "{}: this server does not list folders; name a file",
       folder.redacted());
}

std::unique_ptr<Store> Backend::open_if_exists(const Location& file) {
  try {
    return open(file, Opening::immutable);
  } catch (const Error& error) {
    if (file.is_local() ? error.kind() != ErrorKind::not_found : !may_be_absent(error)) throw;
    return nullptr;
  }
}

std::vector<std::string> Backend::visible_names(const Location& folder) {
  std::vector<std::string> names;
  for (ListEntry& entry : list(folder, ListDepth::children)) {
    if (!entry.name.starts_with('.')) names.push_back(std::move(entry.name));
  }
  return names;
}

std::vector<std::string> Backend::names_if_any(const Location& folder) {
  std::vector<std::string> names;
  if (!folder.is_local()) {
    for (ListEntry& entry : list(folder, ListDepth::children))
      names.push_back(std::move(entry.name));
    return names;
  }
  try {
    return visible_names(folder);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found && error.cause() != ErrorCause::not_a_folder) throw;
    return names;
  }
}

void Backend::check_not_shadowed(const Location& folder) {
  if (folder.is_local() || !exists(folder)) return;
  throw Error(ErrorKind::storage,
              fmt::format("{}: is an object, and would hide a folder of that name; remove it",
                          folder.redacted()),
              ErrorCause::already_exists);
}

void check_names_object(const Location& location) {
  if (location.names_folder())
    fail(ErrorKind::argument, "{}: names a folder, and no object", location.redacted());
}

bool may_be_absent(const Error& error) {
  return error.kind() == ErrorKind::not_found || error.cause() == ErrorCause::denied;
}

void for_each_file(bool are_remote, std::size_t count,
                   const std::function<void(std::size_t)>& each) {
  if (are_remote) return parallel_for(count, each);
  for (std::size_t i = 0; i < count; ++i) each(i);
}

}  // namespace headrace::storage
