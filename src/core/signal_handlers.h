#pragma once

#include <array>
#include <csignal>

namespace xfer::impl {

/// Puts back the signal handlers that were changed while it existed. Some libraries install their
/// own when they start, which end the process or take SIGINT from Python.
class SignalHandlers {
 public:
  SignalHandlers() {
    for (int signal = 1; signal < kSignals; ++signal)
      ::sigaction(signal, nullptr, &before_[signal]);
  }
  SignalHandlers(const SignalHandlers&) = delete;
  SignalHandlers& operator=(const SignalHandlers&) = delete;

  ~SignalHandlers() {
    for (int signal = 1; signal < kSignals; ++signal) {
      struct sigaction now{};
      ::sigaction(signal, nullptr, &now);
      if (now.sa_sigaction != before_[signal].sa_sigaction) {
        ::sigaction(signal, &before_[signal], nullptr);
      }
    }
  }

 private:
  static constexpr int kSignals = 32;  ///< The real-time ones follow.

  std::array<struct sigaction, kSignals> before_{};
};

}  // namespace xfer::impl
