#pragma once

// How the extension module calls the library. The module takes addresses and counts. The Python
// side handles arrays and keeps them alive.

#include <nanobind/nanobind.h>
#include <xfer/xfer.h>

#include <exception>
#include <memory>
#include <span>

namespace xfer::python {

namespace nb = nanobind;

using Address = uintptr_t;

inline void* at(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Creates an xfer.Error.
nb::object make_error(xfer_status status, const char* text, std::span<const int> ranks = {});
[[noreturn]] void raise(xfer_status status, const char* text, std::span<const int> ranks = {});

/// Raises if a call that does not block has failed.
void check(xfer_status status);

/// Like nb::gil_scoped_release. A daemon thread that outlives the interpreter blocks for ever in
/// the destructor.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// From any thread: takes the GIL, and calls `body` with `context`. It does nothing once the
/// interpreter is shutting down. `body` must use Python's C interface only, and leave nothing to
/// destructors: a Python that shuts down meanwhile unwinds its stack.
void with_gil(void (*body)(void*), void* context);

/// Which signals' handlers run during a blocking call. The other handlers run after it.
enum class Signals : uint8_t { kAll, kCtrlC };

/// The scope of a library call that may block. The call runs without the GIL, and Python's signal
/// handlers run while it waits.
class BlockingCall {
 public:
  explicit BlockingCall(Signals signals = Signals::kAll);
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;
  ~BlockingCall();

  template <class Call>
  void run(Call call) {
    xfer_status status = XFER_OK;
    {
      const WithoutGil released;
      status = call();
    }
    rethrow();
    check(status);
  }

  /// Whether this thread is in a signal handler that has interrupted a call.
  static bool is_in_handler();

  /// Rethrows the exception that a signal handler or a callback raised, if any.
  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

  /// Runs Python code from within the call. Returns false if it raised; run() then raises too.
  template <class Body>
  bool call_back(Body body) noexcept {
    if (raised_) return false;
    const nb::gil_scoped_acquire acquired;
    try {
      body();
    } catch (...) {
      raised_ = std::current_exception();
    }
    return !raised_;
  }

 private:
  static int run_signal_handlers(void* self);

  BlockingCall* outer_;  ///< The enclosing call, if this one was made from its callback.
  Signals signals_;
  bool is_in_handler_ = false;
  std::exception_ptr raised_;
};

/// The stream on which this thread's calls are queued, or null if they block.
xfer_stream* queue_stream();

/// Owns an xfer_comm. If one thread closes it, it lives on until other threads' calls have
/// returned.
class Communicator {
 public:
  explicit Communicator(xfer_comm* comm);

  /// Throws once it is closed.
  std::shared_ptr<xfer_comm> open() const;
  void close();
  void defer_signals() { signals_ = Signals::kCtrlC; }
  Signals signals() const { return signals_; }

  /// Returns a stand-in that posts the one call that is made on it, instead of blocking.
  Communicator poster() const;
  bool has_posted() const { return posted_->request != nullptr; }
  /// On a poster: gives up that call's request.
  xfer_request* take_request() { return std::exchange(posted_->request, nullptr); }

  /// Passes `call` the communicator and the `stream` argument for the library.
  template <class Call>
  void run(Call call) const {
    std::shared_ptr<xfer_comm> comm = open();
    if (!posted_) {
      BlockingCall(signals_).run([&] { return call(comm.get(), queue_stream()); });
      return;
    }
    if (posted_->request != nullptr) raise(XFER_INTERNAL_ERROR, "a poster takes only one call");
    xfer_status status = XFER_OK;
    {
      const WithoutGil released;
      status = call(comm.get(), xfer_post(&posted_->request));
    }
    check(status);
  }

 private:
  struct Posted {
    ~Posted();

    xfer_request* request = nullptr;
  };

  std::shared_ptr<xfer_comm> comm_;
  Signals signals_ = Signals::kAll;
  std::shared_ptr<Posted> posted_;  ///< Only in a poster.
};

void bind_posted_calls(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_communicator(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_torch_all_reduce(nb::module_& module);
void bind_collectives(nb::class_<Communicator>& communicator);
void bind_experts(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_local_calls(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_stream_timeouts(nb::module_& module);

}  // namespace xfer::python
