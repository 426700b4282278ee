// save_bare: writing the very file that the safetensors package would.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "checkpoint/commit.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/save_job.hpp"

namespace headrace::checkpoint {
namespace {

// The safetensors package stores tensors in this order of dtypes, and then by name.
constexpr std::array package_dtype_order{
    DType::u64,     DType::i64,         DType::f64,         DType::c64,     DType::f32,
    DType::u32,     DType::i32,         DType::bf16,        DType::f16,     DType::u16,
    DType::i16,     DType::f8_e5m2fnuz, DType::f8_e4m3fnuz, DType::f8_e8m0, DType::f8_e4m3,
    DType::f8_e5m2, DType::i8,          DType::u8,          DType::f6_e3m2, DType::f6_e2m3,
    DType::f4,      DType::boolean};

void write_bare(const storage::Location& file, const Metadata& metadata,
                const std::vector<SaveTensor>& tensors, const WriteContext& context) {
  NewShard shard{.metadata = metadata, .is_bare = true};
  for (const SaveTensor& tensor : tensors) shard.tensors.push_back(&tensor);
  std::ranges::stable_sort(shard.tensors, {}, [](const SaveTensor* tensor) {
    return std::ranges::find(package_dtype_order, tensor->info.dtype);
  });
  Commit commit(file.parent(), file.name(), context);
  shard.location = commit.add_file(file, Permissions{S_IRUSR | S_IWUSR, ::geteuid(), ::getegid()});
  write_shards({&shard, 1}, context);
  commit.publish(Commit::group_of(file));
}

}  // namespace

Report save_bare(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
                 const SaveOptions& options) {
  const storage::Location file = storage::Location::parse(path).absolute();
  return run_save(file, save_tensors_of(tensors, options.stream), options, options.stream,
                  std::bind_front(write_bare, file, options.metadata));
}

}  // namespace headrace::checkpoint
