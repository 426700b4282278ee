// The zip archives that torch.save writes. All their members lie in one folder, uncompressed.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "format/sniff.hpp"

namespace headrace::format::torch {

inline constexpr std::string_view zip_magic = "PK\x03\x04";

/// The directory of an archive. The probe must outlive it, and is read from several threads.
class ZipArchive {
 public:
  struct Member {
    std::uint64_t header = 0;  ///< The offset of its local header in the archive.
    std::uint64_t size = 0;
    bool is_plain = false;  ///< It is neither compressed nor encrypted.
  };
  /// By name, without the folder of the first member.
  using Members = std::map<std::string, Member, std::less<>>;

  /// The archive is the extent `within` of the file. Throws if it is damaged or incomplete.
  ZipArchive(const FileProbe& file, Extent within);

  const Members& members() const { return members_; }
  /// Where these members' bytes lie in the file. Throws if one is missing or not plain.
  std::vector<Extent> locate(std::span<const std::string> names) const;
  /// The bytes of a member. Throws if there are more than `max_index_size`.
  std::string read(const std::string& name) const;

 private:
  std::string bytes_at(Extent extent) const;
  Extent find_directory();
  void add_members(std::string_view directory);
  const Member& plain_member(const std::string& name) const;
  void expect(bool holds, std::string_view cause) const;

  const FileProbe& file_;
  const Extent within_;
  // The first and the last bytes. They hold all but the tensor of an archive that has only one.
  std::string head_;
  std::string tail_;
  Members members_;
};

}  // namespace headrace::format::torch
