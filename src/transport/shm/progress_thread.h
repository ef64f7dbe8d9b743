#pragma once

#include <functional>
#include <thread>

#include "core/clock.h"
#include "core/descriptor.h"
#include "core/life_sign.h"

namespace xfer::impl {

/// Serves a descriptor and a heartbeat, and sleeps otherwise.
class ProgressThread {
 public:
  struct Duties {
    int descriptor;
    std::function<void()> progress;  ///< Whenever that is readable, and before each beat.
    Duration interval;
    std::function<void()> beat;
    LifeSign& life;  ///< Held for as long as the thread runs.
  };

  explicit ProgressThread(Duties duties);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

 private:
  void serve() const;

  Duties duties_;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace xfer::impl
