#include "store/directory/directory_server.h"

#include "net/sockets.h"

namespace xfer::impl::store {
namespace {

class SocketConnection final : public MemberConnection {
 public:
  explicit SocketConnection(std::unique_ptr<MessageSocket> connection)
      : connection_(std::move(connection)) {}

  void send(const proto::ToMember& message) override {
    connection_->send(message.SerializeAsString());
  }

 private:
  std::unique_ptr<MessageSocket> connection_;
};

}  // namespace

Credentials credentials_for(const Address& address, const Settings& settings) {
  Credentials credentials =
      credentials_at(address.is_loopback(), settings, "the directory is at " + address.text(),
                     "it and all members");
  // The prefix keeps a store and a job from authenticating each other's members.
  credentials.secret.insert(0, "store ");
  return credentials;
}

DirectoryServer::DirectoryServer(const HostPort& host_port, const Settings& settings)
    : host_port_(host_port), lease_(settings.heartbeat_timeout) {
  const Address address = resolve(host_port).front();
  acceptor_ = std::make_unique<Acceptor>(loop_, credentials_for(address, settings),
                                         std::bind_front(&DirectoryServer::on_connection, this));
  FileDescriptor socket = bind_socket(address, settings.port_range);
  const Address bound = Address::of_socket(socket.get());
  host_port_.port = bound.port();
  acceptor_->listen(std::move(socket));

  const std::chrono::nanoseconds time_of_day = std::chrono::system_clock::now().time_since_epoch();
  journal_ = std::make_unique<JournalFile>(bound);
  state_ = std::make_unique<DirectoryStateMachine>(
      DirectoryStateMachine::Setup{lease_, address.is_loopback(),
                                   static_cast<uint64_t>(time_of_day.count())},
      *journal_);
  tick();
  loop_.start();
}

DirectoryServer::~DirectoryServer() { loop_.stop(); }

proto::Stats DirectoryServer::stats() {
  proto::Stats stats;
  loop_.call([&] { stats = state_->stats(); });
  return stats;
}

void DirectoryServer::on_connection(std::unique_ptr<MessageSocket> connection,
                                    const std::string& message) {
  MessageSocket& socket = *connection;
  MemberSession& session =
      state_->connect(std::make_unique<SocketConnection>(std::move(connection)));
  const auto on_closed = [this, &session](const CloseReason& /*closing*/) {
    state_->disconnect(session);
    step();
  };
  socket.set_events({nullptr,
                     [this, &session](const std::string& bytes) { on_message(session, bytes); },
                     on_closed, kMaxMessage});
  on_message(session, message);
}

void DirectoryServer::on_message(MemberSession& session, const std::string& bytes) {
  proto::ToDirectory message;
  if (!message.ParseFromString(bytes)) return;
  state_->receive(session, message);
  step();
}

void DirectoryServer::tick() {
  ticker_.set(heartbeat_interval(lease_), [this] { tick(); });
  state_->tick(Clock::now());
  step();
}

void DirectoryServer::step() {
  // Unlike a posted task, a timer lets the loop read the sockets first.
  if (state_->step()) next_step_.set({}, [this] { step(); });
}

}  // namespace xfer::impl::store
