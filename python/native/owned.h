#pragma once

#include <memory>
#include <utility>

#include "calling.h"

namespace xfer::python {

/// Owns a library object, and keeps alive the Python objects whose memory it uses. If one thread
/// closes it, it lives on until other threads' calls have returned.
template <class Object>
class OwnedHandle {
 public:
  /// Calls `make`, which may block, with the address that receives the new object.
  template <class Make, class Destroy>
  OwnedHandle(Make make, Destroy destroy, nb::object kept = {}) {
    // The deleter is called with the GIL held, and `kept` is released after it.
    const auto adopt = [&](Object* made) {
      object_ = std::shared_ptr<Object>(made, [destroy, kept](Object* object) {
        const WithoutGil released;
        destroy(object);
      });
    };
    Object* made = nullptr;
    try {
      BlockingCall().run([&] { return make(&made); });
    } catch (...) {
      // A signal handler may have raised just as the call succeeded.
      if (made != nullptr) adopt(made);
      throw;
    }
    adopt(made);
  }

  /// Throws once it is closed.
  std::shared_ptr<Object> open() const {
    if (!object_) raise(XFER_INVALID_ARGUMENT, "it is closed");
    return object_;
  }
  void close() { std::exchange(object_, nullptr).reset(); }

  template <class Call>
  void run(Call call) const {
    const std::shared_ptr<Object> object = open();
    BlockingCall().run([&] { return call(object.get()); });
  }

 private:
  std::shared_ptr<Object> object_;
};

void call_when_done(xfer_request* request, nb::handle function);
/// Returns a PostedCall that owns `request`, and keeps `kept` alive until that has finished.
nb::object adopt_request(xfer_request* request, nb::object kept);

void bind_tensors(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace xfer::python
