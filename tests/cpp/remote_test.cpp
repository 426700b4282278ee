// URLs through the whole pipeline.
#include <fstream>
#include <future>

#include "rig.hpp"
#include "web_server.hpp"

namespace headrace::test {
namespace {

using testing::Contains;
using testing::Key;
using testing::Not;

WebServer::Fault now_and_then(unsigned request) {
  constexpr std::array kinds{WebServer::Fault::cut, WebServer::Fault::unavailable,
                             WebServer::Fault::reset};
  return request % 5 == 1 ? kinds.at(request % 3) : WebServer::Fault::none;
}

class Remote : public Rig {
 protected:
  Remote() {
    settings.s3_endpoint = server.url();
    settings.credentials = [] { return Credentials{"id", "secret"}; };
  }

  void use_cache() { settings.cache_dir = folder.path(); }

  WebServer server;
  const TestModel model = mixed_model(random, 120);
  const Bytes content = serialise(model);
  const std::string url = server.put("/bucket/model.safetensors", content);
};

TEST_P(Remote, LoadsThroughTransientFaults) {
  server.script(now_and_then);
  for (const std::string& source : {url, std::string("s3://bucket/model.safetensors")}) {
    const Loaded loaded = load(source, options());
    expect_model(loaded, model);
    EXPECT_EQ(loaded.report.routes.at(Route::remote), loaded.report.bytes);
  }
}

TEST_P(Remote, SlicesAndConvertsWhateverTheCacheHolds) {
  for (int round = 0; round < 6; ++round) {
    if (round == 1) use_cache();
    LoadOptions wanted = options();
    if (round % 2 == 0) wanted.dtype = DType::bf16;
    for (const Stored& tensor : model)
      wanted.slices[tensor.info.name] = random_slices(random, tensor.info.shape);
    const Loaded loaded = load(url, wanted);
    for (const Stored& tensor : model) {
      const std::string& name = tensor.info.name;
      expect_tensor(loaded.tensors.at(name), expected(tensor, wanted.slices[name], wanted.dtype));
    }
  }
}

TEST_P(Remote, EnginesThatShareACacheShareADownload) {
  use_cache();
  std::vector<std::future<Loaded>> loads(3);
  for (auto& each : loads)
    each = std::async(std::launch::async, [&, own = options()] { return load(url, own); });
  for (auto& each : loads) expect_model(each.get(), model);
  EXPECT_LT(server.sent_bytes(), 2 * content.size());
  for (const Route route : {Route::cached, Route::staged})
    expect_model(load(url, options(route)), model);
}

TEST_P(Remote, GoesBackToTheServerWhenTheCacheFails) {
  use_cache();
  load(url, options());
  for (const bool is_cached : {true, false}) {
    faults.is_cached = [=](Extent) { return is_cached; };
    faults.before_read = [bad = content.size() / 2](const storage::StoreTraits&, Extent extent,
                                                    bool) {
      if (extent.offset <= bad && extent.end() > bad)
        throw Error(ErrorKind::storage, "bad sector", EIO);
    };
    const Loaded loaded = load(url, options());
    expect_model(loaded, model);
    EXPECT_THAT(codes(loaded.report.fallbacks), Contains("cache_damaged"));
  }
  faults.before_read = nullptr;
  EXPECT_THAT(load(url, options()).report.routes, Not(Contains(Key(Route::remote))));
}

TEST_P(Remote, AFailureEndsTheRequestsThatHang) {
  settings.retry_seconds = 86400;
  for (int round = 0; round < 2; ++round, use_cache()) {
    server.script([](unsigned request) {
      if (request == 4) return WebServer::Fault::conflict;
      return request == 0 ? WebServer::Fault::none : WebServer::Fault::stall;
    });
    const LoadOptions same = options();
    EXPECT_TRUE(fails([&] { load(url, same); }, ErrorKind::storage, "status 409"));
    server.script(nullptr);
    expect_model(load(url, same), model);
  }
}

TEST_P(Remote, AnObjectThatChangesIsNeverMixed) {
  for (int round = 0; round < 2; ++round, use_cache()) {
    Reader reader(url, options());
    server.put("/bucket/model.safetensors", content);
    const auto read_all = [&] {
      for (const Stored& tensor : model) reader.get_tensor(tensor.info.name);
    };
    EXPECT_TRUE(fails(read_all, ErrorKind::storage, "was changed"));
  }
}

TEST_P(Remote, SavesInPartsOrAborts) {
  const TestModel large = even_model(3, 6 * MiB + 1);
  std::map<std::string, Tensor> tensors;
  for (const auto& [info, bytes] : large)
    tensors[info.name] = {info.dtype, info.shape, upload(bytes)};
  const LoadOptions loading = options();
  const SaveOptions saving{.engine = loading.engine};
  server.script([](unsigned request) {
    return request % 2 == 0 ? WebServer::Fault::unavailable : WebServer::Fault::none;
  });
  save_async(tensors, "s3://bucket/saved", saving).result();

  server.script([](unsigned request) {
    return request == 3 ? WebServer::Fault::conflict : WebServer::Fault::none;
  });
  tensors.begin()->second.memory = upload(Bytes(6 * MiB + 1, 'x'));
  EXPECT_TRUE(
      fails([&] { save(tensors, "s3://bucket/saved", saving); }, ErrorKind::storage, "status 409"));
  EXPECT_EQ(server.open_uploads(), 0U);
  server.script(nullptr);
  const Loaded loaded = load("s3://bucket/saved", loading);
  expect_model(loaded, large);
  EXPECT_TRUE(loaded.report.verified);
}

INSTANTIATE_TEST_SUITE_P(On, Remote, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
