#include "bootstrap/lobby.h"

#include "bootstrap/interfaces.h"
#include "bootstrap/secrets.h"
#include "bootstrap/wire.h"

namespace xfer::impl {

std::string toggle_seal(std::string_view secret, std::string_view token,
                        const wire::RootInfo& meeting) {
  std::string bytes = authenticate(token, "xfer seal " + meeting.local_name());
  for (size_t i = 0; i < std::min(bytes.size(), secret.size()); ++i) {
    bytes[i] = static_cast<char>(bytes[i] ^ secret[i]);
  }
  return bytes;
}

Lobby::Lobby(const Entrance& entrance)
    : token_(entrance.credentials().secret),
      acceptor_(loop_, entrance.credentials(), std::bind_front(&Lobby::arrive, this)) {
  acceptor_.listen(entrance.open().socket);
  loop_.start("xfer-lobby");
}

Lobby::~Lobby() { loop_.stop(); }

void Lobby::arrive(std::unique_ptr<Connection> connection, const std::string& message) {
  wire::Knock knock;
  if (!knock.ParseFromString(message) || guests_.size() == kMaxWaiting) return;
  if (knock.network_stack().empty()) {
    wire::MeetingReply reply;
    *reply.mutable_failure() =
        to_wire({XFER_MISMATCH, "the job is running already; xfer_comm_join enters such a job"});
    connection->send(reply.SerializeAsString());
    return;
  }
  const auto guest = guests_.insert(
      guests_.end(), {std::move(connection), knock.network_stack() != network_stack_id()});
  guest->connection->set_events({nullptr, [this, guest](const std::string&) { remove(guest); },
                                 [this, guest](const Closing&) { remove(guest); }});
  count_guests();
}

void Lobby::remove(std::list<Guest>::iterator guest) {
  if (guest->is_called) is_party_whole_ = false;
  guests_.erase(guest);
  count_guests();
}

void Lobby::count_guests() {
  const std::scoped_lock lock(mutex_);
  waiting_ = static_cast<int>(guests_.size());
  changed_.notify_all();
}

Lobby::Party Lobby::call_in(int count, Time deadline, const Interrupt& interrupt) {
  {
    std::unique_lock lock(mutex_);
    interrupt.wait(changed_, lock, deadline, [&] { return waiting_ >= count; });
  }
  loop_.call([&] {
    party_ = {};
    is_party_whole_ = true;
    for (Guest& guest : guests_) {
      guest.is_called = party_.size < count;
      if (guest.is_called)
        party_ = {party_.size + 1, party_.has_other_hosts || guest.is_on_other_host};
    }
  });
  return party_;
}

void Lobby::invite(wire::Invitation invitation, std::string_view secret) {
  wire::Seat& seat = *invitation.mutable_seat();
  invitation.set_sealed_secret(toggle_seal(secret, token_, seat.meeting()));
  loop_.call([&] {
    int rank = seat.size() - party_.size;
    for (const Guest& guest : guests_) {
      seat.set_rank(rank++);
      if (guest.is_called) guest.connection->send(invitation.SerializeAsString());
    }
  });
}

void Lobby::confirm() {
  wire::Invitation confirmation;
  confirmation.set_confirmed(true);
  loop_.call([&] {
    for (const Guest& guest : guests_) {
      if (guest.is_called) guest.connection->send(confirmation.SerializeAsString());
    }
  });
}

}  // namespace xfer::impl
