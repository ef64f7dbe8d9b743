#pragma once

// What carries the data between a guest and an owner, on each transport. Pipes are destroyed on the
// thread of the endpoint's loop.

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/address.h"
#include "collectives/waiter.h"
#include "core/settings.h"
#include "core/shared_file.h"
#include "tensor/remote/access.pb.h"
#include "tensor/remote/commons.h"
#include "transport/byte_stream.h"
#include "transport/network/waker.h"

namespace xfer::impl::tensor {

/// What came of an attempt to move on.
struct Attempt {
  bool has_moved = false;
  bool wants_to_read = false;
  bool wants_to_write = false;
};

class Pipe {
 public:
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  virtual TransportKind kind() const = 0;
  virtual ByteStream& stream() = 0;
  /// Ends a sleep in await().
  virtual Doorbell& doorbell() = 0;

  /// Repeats `attempt` until it has moved or `limit` has passed, and says which.
  template <class Try>
  bool await(Duration limit, Try attempt) {
    Waiter waiter(Timekeeper::of_system(), doorbell(), limit, /*crowded=*/true);
    for (; !waiter.timed_out(); waiter.pause(Progress::kStalled)) {
      const Attempt result = attempt();
      if (result.has_moved) return true;
      if (waiter.is_armed()) stream().wake_for(result.wants_to_read, result.wants_to_write);
    }
    return false;
  }
};

class ShmPipe final : public Pipe {
 public:
  /// Both take a local socket that has been admitted. The owner's end sends the commons over it.
  static std::unique_ptr<ShmPipe> for_owner(Descriptor socket);
  static std::unique_ptr<ShmPipe> for_guest(Descriptor socket, Time deadline);

  ShmPipe(Descriptor socket, SharedFile file, bool is_owners);

  TransportKind kind() const override { return TransportKind::kShm; }
  ByteStream& stream() override { return stream_; }
  Doorbell& doorbell() override { return own_.doorbell; }

  Commons& commons() const { return *reinterpret_cast<Commons*>(file_.base()); }

  /// False if there is no room for it now.
  bool send_descriptor(uint64_t label, int descriptor);
  /// One that has been sent, after dropping those before it. Empty if there is none.
  Descriptor take_descriptor(uint64_t label);

 private:
  Descriptor socket_;
  SharedFile file_;
  RingStream::Inbox& own_;
  RingStream stream_;
};

std::unique_ptr<Pipe> make_tcp_pipe(std::vector<Descriptor> sockets, Waker& waker);

/// It has a libfabric endpoint and a thread to itself, so that a peer which comes and goes leaves
/// nothing behind.
class FabricPipe : public Pipe {
 public:
  /// `near` is this end's address on the control connection.
  static std::unique_ptr<FabricPipe> open(const Settings& settings, const Address& near);

  virtual proto::FabricCard card() const = 0;
  virtual void connect(const proto::FabricCard& peer) = 0;
};

}  // namespace xfer::impl::tensor
