#include "remote_space.hpp"

#include "cached_store.hpp"
#include "fail.hpp"
#include "hub.hpp"
#include "hub_cache.hpp"
#include "object_store.hpp"
#include "s3.hpp"
#include "upload_store.hpp"
#include "url.hpp"

namespace headrace {
namespace {

// As a browser would take it, with spaces and accents.
std::string encoded(const std::string& url) {
  const Url parts(url);
  const std::string_view rest(parts.host.end(), std::string_view(url).end());
  return url.substr(0, url.size() - rest.size()) + percent_encoded(rest, "/?#%:@!$&'()*+,;=[]");
}

void refuse_folder(const std::string& url) {
  if (file_name_of(url).empty())
    fail(ErrorKind::argument, "{}: names a folder, and no object", url);
}

class RemoteSpace final : public ObjectSpace {
 public:
  RemoteSpace(const Settings& settings, OpenFile open_file)
      : network_(std::make_shared<Network>(settings)), open_file_(std::move(open_file)) {
    if (!settings.cache_dir.empty()) cache_.emplace(settings);
  }

  std::unique_ptr<Store> open(const std::string& url, Opening opening) override {
    if (opening == Opening::update || opening == Opening::create) {
      fail(ErrorKind::argument,
           "{}: an object cannot be written in ranges; use save, or write a file and copy it with "
           "'headrace cp'",
           shown(url));
    }
    if (opening == Opening::draft) return open_upload_store(link_to_change(url));
    return Url(url).scheme == "hf" ? open_on_hub(url) : open_object(link_to(url));
  }

  std::string pin(const std::string& url) override {
    return Url(url).scheme == "hf" ? hub_.pin(url) : url;
  }

  std::optional<std::vector<ListedObject>> list(const std::string& folder, Reach reach) override {
    const Url url(folder);
    if (url.is_http()) return std::nullopt;
    return url.scheme == "s3" ? s3_.list(folder, reach) : hub_.list(hub_.pin(folder), reach);
  }

  void remove(const std::string& url) override {
    link_to_change(url).perform({.action = "remove", .method = "DELETE", .also_fine = 404});
  }

 private:
  std::unique_ptr<Store> open_object(Link link) {
    auto object = std::make_unique<HttpObject>(std::move(link));
    if (!cache_ || !object->is_cacheable()) return std::make_unique<ObjectStore>(std::move(object));
    return open_cached_store(std::move(object), *cache_, open_file_);
  }

  std::unique_ptr<Store> open_on_hub(const std::string& url) {
    refuse_folder(url);
    const std::string pinned = hub_.pin(url);
    const auto file = cached_file(HubAddress(pinned));
    Link link = hub_.link_to(pinned);
    return file ? open_hub_file(std::move(link), *file, open_file_) : open_object(std::move(link));
  }

  // For HTTP and S3.
  Link link_to(const std::string& url) {
    if (Url(url).is_http()) return {network_, std::make_shared<Target>(shown(url), encoded(url))};
    refuse_folder(url);
    return s3_.link_to(url);
  }

  Link link_to_change(const std::string& url) {
    check_writable(url);
    return link_to(url);
  }

  const std::shared_ptr<Network> network_;
  const OpenFile open_file_;
  S3 s3_{network_};
  Hub hub_{network_};
  std::optional<CacheFolder> cache_;
};

}  // namespace

std::shared_ptr<ObjectSpace> make_remote_space(const Settings& settings, OpenFile open_file) {
  return std::make_shared<RemoteSpace>(settings, std::move(open_file));
}

}  // namespace headrace
