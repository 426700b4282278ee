// What the fuzzer calls. A target throws an Error for an input that it refuses; anything else that
// it throws is a finding.
#pragma once

#include <string>
#include <string_view>

#include "format/sniff.hpp"
#include "util/handles.hpp"

namespace headrace::fuzz {

void safetensors(std::string_view input);
void packed(std::string_view input);
void ans(std::string_view input);
void index(std::string_view input);
void manifest(std::string_view input);
void npy(std::string_view input);
/// One file in any format of models.
void model_file(std::string_view input);
void dcp(std::string_view input);
void config(std::string_view input);
void job_file(std::string_view input);
void http(std::string_view input);
void s3(std::string_view input);

/// Whether the target of that name accepts the input.
bool accepts(std::string_view target, std::string_view input);

/// Aborts unless the claim holds.
void insist(bool holds, std::string_view claim);
/// Reads from the input, and aborts for an extent that lies outside it.
format::ReadExtent reader_of(std::string_view input);
format::FileProbe input_probe(std::string_view input);

/// The input, for a parser that takes a path.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view input);
  std::string path() const;

 private:
  Descriptor file_;
};

}  // namespace headrace::fuzz
