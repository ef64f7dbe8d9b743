#pragma once

#include <memory>
#include <utility>

#include "calling.h"

namespace xfer::python {

/// An object of the library, and the Python objects whose memory it uses. Closing it from one
/// thread leaves it to any call that another is in.
template <class Object>
class Owned {
 public:
  /// Runs `make`, which may wait, with the address for the new object.
  template <class Make, class Destroy>
  Owned(Make make, Destroy destroy, nb::object kept = {}) {
    // The deleter runs with the GIL, after which `kept` goes.
    const auto adopt = [&](Object* made) {
      object_ = std::shared_ptr<Object>(made, [destroy, kept](Object* object) {
        const WithoutGil released;
        destroy(object);
      });
    };
    Object* made = nullptr;
    try {
      Wait().run([&] { return make(&made); });
    } catch (...) {
      // A signal's handler may have raised just as the call succeeded.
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
    Wait().run([&] { return call(object.get()); });
  }

 private:
  std::shared_ptr<Object> object_;
};

void bind_tensors(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace xfer::python
