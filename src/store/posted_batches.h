#pragma once

#include <functional>
#include <memory>

#include "transport/worker/request.h"

namespace xfer::impl::store {

/// A queue of batches that run in the background, one after another. It takes a callback thread
/// while it is not empty. Thread-safe.
class PostedBatches {
 public:
  /// `run` does the work, and throws if the batch fails as a whole. `end` is then given the
  /// failure, also for a batch that never ran. Neither is called once the request has finished.
  struct Batch {
    std::function<void()> run;
    std::function<void(const std::optional<Error>&)> end;
  };

  PostedBatches();

  std::shared_ptr<Request> post(Batch batch);
  /// Waits for all batches. Once one of them fails as a whole, the others fail at once.
  void finish();

 private:
  class Posted;
  struct Queue;

  std::shared_ptr<Queue> queue_;
};

}  // namespace xfer::impl::store
