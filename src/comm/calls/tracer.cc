#include "comm/calls/tracer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "collectives/experts/routing.h"

namespace xfer::impl {
namespace {

/// For each link, so that a set of channels gives at most 200 samples a second.
constexpr Duration kLinkSampleInterval = std::chrono::milliseconds(5);

/// "shm+tcp".
std::string name_paths(unsigned paths) {
  std::vector<std::string_view> names;
  for (const auto kind : {TransportKind::kShm, TransportKind::kTcp, TransportKind::kFabric}) {
    if ((paths >> static_cast<unsigned>(kind) & 1U) != 0) names.push_back(name_of(kind));
  }
  return names.empty() ? "none" : fmt::format("{}", fmt::join(names, "+"));
}

std::string name_algorithm(const AlgorithmChoice& choice) {
  return fmt::format("{}{}", choice.by_host ? "hierarchical_" : "", name_of(choice.algorithm));
}

void add_load(const Call& call, TracedCall& traced) {
  const Routing& routing = *call.routed->routing;
  traced.peer = TracedCall::kNone;
  traced.tokens = static_cast<int>(routing.outgoing.tokens());
  traced.missing = static_cast<int>(routing.outgoing.missing());
  if (routing.state != Routing::State::kExchanged) return;
  traced.rows = static_cast<int>(routing.incoming.rows());
  // With a capacity, the arrays are larger than what the call moves.
  if (call.desc.operation != Operation::kRoute)
    traced.bytes = routing.incoming.rows() * call.desc.reduction.input.bytes(call.desc.count);
}

}  // namespace

Tracer::Tracer(const Settings& settings, const TraceWriter::Member& member,
               const std::shared_ptr<TraceWriter>& parent, const Topology& ranks,
               const Transport& transport)
    : group_(member.group),
      ranks_(ranks),
      transport_(transport),
      trace_(TraceWriter::join(settings, member, parent)),
      link_opening_(trace_->link_opening(group_)) {}

Tracer::~Tracer() { trace_->leave(group_); }

Tracer::Paths Tracer::path_to(int peer) const {
  if (peer == ranks_.rank() || peer == SendRecvArgs::kAnyPeer) return 0;
  return 1U << static_cast<unsigned>(transport_.path_to(peer));
}

std::string Tracer::opening_of(const CollectiveKind& kind) const {
  const auto& [operation, reduction, count, root, compression, feeds_back] = kind.desc;
  Paths paths = 0;
  for (int peer = 0; peer < ranks_.size(); ++peer) paths |= path_to(peer);
  std::string format = describe(compression.is_on() ? compression.format : reduction.input);
  if (operation == Operation::kBarrier || operation == Operation::kRoute) format = "none";
  std::string arguments =
      fmt::format(R"("group":"{}","format":"{}","algorithm":"{}","transport":"{}")", group_, format,
                  name_algorithm(kind.choice), name_paths(paths));
  if (takes_op(operation)) arguments += fmt::format(R"(,"op":"{}")", name_of(reduction.op));
  if (compression.is_on() || (reduction.input.is_quantized() && !is_routed(operation))) {
    arguments += fmt::format(R"(,"output_dtype":"{}")", name_of(reduction.output));
  }
  return trace_->opening(name_of(operation), arguments);
}

std::string Tracer::opening_of(const TransferKind& kind) const {
  return trace_->opening(
      kind.name, fmt::format(R"("group":"{}","format":"{}","algorithm":"direct","transport":"{}")",
                             group_, kind.format, name_paths(kind.paths)));
}

template <class Key>
const std::string* Tracer::find(Openings<Key>& openings, const Key& kind) const {
  for (const auto& [known, opening] : openings) {
    if (known == kind) return &opening;
  }
  return &openings.emplace_back(kind, opening_of(kind)).second;
}

Tracer::SentBytes Tracer::take_sent(const ChannelSet& channels) {
  SentBytes total;
  for (int peer = 0; peer < ranks_.size(); ++peer) {
    const uint64_t bytes = channels.bytes_sent_to(peer);
    total.all += bytes;
    if (is_remote(peer)) total.remote += bytes;
  }
  const SentBytes before = std::exchange(sent_, total);
  return {total.all - before.all, total.remote - before.remote};
}

void Tracer::sample_links(const ChannelSet& channels, uint64_t now, Time& due) {
  const std::span links = channels.streamed();
  if (links.empty() || Clock::now() < due) return;
  due = Clock::now() + kLinkSampleInterval * std::ssize(links);
  for (const Channel* const link : links) {
    const auto [bytes, stalled, stalled_bytes] = link->stream_channel()->take_received();
    if (bytes == 0) continue;
    trace_->record({.opening = &link_opening_,
                    .bytes = bytes,
                    .times = {now, now, stalled},
                    .peer = link->peer(),
                    .is_link_sample = true,
                    .sent = stalled_bytes});
  }
}

void Tracer::record(const Call& call, uint64_t number, const AlgorithmChoice& choice,
                    ChannelSet& channels, bool has_failed, bool is_posted) {
  const PhaseTimer::Times& times = channels.phase_timer().stop();
  const SentBytes sent = take_sent(channels);
  if (!call.is_traced) return;
  CollectiveKind kind{call.desc, choice};
  kind.desc.count = 0;
  kind.desc.root = kNoRoot;
  const size_t bytes = std::max(call.input[0].bytes + call.input[1].bytes, call.output.bytes);
  TracedCall traced{find(collectives_, kind), number,   bytes, times, has_failed, call.desc.root,
                    TracedCall::kNone,        is_posted};
  if (call.routed) add_load(call, traced);
  traced.sent = sent.all;
  traced.sent_remote = sent.remote;
  trace_->record(traced);
  sample_links(channels, times.end, collective_links_due_);
}

void Tracer::record(std::string_view name, std::span<const SendRecvRequest> batch,
                    PhaseTimer& watch, const ChannelSet& channels, bool has_failed) {
  if (batch.empty() || batch.front().transfer.tag < 0) return;
  const SendRecvArgs& first = batch.front().transfer;
  TracedCall call{nullptr, ++batches_, 0, watch.stop(), has_failed};
  TransferKind kind{name, name_of(first.type), 0};
  for (const SendRecvRequest& request : batch) {
    const SendRecvArgs& transfer = request.transfer;
    if (transfer.type != first.type) kind.format = "mixed";
    kind.paths |= path_to(transfer.peer);
    call.bytes += transfer.buffer.bytes;
    if (transfer.direction != XFER_SEND || transfer.peer == ranks_.rank() || has_failed) continue;
    call.sent += transfer.buffer.bytes;
    if (is_remote(transfer.peer)) call.sent_remote += transfer.buffer.bytes;
  }
  if (batch.size() == 1) {
    call.peer = first.peer;
    call.tag = first.tag;
  }
  call.is_posted = batch.front().batch != nullptr;
  call.opening = find(transfers_, kind);
  trace_->record(call);
  sample_links(channels, call.times.end, transfer_links_due_);
}

}  // namespace xfer::impl
