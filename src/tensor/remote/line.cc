#include "tensor/remote/line.h"

#include <algorithm>
#include <cerrno>

#include "core/log.h"
#include "net/hello.h"
#include "net/interfaces.h"
#include "net/sockets.h"
#include "net/wire.h"

namespace xfer::impl::tensor {
namespace {

constexpr size_t kMaxResponse = 4096;

Error target_gone() {
  return {XFER_PEER_FAILED,
          "the owner has died or has closed its endpoint, or the connection has broken"};
}

/// Nothing lies between two ends of a local socket that could refuse in the target's place.
bool is_closed(const Address& local) {
  const FileDescriptor socket = open_socket(local);
  return ::connect(socket.get(), local.get(), local.size()) != 0 && errno == ECONNREFUSED;
}

uint32_t sockets_for(const Settings& settings, const Address& near) {
  if (settings.tcp_connections) return *settings.tcp_connections;
  for (const NetworkInterface& each : list_interfaces()) {
    if (each.address.ip() == near.ip()) return each.tcp_connections();
  }
  return 1;
}

}  // namespace

Line::Line(EndpointContext& context, Route route, bool tries_fabric, Events events)
    : context_(context), route_(std::move(route)), events_(std::move(events)) {
  loop_.start();
  try {
    open(route_.addresses, route_.secret, tries_fabric);
  } catch (...) {
    close();
    throw;
  }
}

void Line::open(const std::vector<Address>& addresses, const std::string& secret,
                bool tries_fabric) {
  const Settings& settings = context_.settings;
  const Time deadline = Clock::now() + settings.heartbeat_timeout;
  const bool needs_fabric = settings.transport == TransportKind::kFabric;
  std::unique_ptr<FabricPipe> fabric;
  const auto hello = [&](const Connection& connection) {
    proto::Hello message;
    proto::Hello::Open& open = *message.mutable_open();
    if (connection.peer().is_local()) return message.SerializeAsString();
    const Address near = Address::of_socket(connection.socket());
    open.set_sockets(sockets_for(settings, near));
    try {
      if (tries_fabric) fabric = FabricPipe::open(settings, near);
    } catch (const Error& error) {
      if (needs_fabric) throw;
      log(LogLevel::kInfo, "using TCP: {}", error.what());
    }
    if (fabric) *open.mutable_fabric() = fabric->contact();
    return message.SerializeAsString();
  };
  proto::HelloReply hello_reply;
  Address address;
  // Loading libfabric and opening it take their time, at both ends.
  const Duration for_fabric = std::chrono::seconds(tries_fabric ? 10 : 0);
  connect_with_hello(
      loop_, addresses, {secret}, hello, deadline + for_fabric,
      [&](std::unique_ptr<Connection> connection, const std::string& response) {
        if (!hello_reply.ParseFromString(response)) fail(XFER_PEER_FAILED, "a malformed welcome");
        address = connection->peer();
        control_ = std::move(connection);
        enable_keepalive(control_->socket(), 3 * settings.heartbeat_timeout);
        control_->set_events({nullptr, std::bind_front(&Line::on_message, this),
                              std::bind_front(&Line::on_closed, this), kMaxResponse});
      });

  std::unique_ptr<Pipe> pipe;
  if (fabric && hello_reply.has_fabric()) {
    fabric->connect(hello_reply.fabric());
    pipe = std::move(fabric);
  } else if (address.is_local()) {
    auto shared = ShmPipe::for_initiator(std::move(join(hello_reply, address, secret, deadline)[0]),
                                         deadline);
    shared_ = shared.get();
    pipe = std::move(shared);
  } else if (needs_fabric) {
    fail(XFER_UNSUPPORTED, "XFER_TRANSPORT is fabric, and the owner has none: {}",
         hello_reply.why_no_fabric());
  } else {
    pipe = make_tcp_pipe(join(hello_reply, address, secret, deadline + for_fabric));
  }
  loop_.call([&] {
    pipe_ = std::move(pipe);
    if (is_down_) pipe_->stream().on_peer_gone();
  });
  log(LogLevel::kInfo, "reaching the endpoint at {} by {}", address.text(), name_of(pipe_->kind()));
}

std::vector<FileDescriptor> Line::join(const proto::HelloReply& hello_reply, const Address& address,
                                       const std::string& secret, Time deadline) {
  std::vector<FileDescriptor> sockets(
      std::clamp<uint32_t>(hello_reply.sockets(), 1, kMaxTcpConnections));
  for (uint32_t index = 0; index < sockets.size(); ++index) {
    proto::Hello hello;
    hello.mutable_join()->set_session(hello_reply.session());
    hello.mutable_join()->set_index(index);
    connect_with_hello(
        loop_, {address}, {secret}, [&](const Connection&) { return hello.SerializeAsString(); },
        deadline,
        [&](std::unique_ptr<Connection> connection, const std::string&) {
          sockets[index] = connection->release();
        });
  }
  return sockets;
}

void Line::close() {
  loop_.call([this] {
    control_.reset();
    check_.reset();
    loop_.stop();
  });
}

void Line::send(const proto::Query& query) {
  loop_.post([this, message = query.SerializeAsString()] {
    control_->send(message);
    if (is_down_) pending_rpcs_.fail_all(target_gone());
  });
}

void Line::on_message(const std::string& message) {
  proto::Response response;
  if (!response.ParseFromString(message)) return;
  if (response.has_stopped()) {
    events_.on_dead();
  } else if (response.cancelled() != 0) {
    events_.on_cancelled(response.cancelled());
  } else if (response.number() != 0 && !pending_rpcs_.complete(response.number(), response)) {
    // Not through the loop's queue, behind which this line may be closed.
    proto::Query query;
    query.set_detach(response.number());
    control_->send(query.SerializeAsString());
  }
}

void Line::on_closed(const CloseReason& closing) {
  is_down_ = true;
  pending_rpcs_.fail_all(target_gone());
  if (pipe_) {
    pipe_->stream().on_peer_gone();
    pipe_->wake();
  }
  // A firewall or a proxy can end a TCP connection, while the target goes on writing what it has.
  if (control_->peer().is_local() && closing.kind != CloseReason::kBroken) {
    events_.on_dead();
  } else if (route_.local) {
    check_ = std::make_unique<Timer>(loop_);
    check_target(100);
  }
}

void Line::check_target(int times) {
  if (route_.local && is_closed(*route_.local)) {
    events_.on_dead();
  } else if (times > 1) {
    // A process that dies closes its sockets one after another.
    check_->set(std::chrono::milliseconds(10), [this, times] { check_target(times - 1); });
  }
}

std::shared_ptr<const RemoteKey> Line::attach(const proto::Handle& handle, uint64_t bytes) {
  const Duration limit = context_.settings.heartbeat_timeout;
  const Time deadline = Clock::now() + limit;
  const std::scoped_lock lock(attaching_);
  const std::optional<proto::Response> response =
      pending_rpcs_.call(deadline, [&](uint64_t number) {
        proto::Query query;
        query.set_number(number);
        query.set_attach(handle.key());
        send(query);
      });
  if (!response) fail(XFER_TIMED_OUT, "the owner has not answered for {:g} s", to_seconds(limit));
  if (response->has_failure()) throw from_wire(response->failure(), 0);
  if (response->bytes() != bytes) {
    detach(response->number());
    fail(XFER_BAD_HANDLE, "the handle is for {} bytes, and {} were exposed", bytes,
         response->bytes());
  }
  auto rkey = std::make_shared<RemoteKey>();
  rkey->attachment = response->number();
  try {
    if (response->has_exported()) {
      map(*rkey, *response, handle.writable() ? Access::kReadWrite : Access::kRead);
    }
  } catch (const Error& error) {
    log(LogLevel::kInfo, "the owner will copy, since its memory cannot be mapped: {}",
        error.what());
  }
  return rkey;
}

void Line::map(RemoteKey& rkey, const proto::Response& response, Access access) {
  const proto::Response::Exported& exported = response.exported();
  if (shared_ == nullptr) return;
  const FileDescriptor file = shared_->take_descriptor(rkey.attachment);
  if (!file || exported.slot() >= RmaControlBlock::kSlots ||
      exported.offset() > exported.segment_bytes() ||
      response.bytes() > exported.segment_bytes() - exported.offset()) {
    fail(XFER_PEER_FAILED, "its description is malformed");
  }
  const Device& device = find_device(exported.device());
  if (device.name() != exported.device_name()) {
    fail(XFER_UNSUPPORTED, "it is on {}, where this process has {}", exported.device_name(),
         device.name());
  }
  rkey.segment = device.open(file.get(), exported.segment_bytes(), access);
  rkey.mapped = {rkey.segment->base() + exported.offset(), response.bytes(), rkey.segment.get()};
  rkey.slot = exported.slot();
}

void Line::detach(uint64_t attachment) {
  proto::Query query;
  query.set_detach(attachment);
  send(query);
}

void Line::cancel(uint64_t request) {
  proto::Query query;
  query.set_cancel(request);
  send(query);
}

}  // namespace xfer::impl::tensor
