#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <memory>
#include <vector>

#include "headrace/error.hpp"
#include "headrace/file.hpp"
#include "interpreter.hpp"

namespace headrace::python {

/// A FileTransfer for Python. Once the outcome is known it keeps only that, and releases the
/// buffers and the file. The GIL guards it. The engine's threads never need the GIL, so the
/// destructor may wait for them with the GIL held.
class HeldTransfer {
 public:
  HeldTransfer(nb::object buffers, FileTransfer transfer)
      : counts_(transfer.counts()),
        running_(std::make_shared<Running>(Running{std::move(buffers), std::move(transfer)})) {}

  const std::vector<std::uint64_t>& counts() const { return counts_; }
  bool done() const { return !running_ || running_->transfer.done(); }

  bool has_succeeded() {
    if (running_ && done()) store_outcome([&] { return running_->transfer.result(); });
    return !running_ && !error_;
  }

  void wait() {
    if (const auto running = running_) {
      store_outcome([&] { return without_gil([&] { return running->transfer.result(); }); });
    }
    if (error_) std::rethrow_exception(error_);
  }

  Report report() const { return report_; }

  void cancel() {
    if (const auto running = running_) without_gil([&] { running->transfer.cancel(); });
    has_succeeded();
  }

 private:
  struct Running {
    nb::object buffers;
    FileTransfer transfer;
  };

  template <class Wait>
  void store_outcome(Wait wait) {
    try {
      report_ = wait();
    } catch (const Error&) {
      error_ = std::current_exception();
    }
    running_.reset();
  }

  std::vector<std::uint64_t> counts_;
  std::shared_ptr<Running> running_;
  Report report_;
  std::exception_ptr error_;
};

}  // namespace headrace::python
