#include "calling.h"

#include <unistd.h>

#include <cstring>
#include <utility>

namespace xfer::python {
namespace {

thread_local BlockingCall* innermost = nullptr;

void destroy(xfer_comm* comm) {
  // Destroying waits until the data that was sent has left this host.
  const WithoutGil released;
  xfer_comm_destroy(comm);
}

/// Before 3.14, a Python that is shutting down ends a thread that takes the GIL by unwinding it.
/// The first noexcept function on the stack would then terminate the process, so this parks the
/// thread.
struct UnwindCatcher {
  ~UnwindCatcher() {
    while (is_unwinding) ::pause();  // NOLINT(bugprone-infinite-loop)
  }

  bool is_unwinding = true;
};

[[gnu::noinline]] void take_gil(PyThreadState* state) {
  UnwindCatcher catcher;
  PyEval_RestoreThread(state);
  catcher.is_unwinding = false;
}

}  // namespace

WithoutGil::~WithoutGil() { take_gil(state_); }

[[gnu::noinline]] void with_gil(void (*body)(void*), void* context) {
  if (Py_IsInitialized() == 0) return;
  UnwindCatcher catcher;
  const PyGILState_STATE state = PyGILState_Ensure();
  body(context);
  PyGILState_Release(state);
  catcher.is_unwinding = false;
}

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

BlockingCall::BlockingCall(Signals signals) : outer_(innermost), signals_(signals) {
  if (is_in_handler()) {
    raise(XFER_UNSUPPORTED,
          "a signal handler cannot communicate while the code that it interrupted waits in xfer; "
          "set a flag there, or raise");
  }
  innermost = this;
  xfer_set_interrupt(run_signal_handlers, this);
}

bool BlockingCall::is_in_handler() { return innermost != nullptr && innermost->is_in_handler_; }

BlockingCall::~BlockingCall() {
  innermost = outer_;
  xfer_set_interrupt(outer_ != nullptr ? run_signal_handlers : nullptr, outer_);
}

int BlockingCall::run_signal_handlers(void* self) {
  // Python runs signal handlers only on its main thread, so other threads need not take the GIL.
  if (::gettid() != ::getpid()) return 0;
  BlockingCall& blocking = *static_cast<BlockingCall*>(self);
  blocking.is_in_handler_ = true;
  const bool goes_on = blocking.call_back([&] {
    if (blocking.signals_ == Signals::kCtrlC) {
      if (PyOS_InterruptOccurred() == 0) return;
      PyErr_SetInterrupt();  // PyOS_InterruptOccurred() has cleared the flag.
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  blocking.is_in_handler_ = false;
  return goes_on ? 0 : 1;
}

Communicator::Communicator(xfer_comm* comm) : comm_(comm, destroy) {}

std::shared_ptr<xfer_comm> Communicator::open() const {
  if (!comm_) raise(XFER_INVALID_ARGUMENT, "the communicator is closed");
  return comm_;
}

Communicator::Posted::~Posted() {
  if (request == nullptr) return;
  const WithoutGil released;
  xfer_request_destroy(request);
}

Communicator Communicator::poster() const {
  Communicator made = *this;
  made.posted_ = std::make_shared<Posted>();
  return made;
}

void Communicator::close() {
  std::shared_ptr<xfer_comm> comm = std::exchange(comm_, nullptr);
  if (innermost != nullptr) return;
  BlockingCall blocking;
  comm.reset();  // The deleter releases the GIL.
  blocking.rethrow();
}

}  // namespace xfer::python
