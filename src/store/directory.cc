#include "store/directory.h"

#include <algorithm>

#include "bootstrap/entrance.h"
#include "bootstrap/secrets.h"
#include "bootstrap/sockets.h"
#include "core/error.h"
#include "core/log.h"

namespace xfer::impl::store {

Credentials credentials_for(const Address& address, const Settings& settings) {
  Credentials credentials =
      credentials_at(address.is_loopback(), settings, "the directory is at " + address.text(),
                     "it and all members");
  // Apart from a job's, so that neither takes the other's members.
  credentials.secret.insert(0, "store ");
  return credentials;
}

Directory::Directory(const HostPort& place, const Settings& settings)
    : place_(place),
      lease_(settings.heartbeat_timeout),
      // A port that the system chose has had no directory before.
      handover_end_(place.port == 0 ? Time() : Clock::now() + kHandover) {
  const Address address = resolve(place).front();
  acceptor_ = std::make_unique<Acceptor>(loop_, credentials_for(address, settings),
                                         std::bind_front(&Directory::arrive, this));
  Descriptor socket = bind_socket(address, settings.port_range);
  place_.port = Address::of_socket(socket.get()).port();
  acceptor_->listen(std::move(socket));

  greeting_.mutable_greeting()->set_directory(random_name());
  greeting_.mutable_greeting()->set_lease(to_seconds(lease_));
  greeting_.mutable_greeting()->set_is_private(address.is_loopback());
  tick();
  loop_.start("xfer-directory");
}

Directory::~Directory() { loop_.stop(); }

void Directory::arrive(std::unique_ptr<Connection> connection, const std::string& message) {
  Seat& seat = seats_.emplace_back(Seat{std::move(connection), Clock::now()});
  const auto on_closed = [this, &seat](const Closing& closing) {
    // A member drops its objects before it hangs up. Of any other, the lease must run out.
    if (closing.kind != Closing::kBroken) dismiss(seat);
    flush();
  };
  seat.connection->set_events({nullptr,
                               [this, &seat](const std::string& bytes) { hear(seat, bytes); },
                               on_closed, kMaxMessage});
  hear(seat, message);
}

void Directory::hear(Seat& seat, const std::string& bytes) {
  proto::ToDirectory message;
  if (!message.ParseFromString(bytes)) return;
  seat.heard_at = Clock::now();
  proto::ToMember reply;
  if (message.has_hello()) {
    reply = greeting_;
  } else if (message.has_beat()) {
    reply.set_beat(message.beat().sent_at());
  } else if (message.question().kind() == proto::Question::STATS) {
    *reply.mutable_answer()->mutable_stats() = desk_.stats();
    reply.mutable_answer()->set_number(message.question().number());
  } else if (seat.client == nullptr) {
    if (message.has_join()) join(seat, message.join());
  } else if (message.has_records()) {
    desk_.take_records(*seat.client, message.records(), seat.brings_objects && !seat.is_ready);
  } else if (message.has_ready()) {
    seat.is_ready = true;
    reply.set_welcome(true);
  } else {
    desk_.hear(*seat.client, message);
  }
  // Before a welcome, so that the member has dropped what it must when its lease begins.
  flush();
  if (reply.kind_case() != proto::ToMember::KIND_NOT_SET) {
    seat.connection->send(reply.SerializeAsString());
  }
}

void Directory::join(Seat& seat, const proto::ToDirectory::Join& join) {
  seat.client = &desk_.add_client(join.capacity(), [&seat](const proto::ToMember& message) {
    seat.connection->send(message.SerializeAsString());
  });
  seat.brings_objects = join.returns() && Clock::now() < handover_end_;
}

void Directory::dismiss(Seat& seat) {
  if (seat.client != nullptr) desk_.remove_client(*seat.client);
  seats_.remove_if([&](const Seat& each) { return &each == &seat; });
}

void Directory::tick() {
  const Time now = Clock::now();
  const Duration interval = beat_interval(lease_);
  // After a pause of its own, the beats that have come meanwhile are read first.
  const bool was_paused = now - std::exchange(ticked_at_, now) > 2 * interval;
  for (auto next = seats_.begin(); next != seats_.end() && !was_paused;) {
    Seat& seat = *next++;
    if (now - seat.heard_at < lease_) continue;
    log(LogLevel::kInfo, "the lease of the member at {} has lapsed",
        seat.connection->peer().text());
    dismiss(seat);
  }
  flush();
  timer_.set(now < handover_end_ ? std::min(interval, handover_end_ - now) : interval,
             [this] { tick(); });
}

void Directory::flush() {
  const auto is_arriving = [](const Seat& seat) { return seat.brings_objects && !seat.is_ready; };
  if (!desk_.is_open() && Clock::now() >= handover_end_ &&
      std::ranges::none_of(seats_, is_arriving)) {
    desk_.open();
  }
  desk_.flush();
}

}  // namespace xfer::impl::store
