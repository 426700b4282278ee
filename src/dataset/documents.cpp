#include "dataset/documents.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "device/record_gather.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::dataset {
namespace {

// An array of 64-bit numbers in a file. An index may have billions, so only the pages that searches
// have touched lately are kept. Thread-safe.
class StoredArray {
 public:
  StoredArray(Extent extent, std::uint64_t page_size, format::ReadExtent read)
      : extent_(extent), page_size_(page_size), read_(std::move(read)) {}

  std::uint64_t size() const { return extent_.size / 8; }

  std::uint64_t operator[](std::uint64_t index) {
    constexpr std::uint64_t max_kept_bytes = MiB;
    const std::uint64_t begin = align_down(8 * index, page_size_);
    std::unique_lock lock(mutex_);
    auto page = pages_.find(begin);
    if (page == pages_.end()) {
      lock.unlock();
      std::string bytes =
          read_({extent_.offset + begin, std::min(page_size_, extent_.size - begin)});
      lock.lock();
      if (pages_.size() * page_size_ > max_kept_bytes) pages_.clear();
      page = pages_.emplace(begin, std::move(bytes)).first;
    }
    return format::integer_at<std::uint64_t>(page->second, 8 * index - begin);
  }

 private:
  const Extent extent_;
  const std::uint64_t page_size_;
  const format::ReadExtent read_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::string> pages_;
};

// For an index of `documents` documents, of which number d begins at token `start_of(d)`.
FindDocuments search_index(std::uint64_t documents,
                           std::function<std::uint64_t(std::uint64_t)> start_of) {
  return [documents, start_of = std::move(start_of)](std::uint64_t first, std::uint64_t count) {
    std::uint64_t document = 0;
    for (std::uint64_t high = documents; document < high;) {
      const std::uint64_t middle = document + (high - document) / 2;
      start_of(middle) <= first ? document = middle + 1 : high = middle;
    }
    std::vector<std::uint64_t> starts;
    for (; document < documents; ++document) {
      const std::uint64_t start = start_of(document);
      if (start >= first + count) break;
      if (start > (starts.empty() ? first : starts.back())) starts.push_back(start);
    }
    return starts;
  };
}

FindDocuments search_megatron_index(const std::shared_ptr<storage::Store>& index,
                                    std::uint64_t width) {
  const auto [of_offsets, of_documents] =
      format::locate_megatron_arrays(model::probe_of(*index, model::read_start(*index)));
  const std::uint64_t page = index->remote() != nullptr ? 64 * KiB : 4 * KiB;
  const auto read = [index](Extent extent) {
    return model::read_text(*index, extent.offset, extent.size);
  };
  const auto offsets = std::make_shared<StoredArray>(of_offsets, page, read);
  const auto documents = std::make_shared<StoredArray>(of_documents, page, read);
  return search_index(documents->size(), [=](std::uint64_t document) {
    const std::uint64_t sequence = (*documents)[document];
    return sequence < offsets->size() ? (*offsets)[sequence] / width : UINT64_MAX;
  });
}

FindDocuments search_own_index(const RecordFile& file, const model::Shard::Entry& entry) {
  const model::Shard& shard = *file.tensors();
  const std::uint64_t page = shard.checksums ? shard.checksums->block_size : 64 * KiB;
  const auto starts = std::make_shared<StoredArray>(entry.extent, page, [&, page](Extent extent) {
    std::string bytes = file.read_plain(extent);
    const std::uint64_t block = entry.first_sum + (extent.offset - entry.extent.offset) / page;
    if (shard.needs_checks() &&
        crc32c(std::as_bytes(std::span(bytes))) != shard.checksums->sums[block]) {
      fail(ErrorKind::checksum, "{}: tensor {} is damaged; restore the file from a copy",
           shard.name(), quote(entry.info.name));
    }
    return bytes;
  });
  return search_index(starts->size(),
                      [starts](std::uint64_t document) { return (*starts)[document]; });
}

// A document begins `distance` tokens after each `token`.
FindDocuments scan_tokens(const RecordFile& file, std::uint64_t token, std::uint64_t distance) {
  return [&file, token, distance](std::uint64_t first, std::uint64_t count) {
    const RecordFile::Column& column = file.columns()[0];
    const std::uint64_t width = device::width_of(column.record.dtype);
    const std::string bytes =
        file.read_plain({column.extent.offset + first * width, count * width});
    std::vector<std::uint64_t> starts;
    device::visit_integer(column.record.dtype, [&](auto type) {
      for (std::uint64_t i = 1; i < count; ++i) {
        const auto value = format::integer_at<decltype(type)>(bytes, (i - distance) * width);
        if (std::cmp_equal(value, token)) starts.push_back(first + i);
      }
    });
    return starts;
  };
}

}  // namespace

FindDocuments document_finder(const RecordFile& file, const format::RawLayout& layout,
                              const DatasetOptions& options, storage::Backend& storage,
                              const std::shared_ptr<storage::SecondRead>& shared) {
  const std::string& name = file.store().traits().name;
  if (file.records() == 0) return nullptr;
  const TensorInfo& record = file.columns()[0].record;
  if (file.columns().size() > 1 || record.shape.size() != 1 || !device::is_integer(record.dtype)) {
    fail(ErrorKind::argument, "{}: has no documents, as a record is not just a row of integers",
         name);
  }
  if (options.end_token) {
    device::visit_integer(record.dtype, [&](auto type) {
      if (std::in_range<decltype(type)>(*options.end_token)) return;
      fail(ErrorKind::argument, "{}: holds {}, so the token {} cannot end its documents", name,
           to_string(record.dtype), *options.end_token);
    });
    return scan_tokens(file, *options.end_token, 1);
  }
  if (const model::Shard::Entry* starts = file.document_starts())
    return search_own_index(file, *starts);
  if (layout.start_token) return scan_tokens(file, *layout.start_token, 0);
  if (layout.megatron_index.empty()) {
    fail(
        ErrorKind::argument,
        "{}: does not say where its documents begin; as `documents`, give the token that ends each",
        name);
  }
  auto index = storage.open(storage::Location::from_text(layout.megatron_index),
                            storage::Opening::immutable);
  index->share_version(shared);
  return search_megatron_index(std::move(index), device::width_of(record.dtype));
}

}  // namespace headrace::dataset
