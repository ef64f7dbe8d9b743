#pragma once

// How the extension module calls the library. It takes addresses and counts; the Python side knows
// of arrays, and keeps them alive.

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

/// An xfer.Error.
nb::object make_error(xfer_status status, const char* text, std::span<const int> ranks = {});
[[noreturn]] void raise(xfer_status status, const char* text, std::span<const int> ranks = {});

/// For a call that does not wait.
void check(xfer_status status);

/// As nb::gil_scoped_release. A daemon thread that outlives the interpreter stops here for good.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

/// Which signals' handlers run during a wait. The others' run after it.
enum class Signals : uint8_t { kAll, kCtrlC };

/// A call that may wait. It runs without the GIL, and Python's signal handlers run meanwhile.
class Wait {
 public:
  explicit Wait(Signals signals = Signals::kAll);
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;
  ~Wait();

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

  /// Throws what a signal's handler or a callback has raised, if any has.
  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

  /// Runs Python code from within the call. False if that has raised, which run() then does too.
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

  Wait* outer_;  ///< The call whose callback has made this one.
  Signals signals_;
  bool is_in_handler_ = false;
  std::exception_ptr raised_;
};

/// Closing it from one thread leaves it to any call that another is in.
class Communicator {
 public:
  explicit Communicator(xfer_comm* comm);

  /// Throws once it is closed.
  std::shared_ptr<xfer_comm> open() const;
  void close();
  void defer_signals() { signals_ = Signals::kCtrlC; }

  template <class Call>
  void run(Call call) const {
    std::shared_ptr<xfer_comm> comm = open();
    Wait(signals_).run([&] { return call(comm.get()); });
  }

 private:
  std::shared_ptr<xfer_comm> comm_;
  Signals signals_ = Signals::kAll;
};

void bind_membership(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_collectives(nb::class_<Communicator>& communicator);
void bind_local_calls(nb::module_& module);

}  // namespace xfer::python
