#include "calling.h"

#include <unistd.h>

#include <cstring>
#include <utility>

namespace xfer::python {
namespace {

thread_local Wait* innermost = nullptr;

void destroy(xfer_comm* comm) {
  // It waits for what was sent to leave this host.
  const WithoutGil released;
  xfer_comm_destroy(comm);
}

/// Before 3.14, a Python that is shutting down ends the thread by unwinding it, which the first
/// noexcept function on the way would turn into the end of the process.
[[gnu::noinline]] void take_gil(PyThreadState* state) {
  struct Catcher {
    bool is_unwinding = true;
    ~Catcher() {
      while (is_unwinding) ::pause();  // NOLINT(bugprone-infinite-loop)
    }
  } catcher;
  PyEval_RestoreThread(state);
  catcher.is_unwinding = false;
}

}  // namespace

WithoutGil::~WithoutGil() { take_gil(state_); }

nb::object make_error(xfer_status status, const char* text, std::span<const int> ranks) {
  nb::list blamed;
  for (const int rank : ranks) blamed.append(rank);
  return nb::module_::import_("xfer._errors")
      .attr("from_library")(nb::bytes(text, std::strlen(text)), static_cast<int>(status), blamed);
}

void raise(xfer_status status, const char* text, std::span<const int> ranks) {
  const nb::object error = make_error(status, text, ranks);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void check(xfer_status status) {
  if (status == XFER_OK) return;
  const int* ranks = nullptr;
  const int count = xfer_last_error_ranks(&ranks);
  raise(status, xfer_last_error(), {ranks, ranks + count});
}

Wait::Wait(Signals signals) : outer_(innermost), signals_(signals) {
  if (outer_ != nullptr && outer_->is_in_handler_) {
    raise(XFER_UNSUPPORTED,
          "a signal handler cannot communicate while the code that it interrupted waits in xfer; "
          "set a flag there, or raise");
  }
  innermost = this;
  xfer_set_interrupt(run_signal_handlers, this);
}

Wait::~Wait() {
  innermost = outer_;
  xfer_set_interrupt(outer_ != nullptr ? run_signal_handlers : nullptr, outer_);
}

int Wait::run_signal_handlers(void* self) {
  // Python runs them on its main thread alone, so the others need not take the GIL.
  if (::gettid() != ::getpid()) return 0;
  Wait& wait = *static_cast<Wait*>(self);
  wait.is_in_handler_ = true;
  const bool goes_on = wait.call_back([&] {
    if (wait.signals_ == Signals::kCtrlC) {
      if (PyOS_InterruptOccurred() == 0) return;
      PyErr_SetInterrupt();  // Asking has cleared it.
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  wait.is_in_handler_ = false;
  return goes_on ? 0 : 1;
}

Communicator::Communicator(xfer_comm* comm) : comm_(comm, destroy) {}

std::shared_ptr<xfer_comm> Communicator::open() const {
  if (!comm_) raise(XFER_INVALID_ARGUMENT, "the communicator is closed");
  return comm_;
}

void Communicator::close() {
  std::shared_ptr<xfer_comm> comm = std::exchange(comm_, nullptr);
  if (innermost != nullptr) return;
  Wait wait;
  comm.reset();  // The deleter releases the GIL.
  wait.rethrow();
}

}  // namespace xfer::python
