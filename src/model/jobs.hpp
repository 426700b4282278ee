// The blocking jobs on a model that is already open. Each uses the reader's engine, whatever the
// options say, and opens a CancelScope for the options' `progress`.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "model/model_reader.hpp"

namespace headrace::model {

/// Loads new tensors, as `load` does. The report is the reader's own, so it also covers the opening
/// and any earlier reads.
Loaded load_tensors(const ModelReader& model, const LoadOptions& options);

/// Fills existing tensors. The model may hold more than the targets, and must hold every target.
/// The report covers only this call.
Report fill_targets(const ModelReader& model, const std::map<std::string, Tensor>& targets,
                    const LoadOptions& options);

/// Reads all of a model to the host, verifies its checksums and keeps none of it. A file without
/// checksums is only read, so open the reader with Verify::always to refuse one. The report covers
/// only this call.
///
/// With `precedes_load`, the model is left in the page cache if it fits there. The options'
/// `require` is then for that load, and this read takes any route, but stays out of the page cache
/// if that route does. The options' `device`, if set, decodes files with the codec `ans`. `entries`
/// limits the check to the tensors [first, second) of each file.
Report verify_model(const ModelReader& model, const LoadOptions& options,
                    bool precedes_load = false,
                    std::pair<std::size_t, std::size_t> entries = {0, SIZE_MAX});

/// Like `verify_model` with `precedes_load`, but only for the rows of the tensors that the options'
/// `names`, `filter` and `slices` select. It opens only the files that hold those.
Report verify_selected(const ModelReader& model, const LoadOptions& options);

/// Throws if a named tensor holds a finite value that overflows the dtype given for it. Only the
/// tensors whose stored dtype has a wider range are read, on the host and in bounded memory. The
/// options' `names`, `filter` and `slices` apply, and names that the model lacks are skipped.
void check_ranges(const ModelReader& model, std::span<const std::pair<std::string, DType>> dtypes,
                  const LoadOptions& options);

}  // namespace headrace::model
