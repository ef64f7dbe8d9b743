#include "api/entry.h"

using namespace xfer::impl;

namespace {

Request& open_request(const xfer_request* request) {
  require("request", request)->fork_guard.require_own("request");
  return *request->value;
}

Time deadline_after(double seconds) {
  const Duration limit = require_seconds(seconds, 0);
  return limit == Duration() ? Time() : Clock::now() + limit;
}

}  // namespace

xfer_stream* xfer_post(xfer_request** request) {
  if (request != nullptr) *request = nullptr;
  return StreamArgument::posting_to(request);
}

xfer_status xfer_request_test(xfer_request* request, int* done) {
  return xfer_request_wait_for(request, 0, done);
}

xfer_status xfer_request_wait(xfer_request* request) {
  return enter({}, [&] { open_request(request).wait(Request::kNoDeadline); });
}

xfer_status xfer_request_wait_for(xfer_request* request, double seconds, int* done) {
  return enter({}, [&] {
    *require("done", done) = 0;
    Request& opened = open_request(request);
    const Time deadline = deadline_after(seconds);
    try {
      *done = opened.wait(deadline) ? 1 : 0;
    } catch (...) {
      *done = opened.is_done() ? 1 : 0;
      throw;
    }
  });
}

xfer_status xfer_request_cancel(xfer_request* request, double seconds) {
  return enter(__func__, [&] { open_request(request).cancel(deadline_after(seconds)); });
}

xfer_status xfer_request_start_timeout(xfer_request* request) {
  return enter(__func__, [&] { open_request(request).start_timeout(); });
}

xfer_status xfer_request_on_done(xfer_request* request, xfer_callback_fn callback, void* context) {
  return enter(__func__, [&] {
    if (callback == nullptr) fail(XFER_INVALID_ARGUMENT, "callback is null");
    // The callback may destroy the handle, even before this returns.
    open_request(request);
    std::shared_ptr(request->value)->on_done([callback, context] { callback(context); });
  });
}

void xfer_request_destroy(xfer_request* request) {
  if (request != nullptr && !request->fork_guard.inherited()) delete request;
}

xfer_status xfer_comm_submit(xfer_comm* comm, xfer_callback_fn function, void* context,
                             xfer_request** request) {
  return enter(__func__, [&] {
    const StreamArgument how(xfer_post(require("request", request)));
    Communicator& communicator = open(comm);
    if (function == nullptr) fail(XFER_INVALID_ARGUMENT, "function is null");
    how.hand_over([&] {
      return communicator.collectives().submit([function, context] { function(context); });
    });
  });
}

xfer_status xfer_comm_drain(xfer_comm* comm, unsigned kinds, double seconds, int* done) {
  return enter(__func__, [&] {
    *require("done", done) = 0;
    Communicator& communicator = open(comm);
    if ((kinds & ~unsigned{XFER_COLLECTIVES | XFER_SENDS | XFER_RECEIVES}) != 0) {
      fail(XFER_INVALID_ARGUMENT,
           "kinds is {}; combine XFER_COLLECTIVES, XFER_SENDS and XFER_RECEIVES", kinds);
    }
    const Time deadline = deadline_after(seconds);
    const bool is_drained =
        ((kinds & XFER_COLLECTIVES) == 0 || communicator.collectives().drain(deadline)) &&
        ((kinds & XFER_SENDS) == 0 || communicator.transfers().drain(XFER_SEND, deadline)) &&
        ((kinds & XFER_RECEIVES) == 0 || communicator.transfers().drain(XFER_RECV, deadline));
    *done = is_drained ? 1 : 0;
  });
}
