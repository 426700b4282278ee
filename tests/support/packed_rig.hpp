// A Rig with a model that is worth packing.
#pragma once

#include "rig.hpp"

namespace headrace::test {

// A third of the tensors stay random, and the rest shrink in one plane or in all.
inline TestModel packable_model(Random& random, unsigned tensors) {
  TestModel model = mixed_model(random, tensors);
  model.push_back(random_tensor(random, {"wide", DType::bf16, {301, 1023}}));
  model.push_back(random_tensor(random, {"noise", DType::f32, {70'001}}));
  model.push_back(random_tensor(random, {"runs", DType::f64, {97, 401}}));
  for (std::size_t i = 0; i < model.size(); ++i) {
    const std::size_t kind = (model.size() - i) % 3;
    Bytes& bytes = model[i].bytes;
    for (std::size_t at = 1; kind != 2 && at < bytes.size(); at += kind == 0 ? 2 : 1)
      bytes[at] = static_cast<char>(at / 512 % 2);
  }
  return model;
}

class PackedRig : public Rig {
 protected:
  Report pack(const TestModel& tensors, Codec codec = Codec::ans) {
    return save(on_device(tensors), path, {.engine = options().engine, .codec = codec});
  }

  void expect_slices(const fs::path& source, LoadOptions wanted) {
    for (const Stored& tensor : model)
      wanted.slices[tensor.info.name] = random_slices(random, tensor.info.shape);
    const Loaded loaded = load(source, wanted);
    for (const Stored& tensor : model) {
      const std::string& name = tensor.info.name;
      expect_tensor(loaded.tensors.at(name), expected(tensor, wanted.slices[name], wanted.dtype));
    }
  }

  static std::string decoder(Codec codec = Codec::ans) {
    return GetParam() != Hardware::host && codec == Codec::ans ? "gpu" : "cpu";
  }

  const TestModel model = packable_model(random, 40);
  const fs::path path = folder.path() / "model.hrpack";
};

}  // namespace headrace::test
