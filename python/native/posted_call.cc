// A communicator's posted calls, which Python's futures wrap.

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "owned.h"

namespace xfer::python {
namespace {

/// The longest wait that the library accepts, in seconds.
constexpr double kForever = 1e9;

/// Calls a Python function, and drops the reference to it that the library was given.
void call_and_drop(void* function) {
  with_gil(
      [](void* given) {
        auto* const callable = static_cast<PyObject*>(given);
        PyObject* const result = PyObject_CallNoArgs(callable);
        if (result == nullptr) PyErr_WriteUnraisable(callable);
        Py_XDECREF(result);
        Py_DECREF(callable);
      },
      function);
}

/// Passes a new reference to `function` to `give`, which has the library call it once.
template <class Give>
void give_function(nb::handle function, const Give& give) {
  const xfer_status status = give(call_and_drop, function.inc_ref().ptr());
  if (status != XFER_OK) function.dec_ref();
  check(status);
}

/// What has to live until a request has finished.
struct KeptUntilDone {
  static void release(void* self) {
    const std::unique_ptr<KeptUntilDone> kept(static_cast<KeptUntilDone*>(self));
    xfer_request_destroy(kept->request);
    if (kept->objects == nullptr) return;
    with_gil([](void* objects) { Py_DECREF(static_cast<PyObject*>(objects)); }, kept->objects);
  }

  xfer_request* request;
  PyObject* objects;
};

/// Owns a request, and keeps the Python objects whose memory it uses. If it is dropped, the call
/// goes on.
class PostedCall {
 public:
  PostedCall(xfer_request* request, std::weak_ptr<xfer_comm> comm, Signals signals, nb::object kept)
      : request_(request), comm_(std::move(comm)), signals_(signals), kept_(std::move(kept)) {}
  PostedCall(PostedCall&& other) noexcept
      : request_(std::exchange(other.request_, nullptr)),
        comm_(std::move(other.comm_)),
        signals_(other.signals_),
        kept_(std::move(other.kept_)) {}

  ~PostedCall() {
    if (request_ == nullptr || done()) {
      xfer_request_destroy(request_);
      return;
    }
    // In a forked child, or without memory, this leaks what the call still uses.
    PyObject* const objects = kept_.release().ptr();
    if (auto* const kept = new (std::nothrow) KeptUntilDone{request_, objects}) {
      xfer_request_on_done(request_, KeptUntilDone::release, kept);
    }
  }

  bool done() const {
    int done = 0;
    xfer_request_test(request_, &done);
    return done != 0;
  }

  /// Returns whether the call is done. Only conclude() raises the call's own error.
  bool wait(std::optional<double> seconds) const {
    if (done()) return true;
    // A signal handler may close the communicator, whose end would wait for this very thread.
    const std::shared_ptr<xfer_comm> comm = comm_.lock();
    int is_done = 0;
    BlockingCall(signals_).run([&] {
      const xfer_status status =
          seconds ? xfer_request_wait_for(request_, std::clamp(*seconds, 0.0, kForever), &is_done)
                  : xfer_request_wait(request_);
      return status == XFER_OK || done() ? XFER_OK : status;
    });
    return done();
  }

  /// Once the call is done: lets go of the objects, and raises the call's error.
  void conclude() {
    kept_.reset();
    int done = 0;
    check(xfer_request_test(request_, &done));
  }

  void try_to_cancel() const {
    const WithoutGil released;
    xfer_request_cancel(request_, 0);
  }

  void start_timeout() const {
    const WithoutGil released;
    xfer_request_start_timeout(request_);
  }

  void on_done(nb::handle function) const { call_when_done(request_, function); }

 private:
  xfer_request* request_;
  std::weak_ptr<xfer_comm> comm_;
  Signals signals_;
  nb::object kept_;
};

PostedCall submit(const Communicator& self, nb::handle function) {
  // A function that runs at once may close the communicator.
  const std::shared_ptr<xfer_comm> comm = self.open();
  xfer_request* request = nullptr;
  give_function(function, [&](xfer_callback_fn callback, void* context) {
    return xfer_comm_submit(comm.get(), callback, context, &request);
  });
  return {request, comm, self.signals(), {}};
}

bool drain(const Communicator& self, unsigned kinds, std::optional<double> seconds) {
  const std::shared_ptr<xfer_comm> comm = self.open();
  int done = 0;
  if (kinds == XFER_COLLECTIVES) check(xfer_comm_drain(comm.get(), kinds, 0, &done));
  if (done != 0) return true;
  BlockingCall(self.signals()).run([&] {
    return xfer_comm_drain(comm.get(), kinds, std::clamp(seconds.value_or(kForever), 0.0, kForever),
                           &done);
  });
  return done != 0;
}

}  // namespace

void call_when_done(xfer_request* request, nb::handle function) {
  give_function(function, [request](xfer_callback_fn callback, void* context) {
    return xfer_request_on_done(request, callback, context);
  });
}

nb::object adopt_request(xfer_request* request, nb::object kept) {
  return nb::cast(PostedCall(request, {}, Signals::kAll, std::move(kept)));
}

void bind_posted_calls(nb::module_& module, nb::class_<Communicator>& communicator) {
  nb::class_<PostedCall>(module, "PostedCall")
      .def("done", &PostedCall::done)
      .def("wait", &PostedCall::wait, nb::arg().none())
      .def("conclude", &PostedCall::conclude)
      .def("try_to_cancel", &PostedCall::try_to_cancel)
      .def("start_timeout", &PostedCall::start_timeout)
      .def("on_done", &PostedCall::on_done);
  module.def("is_in_signal_handler", BlockingCall::is_in_handler);
  communicator.def("poster", &Communicator::poster)
      .def("posted_call",
           [](Communicator& poster, nb::object kept) {
             return PostedCall(poster.take_request(), poster.open(), poster.signals(),
                               std::move(kept));
           })
      .def("has_posted", &Communicator::has_posted)
      .def("submit", submit)
      .def("drain", drain, nb::arg(), nb::arg().none());
}

}  // namespace xfer::python
