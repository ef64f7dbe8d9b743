// The Engine's steps for route, dispatch and combine. The RowMover does their work on rows.

#include <cstring>

#include "collectives/engine/engine.h"

namespace xfer::impl {
namespace {

BufferView view_of(std::span<const std::byte> bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};  // NOLINT(*-const-cast): only read.
}

void require_usable(const RoutedCall& call, Operation operation) {
  const Routing& routing = *call.routing;
  if (routing.state == Routing::State::kEmpty)
    fail(XFER_INVALID_ARGUMENT,
         "the routing has no expert ids, since no route has succeeded on it");
  if (routing.state != Routing::State::kExchanged && operation == Operation::kCombine) {
    fail(XFER_INVALID_ARGUMENT,
         "a routing with a capacity learns its rows in a dispatch, and this one has had none");
  }
  if (call.tokens != routing.outgoing.tokens() || call.rows != routing.rows) {
    fail(XFER_INVALID_ARGUMENT,
         "the routing had {} tokens and {} rows when the call was made, and has {} and {} now; "
         "wait for the route before the call, or give the routing a capacity",
         call.tokens, call.rows, routing.outgoing.tokens(), routing.rows.load());
  }
}

}  // namespace

void Engine::check_routed(const Call& call) {
  Routing& routing = *call.routed->routing;
  routed_plan_.rows = RowLayout(call.desc, routing.shape, ranks_, layout_);
  if (call.desc.operation != Operation::kRoute) {
    require_usable(*call.routed, call.desc.operation);
    return;
  }
  routing.state = Routing::State::kEmpty;
  read_ids(call);
  routing.outgoing.assign(ids_, routing.shape, ranks_);
  routing.state = Routing::State::kAssigned;
}

void Engine::read_ids(const Call& call) {
  const BufferView& given = call.input[0];
  ids_.resize(given.bytes / bytes_of(call.routed->id_type, 1));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(ids_));
  channels_.copy({bytes.data(), given.bytes}, given, Stores::kCached);
  channels_.drain();
  // Going backwards, no id is overwritten before it is widened.
  for (size_t i = call.routed->id_type == XFER_INT32 ? ids_.size() : 0; i-- > 0;) {
    int32_t id = 0;
    std::memcpy(&id, &bytes[i * sizeof id], sizeof id);
    ids_[i] = id;
  }
}

void Engine::start_routed(const Call& call) {
  Routing& routing = *call.routed->routing;
  const Operation exchanging = routing.has_capacity() ? Operation::kDispatch : Operation::kRoute;
  routed_plan_.exchanges_routes =
      call.desc.operation == exchanging && routing.state == Routing::State::kAssigned;
  if (routed_plan_.exchanges_routes)
    routing.incoming.reset(routing.outgoing.list_for(ranks_.rank()), ranks_.rank(), ranks_.size());
  routed_plan_.make_routed(call, ranks_, layout_.collectives);
  plan_ = &routed_plan_;
  row_mover_.start(call, routed_plan_.rows);
}

bool Engine::run_routed(const Step& step, uint64_t chunk) {
  switch (step.kind) {
    case Step::kSendRoutes: return send_routes(step, chunk);
    case Step::kReceiveRoutes: return receive_routes(step);
    case Step::kUseRoutes: use_routes(chunk); return true;
    case Step::kSendTokens: {
      const auto stream = routing().outgoing.stream_to(ranks_.host_of(step.peers[0]));
      return send_rows(step, row_mover_.select_tokens(stream, chunk));
    }
    case Step::kSendRows: {
      const BufferView spare = row_mover_.select_rows_for(step.peers[0], chunk);
      return (spare.bytes == 0 && chunk > 0) || send_rows(step, spare);
    }
    case Step::kSumRows: return sum_rows(step, chunk);
    default: return pick_tokens(step, chunk);
  }
}

bool Engine::send_routes(const Step& step, uint64_t chunk) {
  const auto& [header, pairs] = routing().outgoing.list_for(step.peers[0]);
  const uint64_t most = plan_->rows.pairs_in_chunk;
  const auto rest = std::span(pairs).subspan(chunk * most);
  const Parts parts = {view_of(std::as_bytes(std::span(&header, 1))),
                       view_of(std::as_bytes(rest.first(std::min(rest.size(), most))))};
  return channels_.send(step.peers, header_, parts, {}, {&staging_, plan_->window}) !=
         ChannelSet::Sent::kNo;
}

bool Engine::receive_routes(const Step& step) {
  const int peer = step.peers[0];
  const Message* message = peek(step, peer);
  if (message == nullptr) return false;
  RouteList::Header header;
  message = receive(step, peer, {BufferView{nullptr, sizeof header}, message->parts[1]});
  if (message == nullptr) return false;
  const auto& [head, pairs] = message->parts;
  std::memcpy(&header, head.data, sizeof header);
  routing().incoming.add(peer, header, {pairs.data, pairs.bytes}, plan_->rows.pairs_in_chunk,
                         routing().shape);
  channels_.consume(channels_.channel(peer));
  return true;
}

// The new plan has the same steps, so the engine goes on where it is.
void Engine::use_routes(uint64_t chunk) {
  Routing& routes = routing();
  if (chunk == 0) routed_plan_.make_routed(*call_, ranks_, layout_.collectives);
  if (!routes.incoming.has_all_lists()) return;
  routes.incoming.number_rows(routes.shape);
  if (!routes.has_capacity()) routes.rows = routes.incoming.rows();
  routes.state = Routing::State::kExchanged;
  const auto counts = std::as_bytes(routes.incoming.counts()).first(routes.counts.bytes);
  channels_.copy(routes.counts, view_of(counts), Stores::kCached);
}

bool Engine::send_rows(const Step& step, const BufferView& spare) {
  const auto fill = [this](const BufferView& to, Stores stores) { row_mover_.gather(to, stores); };
  return channels_.send_filled(step.peers, header_, spare, {&staging_, plan_->window},
                               !call_->desc.compression.is_on(), fill);
}

bool Engine::pick_tokens(const Step& step, uint64_t chunk) {
  const int sender = step.peers[0];
  if (sender == ranks_.rank()) {
    channels_.ring();  // Wake the peers first, so that they work during this copy.
    row_mover_.pick_own(chunk);
    return true;
  }
  const Message* const message =
      receive(step, sender, {BufferView{nullptr, row_mover_.stream_bytes(step.source, chunk)}});
  if (message == nullptr) return false;
  if (step.kind == Step::kRelayTokens) {
    is_relaying_ = channels_.send(local_peers_, header_, message->parts, {},
                                  {&staging_, plan_->window}) == ChannelSet::Sent::kNo;
    if (is_relaying_) return false;
    channels_.ring();
  }
  row_mover_.pick(step.source, chunk, message->parts[0]);
  channels_.consume(channels_.channel(sender));
  return true;
}

bool Engine::sum_rows(const Step& step, uint64_t chunk) {
  const std::span<const RowMover::Sender> senders = row_mover_.senders(chunk);
  const size_t stride = plan_->rows.chunk(chunk).stride;
  while (operands_.size() < senders.size()) {
    const auto [peer, rows] = senders[operands_.size()];
    const Message* const message = receive(step, peer, {BufferView{nullptr, rows * stride}});
    if (message == nullptr) return false;
    operands_.push_back(message->parts);
  }
  row_mover_.sum(chunk, operands_);
  operands_.clear();
  for (const RowMover::Sender& sender : senders) channels_.consume(channels_.channel(sender.rank));
  return true;
}

}  // namespace xfer::impl
