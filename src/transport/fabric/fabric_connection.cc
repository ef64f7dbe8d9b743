#include "transport/fabric/fabric_connection.h"

#include <algorithm>
#include <cstring>

#include "memory/copy.h"

namespace xfer::impl {
namespace {

/// The eager bytes that may be unread, and how many the receiver reads before it returns credit.
constexpr uint64_t kEagerCredit = 512 * kKiB;
constexpr uint64_t kCreditStep = kEagerCredit / 4;
constexpr size_t kMaxSends = 64;
constexpr size_t kMaxOffers = 16;

/// Calls `visit` with each part of `pieces` past the first `skip` bytes, until it returns 0. It
/// returns how many bytes of the part it has dealt with.
template <class Visit>
void visit_rest(Pieces pieces, size_t skip, Visit visit) {
  for (const BufferView& piece : pieces) {
    while (skip < piece.bytes) {
      const size_t bytes = visit(piece.slice(skip, piece.bytes - skip));
      if (bytes == 0) return;
      skip += bytes;
    }
    skip -= piece.bytes;
  }
}

}  // namespace

FabricConnection::FabricConnection(std::shared_ptr<FabricEndpoint> endpoint, DoorbellRef doorbell,
                                   std::function<void()> on_broken)
    : endpoint_(std::move(endpoint)), doorbell_(doorbell), on_broken_(std::move(on_broken)) {
  const std::scoped_lock lock(endpoint_->mutex());
  auto own = std::make_unique<Resources>(*endpoint_);
  const uint64_t id = endpoint_->add_client(*this);
  try {
    own->token = endpoint_->domain().take_buffer(sizeof id);
    contact_.set_address(endpoint_->address());
  } catch (...) {
    endpoint_->remove_client(id);
    throw;
  }
  std::memcpy(own->token->data, &id, sizeof id);
  contact_.set_provider(endpoint_->provider());
  contact_.set_connection(id);
  contact_.set_token_address(own->token->registration->address_of(own->token->data));
  contact_.set_token_key(own->token->registration->key());
  own_ = std::move(own);
}

FabricConnection::~FabricConnection() {
  const std::scoped_lock lock(endpoint_->mutex());
  if (!own_->fetches.try_clear() || !own_->accesses.try_clear()) endpoint_->fence();
  endpoint_->remove_client(contact_.connection());
  std::memset(own_->token->data, 0, sizeof(uint64_t));
  own_.reset();
}

void FabricConnection::connect(const wire::FabricContact& peer) {
  const std::scoped_lock lock(endpoint_->mutex());
  peer_contact_ = peer;
  if (!is_broken_) peer_ = endpoint_->add_peer(peer.address());
}

Connection::Completion FabricConnection::probe() {
  const std::scoped_lock lock(endpoint_->mutex());
  if (!poll()) return Completion::kFailed;
  // A provider reports the failure of its last connection to the peer, and then makes a new one.
  return check_token() == Completion::kDone ? Completion::kDone : Completion::kPending;
}

bool FabricConnection::poll() {
  endpoint_->poll();
  auto& sends = own_->sends;
  while (!sends.empty() && sends.front()->state == Completion::kDone) sends.pop_front();
  if ((!sends.empty() && sends.front()->state == Completion::kFailed) ||
      own_->fetches.has_failed() || own_->accesses.has_failed()) {
    set_broken();
  }
  return !is_broken_;
}

void FabricConnection::set_broken() {
  if (std::exchange(is_broken_, true)) return;
  on_broken_();
  doorbell_.ring();
}

std::shared_ptr<FabricConnection::Operation> FabricConnection::make_operation() {
  auto operation = std::make_shared<Operation>();
  operation->client = contact_.connection();
  operation->buffer = endpoint_->domain().take_buffer(FabricDomain::kPacketBytes);
  return operation;
}

bool FabricConnection::send_packet(const std::shared_ptr<Operation>& packet, size_t eager_bytes,
                                   Rendezvous rendezvous) {
  const PacketHeader header{peer_contact_.connection(), sent_, read_, rendezvous};
  std::memcpy(packet->buffer->data, &header, sizeof header);
  if (!endpoint_->send(peer_, sizeof header + eager_bytes, packet)) return false;
  own_->sends.push_back(packet);
  sent_ += eager_bytes + rendezvous.bytes;
  confirmed_to_peer_ = read_;
  owes_confirmation_ = is_flushed_ = false;
  return true;
}

IoResult FabricConnection::write(Pieces pieces) {
  const std::scoped_lock lock(endpoint_->mutex());
  const bool is_open = poll() && !is_peer_gone_;
  if (is_open) {
    visit_rest(pieces, sent_ - written_, [&](const BufferView& rest) {
      if (own_->sends.size() >= kMaxSends) return size_t{0};
      return rest.bytes >= kSmallestRendezvous ? offer(rest) : send_eager(pieces, sent_ - written_);
    });
  }
  const uint64_t complete =
      own_->offers.empty() ? sent_ : std::max(own_->offers.front().start, confirmed_.load());
  const size_t bytes = std::min(complete - written_, total_bytes(pieces));
  written_ += bytes;
  return {bytes, bytes == 0 && !is_open};
}

size_t FabricConnection::send_eager(Pieces pieces, size_t skip) {
  uint64_t unread = sent_ - confirmed_;
  for (const Offer& each : own_->offers)
    unread -= each.end - std::max(each.start, confirmed_.load());
  const size_t room =
      std::min(kEagerCredit - unread, FabricDomain::kPacketBytes - sizeof(PacketHeader));
  if (room == 0) return 0;

  const std::shared_ptr<Operation> packet = make_operation();
  const BufferView payload{packet->buffer->data + sizeof(PacketHeader), room};
  size_t filled = 0;
  visit_rest(pieces, skip, [&](const BufferView& rest) {
    const size_t bytes =
        rest.bytes >= kSmallestRendezvous ? 0 : std::min(rest.bytes, room - filled);
    copy_and_wait(payload.slice(filled, bytes), rest.slice(0, bytes));
    filled += bytes;
    return bytes;
  });
  if (!send_packet(packet, filled, {})) return 0;
  FabricCounters::of_this_process().copied += filled;
  return filled;
}

size_t FabricConnection::offer(const BufferView& piece) {
  if (own_->offers.size() == kMaxOffers) return 0;
  Offer offer{sent_, 0, nullptr, endpoint_->domain().find(piece)};
  const FabricDomain::Registration* registration = offer.registration.get();
  BufferView source = registration != nullptr ? registration->clip(piece) : BufferView();
  if (registration == nullptr) {
    offer.copy = endpoint_->domain().take_buffer(FabricDomain::kStagingBytes);
    registration = offer.copy->registration;
    source = {offer.copy->data, std::min(piece.bytes, FabricDomain::kStagingBytes)};
    copy_and_wait(source, piece.slice(0, source.bytes));
  }
  if (!send_packet(make_operation(), 0,
                   {source.bytes, registration->address_of(source.data), registration->key()})) {
    return 0;
  }
  FabricCounters& counters = FabricCounters::of_this_process();
  if (offer.copy) counters.copied += source.bytes;
  if (registration->is_callers_memory) counters.in_place += source.bytes;
  offer.end = sent_;
  own_->offers.push_back(std::move(offer));
  return source.bytes;
}

void FabricConnection::on_packet(std::span<const std::byte> packet) {
  PacketHeader header{};
  if (packet.size() < sizeof header) return;
  std::memcpy(&header, packet.data(), sizeof header);
  const std::span<const std::byte> eager = packet.subspan(sizeof header);
  const uint64_t bytes = eager.empty() ? header.rendezvous.bytes : eager.size();
  if (header.confirmed > sent_ || (!eager.empty() && header.rendezvous.bytes > 0) ||
      (bytes > 0 && !is_missing(header.position, bytes)) ||
      buffered_ > 2 * (kEagerCredit + kMaxOffers)) {
    set_broken();
    return;
  }
  confirmed_ = std::max(confirmed_.load(), header.confirmed);
  auto& offers = own_->offers;
  while (!offers.empty() && offers.front().end <= confirmed_) offers.pop_front();
  if (bytes > 0) {
    arrivals_.try_emplace(header.position, std::vector(eager.begin(), eager.end()),
                          header.rendezvous);
    buffered_ += eager.size() + 1;
  }
  doorbell_.ring();
}

std::map<uint64_t, FabricConnection::Arrival>::iterator FabricConnection::arrival_at(
    uint64_t position) {
  const auto next = arrivals_.upper_bound(position);
  if (next == arrivals_.begin()) return arrivals_.end();
  const auto found = std::prev(next);
  return position - found->first < found->second.bytes() ? found : arrivals_.end();
}

bool FabricConnection::is_missing(uint64_t position, uint64_t bytes) {
  const auto next = arrivals_.lower_bound(position);
  return position >= read_ && arrival_at(position) == arrivals_.end() &&
         bytes <= (next == arrivals_.end() ? UINT64_MAX : next->first) - position;
}

IoResult FabricConnection::read(Pieces pieces) {
  const std::scoped_lock lock(endpoint_->mutex());
  const bool is_open = poll() && !is_peer_gone_;
  size_t bytes = read_eager(pieces);
  if (bytes == 0 && is_open) bytes = fetch(pieces);
  for (auto oldest = arrivals_.begin();
       oldest != arrivals_.end() && oldest->first + oldest->second.bytes() <= read_;
       oldest = arrivals_.erase(oldest)) {
    buffered_ -= oldest->second.eager.size() + 1;
  }
  if (read_ - confirmed_to_peer_ >= kCreditStep) owes_confirmation_ = true;
  confirm();
  return {bytes, bytes == 0 && !is_open};
}

size_t FabricConnection::read_eager(Pieces pieces) {
  const uint64_t start = read_;
  visit_rest(pieces, 0, [&](const BufferView& rest) {
    const auto found = arrival_at(read_);
    if (found == arrivals_.end() || found->second.eager.empty()) return size_t{0};
    const size_t offset = read_ - found->first;
    const size_t bytes = std::min(rest.bytes, found->second.bytes() - offset);
    copy_and_wait(rest, {&found->second.eager[offset], bytes});
    checking_ = landed_ = fetching_ = read_ += bytes;
    return bytes;
  });
  if (read_ > start) FabricCounters::of_this_process().copied += read_ - start;
  return read_ - start;
}

size_t FabricConnection::fetch(Pieces pieces) {
  landed_ += own_->fetches.retire();
  visit_rest(pieces, fetching_ - read_, [&](const BufferView& rest) {
    const auto found = arrival_at(fetching_);
    if (found == arrivals_.end() || !found->second.eager.empty()) return size_t{0};
    const Rendezvous& source = found->second.rendezvous;
    const uint64_t offset = fetching_ - found->first;
    const size_t bytes =
        own_->fetches.start(contact_.connection(), peer_,
                            {false, rest.slice(0, std::min(rest.bytes, source.bytes - offset)),
                             source.address + offset, source.key});
    fetching_ += bytes;
    return bytes;
  });

  if (!own_->token_read) checking_ = landed_;
  if (checking_ == read_) return 0;
  const Completion check = check_token();
  if (check == Completion::kFailed) set_broken();
  if (check != Completion::kDone) return 0;
  owes_confirmation_ = true;
  return checking_ - std::exchange(read_, checking_);
}

Connection::Completion FabricConnection::check_token() {
  uint64_t token = 0;
  if (!own_->token_read) {
    std::shared_ptr<Operation> operation = make_operation();
    const RemoteAccess access{false,
                              {operation->buffer->data, sizeof token},
                              peer_contact_.token_address(),
                              peer_contact_.token_key()};
    if (!endpoint_->start_access(peer_, access, operation)) return Completion::kPending;
    own_->token_read = std::move(operation);
  }
  if (own_->token_read->state == Completion::kPending) return Completion::kPending;
  const std::shared_ptr<Operation> operation = std::move(own_->token_read);
  if (operation->state == Completion::kDone)
    std::memcpy(&token, operation->buffer->data, sizeof token);
  return token == peer_contact_.connection() ? Completion::kDone : Completion::kFailed;
}

void FabricConnection::confirm() {
  if (owes_confirmation_ && !is_broken_ && !is_peer_gone_) send_packet(make_operation(), 0, {});
}

void FabricConnection::on_completion() {
  was_busy_ = false;
  doorbell_.ring();
}

void FabricConnection::on_fenced() {
  is_fenced_ = true;
  set_broken();
}

void FabricConnection::on_retry() {
  is_refused_ = true;
  confirm();
  doorbell_.ring();
}

void FabricConnection::wake_for(bool /*reading*/, bool /*writing*/) {
  const std::scoped_lock lock(endpoint_->mutex());
  endpoint_->hand_over();
}

bool FabricConnection::has_input() {
  const std::scoped_lock lock(endpoint_->mutex());
  return arrival_at(read_) != arrivals_.end();
}

bool FabricConnection::is_stuck() {
  const std::scoped_lock lock(endpoint_->mutex());
  const auto is_pending = [](const auto& each) {
    return each && each->state == Completion::kPending;
  };
  const bool is_busy = own_->fetches.is_busy() || own_->accesses.is_busy() || is_refused_ ||
                       is_pending(own_->token_read) || std::ranges::any_of(own_->sends, is_pending);
  is_refused_ = false;
  return std::exchange(was_busy_, is_busy) && is_busy;
}

Connection::Completion FabricConnection::flush() {
  const std::scoped_lock lock(endpoint_->mutex());
  if (!poll()) return Completion::kFailed;
  if (!own_->sends.empty() || owes_confirmation_) return Completion::kPending;
  // ofi_rxm completes a send once a socket has it. A read over that socket shows its arrival.
  if (is_flushed_) return Completion::kDone;
  const Completion check = check_token();
  is_flushed_ = check == Completion::kDone;
  return check;
}

void FabricConnection::on_peer_gone() {
  const std::scoped_lock lock(endpoint_->mutex());
  endpoint_->poll_until_idle();
  is_peer_gone_ = true;
}

bool FabricConnection::moves_in_place(const BufferView& buffer) {
  if (buffer.bytes < kSmallestRendezvous) return false;
  const std::scoped_lock lock(endpoint_->mutex());
  return !is_broken_ && endpoint_->domain().find(buffer) != nullptr;
}

std::shared_ptr<const void> FabricConnection::register_memory(const BufferView& buffer) {
  std::unique_lock lock(endpoint_->mutex());
  endpoint_->domain().add(buffer);
  lock.unlock();
  return {buffer.data, [endpoint = endpoint_, buffer](const void* /*data*/) {
            const std::scoped_lock removing(endpoint->mutex());
            endpoint->domain().remove(buffer);
          }};
}

IoResult FabricConnection::start_access(const RemoteAccess& access) {
  const std::scoped_lock lock(endpoint_->mutex());
  if (is_broken_ || is_peer_gone_) return {0, true};
  if (const size_t bytes = own_->accesses.start(contact_.connection(), peer_, access))
    return {bytes};
  if (!poll()) return {0, true};
  own_->accesses.retire();
  return {own_->accesses.start(contact_.connection(), peer_, access)};
}

Connection::Completion FabricConnection::finish_accesses() {
  const std::scoped_lock lock(endpoint_->mutex());
  const bool is_open = poll() && !is_peer_gone_;
  own_->accesses.retire();
  if (own_->accesses.is_empty()) return Completion::kDone;
  return is_open ? Completion::kPending : Completion::kFailed;
}

bool FabricConnection::cancel() {
  const std::scoped_lock lock(endpoint_->mutex());
  poll();
  if (std::ranges::any_of(own_->offers, [](const Offer& each) { return !each.copy; })) {
    std::memset(own_->token->data, 0, sizeof(uint64_t));
    std::atomic_thread_fence(std::memory_order_seq_cst);
    set_broken();
  }
  if (!own_->accesses.try_clear() || !own_->fetches.try_clear()) return false;
  own_->token_read.reset();
  checking_ = landed_ = fetching_ = read_;
  return true;
}

void FabricConnection::fence() {
  const std::scoped_lock lock(endpoint_->mutex());
  if (!is_fenced_) endpoint_->fence();
}

bool FabricConnection::take_lost_writes() {
  const std::scoped_lock lock(endpoint_->mutex());
  return own_->accesses.take_lost_writes();
}

}  // namespace xfer::impl
